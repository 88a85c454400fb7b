"""`pixkiln.toml`: what a site decides, and whoever starts a run cannot."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from pixkiln.model_zoo._atomic import atomic_file
from pixkiln.model_zoo._card import BUILT_IN_NETWORKS, check_version
from pixkiln.model_zoo._errors import InputError, suggest
from pixkiln.model_zoo._networks.custom import code_digest, trust
from pixkiln.model_zoo._recipes import RECIPES, Recipe
from pixkiln.tasks._config.documents import describe, read_document, validate_model
from pixkiln.tasks._config.hostfile import read_hostfile
from pixkiln.tasks._config.parameters import TrainParameters
from pixkiln.tasks._config.targets import KINDS, Target
from pixkiln.tasks._config.targets.base import LocalTarget, SettingsTable
from pixkiln.tasks._config.targets.clore import CloreTarget
from pixkiln.tasks._config.targets.hosts import Cluster, SshTarget
from pixkiln.tasks._system.home import expand_home, home
from pixkiln.tasks._system.text import read_text

FORMAT_VERSION = 1
CLUSTER_TARGET_FILE, CLUSTER_KEYS_FILE = "target.json", "known_hosts"
Checksum = Annotated[str, Field(pattern=r"^(md5:[0-9a-fA-F]{32}|sha256:[0-9a-fA-F]{64})$")]


class DatasetSettings(SettingsTable):
    mirrors: list[str] | None = None
    """Folders, https:// or s3:// addresses that hold the published files, tried in order."""
    checksums: dict[str, Checksum] = {}
    """By file name, "md5:..." or "sha256:...", for a mirror whose files differ."""


class Limits(SettingsTable):
    archive_gb: float = Field(default=500, gt=0)
    """The most that one archive may unpack to."""
    archive_expansion: float = Field(default=200, gt=0)
    """The most that an archive may grow by, once it is past 64 MB."""
    file_mb: float = Field(default=1024, gt=0)
    """The largest image file."""
    classes: int = Field(default=50_000, ge=2)
    """The most classes in a data set."""


class JobSettings(SettingsTable):
    stall_seconds: float = Field(default=600, gt=0)
    """A job that makes no progress for so long is stopped."""
    preemption_retries: int = Field(default=10, ge=0)
    """How often one run resumes a job that was ended from outside."""
    outage_seconds: float = Field(default=1800, ge=0)
    """How long a step waits for Prefect or MLflow to come back."""
    crashed_after_seconds: float = Field(default=300, ge=45)
    """A run without a heartbeat for so long is marked Crashed. Read by `up` and `deploy`."""
    shard_wait_seconds: float = Field(default=600, gt=0)
    """A prediction run takes over a shard that has written no part for so long."""


class _RecipeBounds(SettingsTable):
    micro_batch_size: int = Field(default=2, ge=2)
    head_lr_factor: float = Field(default=1, gt=0, allow_inf_nan=False)
    warmup: float = Field(default=0, ge=0, lt=1)
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    shift: int = Field(default=0, ge=0, le=15)
    crop_area: float = Field(default=1, gt=0, le=1)
    jitter: float = Field(default=0, ge=0, le=1)
    average_decay: float = Field(default=0, ge=0, lt=1)


