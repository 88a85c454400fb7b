"""`pixkiln.toml`: what a site decides, and whoever starts a run cannot."""

import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from pixkiln.model_zoo._card import check_version
from pixkiln.model_zoo._errors import InputError, suggest
from pixkiln.model_zoo._recipes import RECIPES, Recipe
from pixkiln.tasks._documents import describe, read_document, validated
from pixkiln.tasks._home import home
from pixkiln.tasks._parameters import TrainParameters

FORMAT_VERSION = 1
Checksum = Annotated[str, Field(pattern=r"^(md5:[0-9a-fA-F]{32}|sha256:[0-9a-fA-F]{64})$")]


class _Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )


class DatasetSettings(_Table):
    mirrors: list[str] | None = None
    """Folders, https:// or s3:// addresses that hold the published files, tried in order."""
    checksums: dict[str, Checksum] = {}
    """By file name, "md5:..." or "sha256:...", for a mirror whose files differ."""


class Limits(_Table):
    archive_gb: float = Field(default=500, gt=0)
    """The most that one archive may unpack to."""
    archive_expansion: float = Field(default=200, gt=0)
    """The most that an archive may grow by, once it is past 64 MB."""
    file_mb: float = Field(default=1024, gt=0)
    """The largest image file."""
    classes: int = Field(default=50_000, ge=2)
    """The most classes in a data set."""


class JobSettings(_Table):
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


class Target(_Table):
    kind: Literal["local"]
    """The back end."""
    processes: int | None = Field(default=None, ge=1)
    """Ranks per node, unless the run says."""
    env: dict[str, str] = {}
    """Variables for the ranks."""


class _RecipeBounds(_Table):
    micro_batch_size: int = Field(default=2, ge=2)
    head_lr_factor: float = Field(default=1, gt=0, allow_inf_nan=False)
    warmup: float = Field(default=0, ge=0, lt=1)
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    shift: int = Field(default=0, ge=0, le=15)
    crop_area: float = Field(default=1, gt=0, le=1)
    jitter: float = Field(default=0, ge=0, le=1)
    average_decay: float = Field(default=0, ge=0, lt=1)


class Settings(_Table):
    format_version: int = FORMAT_VERSION
    artifact_root: str | None = None
    """Where new MLflow experiments keep their artifacts, such as an s3:// prefix."""
    datasets: dict[Literal["cifar10", "cifar100", "fashion-mnist"], DatasetSettings] = {}
    limits: Limits = Limits()
    jobs: JobSettings = JobSettings()
    targets: dict[str, Target] = {}
    recipes: dict[str, dict[str, Any]] = {}
    """A table for each recipe of your own: `base` names a shipped one, and the rest change it."""

    def target(self, name: str) -> Target:
        known = {"local": Target(kind="local"), **self.targets}
        if name not in known:
            raise InputError(f'{settings_path()} has no target "{name}".{suggest(name, known)}')
        return known[name]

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
            validated(model, {k: values[k] for k in values if k in model.model_fields}, f"{where} ")
        return recipe


def settings_path() -> Path:
    return Path(os.environ.get("PIXKILN_CONFIG") or home() / "pixkiln.toml").expanduser().absolute()


def load_settings() -> Settings:
    path = settings_path()
    if not path.exists() and not os.environ.get("PIXKILN_CONFIG"):
        return Settings()
    document = read_document(path, ".toml")
    if isinstance(found := document.get("format_version"), int):
        check_version(path.name, found, FORMAT_VERSION)
    return validated(Settings, document, f"{path}: ")
