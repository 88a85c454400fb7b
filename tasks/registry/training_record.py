"""`training.json`: what a version's manifest and model card do not say of how it was trained."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.card import check_version
from pixkiln.model_zoo.job import Strategy
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.specs import DatasetSpec
from pixkiln.tasks.data.prepared import Dataset, near_duplicate_groups, stored_digests
from pixkiln.tasks.data.restoring import Origin
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.version import RECORD_TAG, ModelVersion
from pixkiln.tasks.runtime.failures import mask_passwords
from pixkiln.tasks.runtime.home import home

FORMAT_VERSION = 1
RECORD_FILE = "training.json"


@dataclass(frozen=True, kw_only=True)
class JobFacts:
    """How the job ran. The defaults stand for a version that has no record of that."""

    target: str = "local"
    use_gpu: bool | None = None
    nodes: int | None = None
    processes: int | None = None
    strategy: Strategy = "ddp"
    zero_stage: int = 2
    deepspeed_options: dict[str, Any] = field(default_factory=dict)
    batch_splits: int = 1
    planned_steps: dict[str, int] = field(default_factory=dict)
    """By step, the number of steps that the time limit then allowed."""
    ran_out_of_time: bool = False
    machines: list[dict[str, str]] = field(default_factory=list)
    """The device, the numbers of ranks and threads, and the libraries' versions."""


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    origin: Origin
    job: JobFacts = field(default_factory=JobFacts)
    has_start: bool = False
    """Whether the version's run has a copy of the weights that it started from."""

    def write(self, folder: Path) -> Path:
        stored = TypeAdapter(TrainingRecord).dump_python(self, mode="json")
        header = {"format_version": FORMAT_VERSION, "home": str(home())}
        write_json(folder / RECORD_FILE, header | stored)
        return folder / RECORD_FILE


def origin_of(params: TrainParameters, data: Dataset) -> Origin:
    corrected = stored_digests(data, "relabelled") | stored_digests(data, "added")
    return Origin(
        sources=[mask_passwords(name) for name in (params.dataset, *(params.extra_dataset or ()))],
        spec=params.dataset_spec().model_copy(update={"extra_dataset": None}),
        has_val_split=data.has_val_split,
        corrected=sorted(digest.hex() for digest in corrected),
        near_duplicates={key.hex(): group for key, group in near_duplicate_groups(data).items()},
    )


def read_training_record(registry: Registry, version: ModelVersion) -> TrainingRecord:
    """A version of release 0.1 or 0.2 has none, and gets what its card says."""
    if RECORD_TAG not in version.tags:
        sources = [registry.card(version).provenance["dataset"]]
        origin = Origin(
            sources=sources, spec=DatasetSpec(), has_val_split=False, near_duplicates={}
        )
        return TrainingRecord(origin=origin)
    with tempfile.TemporaryDirectory() as scratch:
        path = registry.fetch_artifact(version, RECORD_FILE, Path(scratch))
        stored = json.loads(path.read_bytes())
    check_version("training record", stored.pop("format_version"), FORMAT_VERSION)
    former_home = Path(stored.pop("home", home()))
    sources = stored["origin"]["sources"]
    stored["origin"]["sources"] = [_follow_home(source, former_home) for source in sources]
    return TypeAdapter(TrainingRecord).validate_python(stored)


def _follow_home(source: str, former_home: Path) -> str:
    """A dataset inside a home that was moved or restored since is now inside this one."""
    if former_home == home() or not Path(source).is_relative_to(former_home):
        return source
    moved = home() / Path(source).relative_to(former_home)
    return str(moved) if moved.exists() else source
