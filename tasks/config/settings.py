"""`pixkiln.toml`: the site's settings, which a run's parameters cannot change."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr

from pixkiln.model_zoo.atomic import atomic_file
from pixkiln.model_zoo.card import BUILT_IN_NETWORKS, check_version
from pixkiln.model_zoo.errors import InputError, suggest
from pixkiln.model_zoo.networks.custom import code_digest, trust
from pixkiln.model_zoo.recipes import RECIPES, Recipe
from pixkiln.tasks.config.documents import read_document, validate_model
from pixkiln.tasks.config.recipes import Space, recipe_from_table, space_from_table
from pixkiln.tasks.config.targets import KINDS, Target
from pixkiln.tasks.config.targets.base import LocalTarget, SettingsTable
from pixkiln.tasks.config.targets.clore import CloreTarget
from pixkiln.tasks.config.targets.hosts import Cluster, Host, SshTarget
from pixkiln.tasks.config.targets.ray import RayTarget
from pixkiln.tasks.runtime.home import expand_home, home
from pixkiln.tasks.runtime.text import read_text

_HOST_LINE = re.compile(r"(?P<login>\S+)(?:\s+slots\s*=\s*(?P<slots>[1-9]\d{0,3}))?")

FORMAT_VERSION = 1
CLUSTER_TARGET_FILE = "target.json"
CLUSTER_KEYS_FILE = "known_hosts"
Checksum = Annotated[str, Field(pattern=r"^(md5:[0-9a-fA-F]{32}|sha256:[0-9a-fA-F]{64})$")]


def read_hostfile(path: Path) -> tuple[list[Host], int | None]:
    """The hosts, and their smallest number of slots. That is None if no line gives slots."""
    hosts = []
    slots = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        text = line.partition("#")[0].strip()
        if not text:
            continue
        match = _HOST_LINE.fullmatch(text)
        if not match:
            raise InputError(f'{path}, line {number} is not "HOST slots=N".')
        hosts.append(validate_model(Host, {"login": match["login"]}, f"{path}, line {number}: "))
        if match["slots"]:
            slots.append(int(match["slots"]))
    if not hosts:
        raise InputError(f"{path} names no host.")
    return hosts, min(slots, default=None)


class DatasetSettings(SettingsTable):
    mirrors: list[str] | None = None
    """Folders, https:// or s3:// addresses that hold the published files, tried in order."""
    checksums: dict[str, Checksum] = {}
    """Checksums by file name, as "md5:..." or "sha256:...", for a mirror whose files differ."""


class Limits(SettingsTable):
    archive_gb: float = Field(default=500, gt=0)
    """Maximum unpacked size of one archive."""
    archive_expansion: float = Field(default=200, gt=0)
    """Maximum compression ratio of an archive that unpacks to more than 64 MB."""
    file_mb: float = Field(default=1024, gt=0)
    """Maximum size of an image file."""
    classes: int = Field(default=50_000, ge=2)
    """Maximum number of classes in a dataset."""


class JobSettings(SettingsTable):
    stall_seconds: float = Field(default=600, gt=0)
    """A job that makes no progress for this long is stopped."""
    preemption_retries: int = Field(default=10, ge=0)
    """How many times one run resumes a job that was preempted."""
    outage_seconds: float = Field(default=1800, ge=0)
    """How long a step waits for Prefect or MLflow during an outage."""
    crashed_after_seconds: float = Field(default=300, ge=45)
    """A run without a heartbeat for this long is marked Crashed. Read by `up` and `deploy`."""
    shard_wait_seconds: float = Field(default=600, gt=0)
    """A prediction run takes over a shard that has written no results for this long."""


class ServeSettings(SettingsTable):
    request_mb: float = Field(default=64, gt=0)
    """Maximum size of a request to `pixkiln serve`."""
    queue_images: int = Field(default=1024, ge=1)
    """Maximum number of images that wait for an answer, and so of the images in one request."""
    queue_mb: float = Field(default=512, gt=0)
    """Maximum size of all requests that wait for an answer. It is at least `request_mb`."""


class LabelStudioSettings(SettingsTable):
    url: str = Field(default="", pattern=r"^(https?://[^\s@?#]+)?$")
    """The server's address, such as `https://labels.example.org`."""
    token: SecretStr = SecretStr("")
    """A personal access token, or a legacy token. The variable `LABEL_STUDIO_API_KEY` overrides
    it, and keeps it out of this file and its backups."""