class Settings(SettingsTable):
    format_version: int = FORMAT_VERSION
    artifact_root: str | None = None
    """Where new MLflow experiments keep their artifacts, such as an s3:// prefix."""
    datasets: dict[Literal["cifar10", "cifar100", "fashion-mnist"], DatasetSettings] = {}
    limits: Limits = Limits()
    jobs: JobSettings = JobSettings()
    targets: dict[str, dict[str, Any]] = {}
    clusters: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]{0,39}$")], Cluster] = {}
    networks: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")], str] = {}
    """For each network of your own, the Python file that has its `build(classes, image_size)`."""
    recipes: dict[str, dict[str, Any]] = {}
    """A table for each recipe of your own: `base` names a shipped one, and the rest change it."""

    def target(self, name: str) -> Target:
        if name not in self.targets:
            if name in self.clusters:
                return self._cluster_target(name)
            if name == "local":
                return LocalTarget()
            # Not beside a site's own Clore target, whose caps it would get round.
            if name == "clore" and all(t.get("kind") != name for t in self.targets.values()):
                return CloreTarget()
            hint = suggest(name, ["local", *self.targets, *self.clusters])
            raise InputError(f'{settings_path()} has no target "{name}".{hint}')
        where, kind = f"{settings_path()}: in targets.{name}, ", self.targets[name].get("kind", "")
        if str(kind) not in KINDS:
            raise InputError(f'{where}kind is "{kind}".{suggest(str(kind), KINDS)}')
        target = validate_model(KINDS[kind], self.targets[name], where)
        if isinstance(target, SshTarget) and target.hostfile:
            hosts, slots = read_hostfile(resolve_settings_path(target.hostfile))
            listed = {"hosts": hosts, "hostfile": None, "processes": target.processes or slots}
            return target.model_copy(update=listed)
        return target

    def _cluster_target(self, name: str) -> SshTarget:
        path, own = cluster_folder(name) / CLUSTER_TARGET_FILE, self.clusters[name].target
        if not path.exists():
            raise InputError(f'The cluster "{name}" is not up. Run: pixkiln cluster up {name}')
        stored = json.loads(path.read_bytes())
        check_version("cluster", stored.pop("format_version"), FORMAT_VERSION)
        target = validate_model(
            SshTarget, stored | own, f"{settings_path()}: in clusters.{name}.target, "
        )
        # A cloud hands its addresses out again, so these keys stay out of the user's own file.
        keys = ["-o", f'UserKnownHostsFile="{path.with_name(CLUSTER_KEYS_FILE)}"']
        return target.model_copy(update={"ssh_options": target.ssh_options + keys})

    def network_code(self, name: str | None) -> str:
        """Empty for a network that is not the site's own."""
        if name is None or name not in self.networks:
            return ""
        path = resolve_settings_path(self.networks[name])
        if name in BUILT_IN_NETWORKS or not (code := read_text(path)).strip():
            raise InputError(f"networks.{name} needs a name of its own, and code in {path}.")
        return code

    def trust_networks(self) -> None:
        """Let this process run the site's networks, as they are and as they have ever been here."""
        known = home() / "networks"
        for name in self.networks:
            with suppress(InputError):  # Whoever asks for it is told.
                code = self.network_code(name)
                if not (copy := known / f"{code_digest(code)}.py").exists():
                    with atomic_file(copy) as draft:
                        draft.write_text(code, encoding="utf-8")
        trust(copy.stem for copy in known.glob("*.py"))

    def recipe(self, name: str) -> Recipe:
        """A shipped recipe, or a site's changes to one. The result keeps the shipped name."""
        if name not in self.recipes:
            if name not in RECIPES:
                known = ["auto", *RECIPES, *self.recipes]
                raise InputError(f'There is no recipe "{name}".{suggest(name, known)}')
            return RECIPES[name]
        where, changes = f"{settings_path()}: in recipes.{name},", dict(self.recipes[name])
        base = str(changes.pop("base", ""))
        if base not in RECIPES:
            raise InputError(f'{where} "base" must name a shipped recipe.{suggest(base, RECIPES)}')
        known = [field.name for field in fields(Recipe) if field.name != "name"]
        for key in changes.keys() - known:
            raise InputError(f'{where} "{key}" is not a setting.{suggest(key, known)}')
        try:
            recipe = TypeAdapter(Recipe).validate_python({**asdict(RECIPES[base]), **changes})
        except ValidationError as error:
            raise InputError(f"{where} {describe(error)}") from None
        # A value that a run can also set has the run's bounds.
        values = {key: getattr(recipe, key) for key in changes}
        for model in (TrainParameters, _RecipeBounds):
            validate_model(
                model, {k: values[k] for k in values if k in model.model_fields}, f"{where} "
            )
        return recipe


def cluster_folder(name: str) -> Path:
    return home() / "clusters" / name


def settings_path() -> Path:
    return Path(os.environ.get("PIXKILN_CONFIG") or home() / "pixkiln.toml").expanduser().absolute()


def resolve_settings_path(path: str) -> Path:
    return settings_path().parent / expand_home(path)


def load_settings() -> Settings:
    path = settings_path()
    if not path.exists() and not os.environ.get("PIXKILN_CONFIG"):
        return Settings()
    document = read_document(path, ".toml")
    if isinstance(found := document.get("format_version"), int):
        check_version(path.name, found, FORMAT_VERSION)
    return validate_model(Settings, document, f"{path}: ")