class Settings(SettingsTable):
    format_version: int = FORMAT_VERSION
    artifact_root: str | None = None
    """Where new MLflow experiments keep their artifacts, such as an s3:// prefix."""
    datasets: dict[Literal["cifar10", "cifar100", "fashion-mnist"], DatasetSettings] = {}
    limits: Limits = Limits()
    jobs: JobSettings = JobSettings()
    label_studio: LabelStudioSettings = LabelStudioSettings()
    serve: ServeSettings = ServeSettings()
    targets: dict[str, dict[str, Any]] = {}
    clusters: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]{0,39}$")], Cluster] = {}
    networks: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")], str] = {}
    """For each custom network, the Python file that defines its `build(classes, image_size)`."""
    recipes: dict[str, dict[str, Any]] = {}
    """A table for each custom recipe: `base` names a built-in one, and other keys override it."""
    tune: dict[str, dict[str, Any]] = {}
    """A table for each recipe whose search space is changed: for each parameter, a list of values
    or a table of `low`, `high` and `log`."""

    def target(self, name: str) -> Target:
        """A target to train on."""
        target = self.any_target(name)
        if isinstance(target, RayTarget):
            raise InputError(
                f'The target "{name}" is of kind ray, which only predicts. To train, leave target '
                "out, or name one of another kind."
            )
        return target

    def prediction_target(self, name: str, shards: int = 1) -> LocalTarget | RayTarget:
        target = self.any_target(name)
        if not isinstance(target, LocalTarget | RayTarget):
            raise InputError(
                f'The target "{name}" is of kind {target.kind}, which only trains. To predict, '
                "leave target out, or name one of kind ray."
            )
        if isinstance(target, RayTarget) and shards > 1:
            raise InputError(f'Ray shares out the work on "{name}" itself. Leave shards out.')
        return target

    def any_target(self, name: str) -> Target | RayTarget:
        """A target or cluster from the file, or else the built-in "local" or "clore"."""
        if name in self.targets:
            return self._configured_target(name)
        if name in self.clusters:
            return self._cluster_target(name)
        if name == "local":
            return LocalTarget()
        # If the site has its own Clore target, the built-in one would bypass its spending limits.
        has_clore_target = any(table.get("kind") == "clore" for table in self.targets.values())
        if name == "clore" and not has_clore_target:
            return CloreTarget()
        hint = suggest(name, ["local", *self.targets, *self.clusters])
        raise InputError(f'{settings_path()} has no target "{name}".{hint}')

    def _configured_target(self, name: str) -> Target | RayTarget:
        table = self.targets[name]
        kind = str(table.get("kind", ""))
        error_prefix = f"{settings_path()}: in targets.{name}, "
        if kind not in KINDS:
            raise InputError(f'{error_prefix}kind is "{kind}".{suggest(kind, KINDS)}')
        if isinstance(table.get("pod_template"), str):
            path = resolve_settings_path(table["pod_template"])
            table = table | {"pod_template": read_document(path)}
        target = validate_model(KINDS[kind], table, error_prefix)
        if isinstance(target, SshTarget) and target.hostfile:
            hosts, slots = read_hostfile(resolve_settings_path(target.hostfile))
            update = {"hosts": hosts, "hostfile": None, "processes": target.processes or slots}
            return target.model_copy(update=update)
        return target

    def _cluster_target(self, name: str) -> SshTarget:
        """The hosts that `pixkiln cluster up` recorded, with the cluster's `target` table."""
        folder = cluster_folder(name)
        target_file = folder / CLUSTER_TARGET_FILE
        if not target_file.exists():
            raise InputError(f'The cluster "{name}" is not up. Run: pixkiln cluster up {name}')
        stored = json.loads(target_file.read_bytes())
        check_version("cluster", stored.pop("format_version"), FORMAT_VERSION)
        error_prefix = f"{settings_path()}: in clusters.{name}.target, "
        target = validate_model(SshTarget, stored | self.clusters[name].target, error_prefix)
        # A cloud reuses IP addresses, so these host keys stay out of the user's known_hosts file.
        known_hosts = ["-o", f'UserKnownHostsFile="{folder / CLUSTER_KEYS_FILE}"']
        return target.model_copy(update={"ssh_options": target.ssh_options + known_hosts})

    def network_code(self, name: str | None) -> str:
        """The source code of a network in `networks`. Empty for any other network."""
        if name is None or name not in self.networks:
            return ""
        path = resolve_settings_path(self.networks[name])
        if name not in BUILT_IN_NETWORKS:
            code = read_text(path)
            if code.strip():
                return code
        raise InputError(
            f"networks.{name} must not have the name of a built-in network, and {path} must not "
            "be empty."
        )

    def trust_networks(self) -> None:
        """Allow this process to run the code in `networks`, and every earlier version of it.

        Each version is copied to the home folder, so a model still loads after its network's file
        has been edited.
        """
        folder = home() / "networks"
        for name in self.networks:
            try:
                code = self.network_code(name)
            except InputError:  # A run that uses this network reports the error.
                continue
            copy = folder / f"{code_digest(code)}.py"
            if not copy.exists():
                with atomic_file(copy) as draft:
                    draft.write_text(code, encoding="utf-8")
        trust(copy.stem for copy in folder.glob("*.py"))

    def recipe(self, name: str) -> Recipe:
        """A recipe from `recipes`, or a built-in one. The former keeps its base's `name`."""
        if name in self.recipes:
            return recipe_from_table(self.recipes[name], f"{settings_path()}: in recipes.{name}, ")
        if name in RECIPES:
            return RECIPES[name]
        hint = suggest(name, ["auto", *RECIPES, *self.recipes])
        raise InputError(f'There is no recipe "{name}".{hint}')

    def search_space(self, recipe: str) -> Space:
        """What `tune` changes in this recipe's default space. Every table there is checked."""
        spaces = {}
        for name, table in self.tune.items():
            error_prefix = f"{settings_path()}: in tune.{name}, "
            if name not in RECIPES and name not in self.recipes:
                hint = suggest(name, [*RECIPES, *self.recipes])
                raise InputError(f'{error_prefix}there is no recipe "{name}".{hint}')
            spaces[name] = space_from_table(table, error_prefix)
        return spaces.get(recipe, {})


def cluster_folder(name: str) -> Path:
    return home() / "clusters" / name


def settings_path() -> Path:
    path = os.environ.get("PIXKILN_CONFIG") or home() / "pixkiln.toml"
    return Path(path).expanduser().absolute()


def resolve_settings_path(path: str) -> Path:
    """A relative path in `pixkiln.toml` starts at the folder of that file."""
    return settings_path().parent / expand_home(path)


def load_settings() -> Settings:
    """The file is optional, unless `PIXKILN_CONFIG` names it."""
    path = settings_path()
    if not path.exists() and not os.environ.get("PIXKILN_CONFIG"):
        return Settings()
    document = read_document(path, ".toml")
    version = document.get("format_version")
    if isinstance(version, int):
        check_version(path.name, version, FORMAT_VERSION)
    return validate_model(Settings, document, f"{path}: ")
