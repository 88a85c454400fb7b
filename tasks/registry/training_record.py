"""`training.json`: what a version's manifest and model card do not say of how it was trained."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.card import check_version
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.specs import DatasetSpec
from pixkiln.tasks.data.prepared import Dataset, near_duplicate_groups
from pixkiln.tasks.data.restoring import Origin
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.version import RECORD_TAG, ModelVersion
from pixkiln.tasks.runtime.failures import mask_passwords

FORMAT_VERSION = 1
RECORD_FILE = "training.json"


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    origin: Origin

    def write(self, folder: Path) -> Path:
        stored = TypeAdapter(TrainingRecord).dump_python(self, mode="json")
        write_json(folder / RECORD_FILE, {"format_version": FORMAT_VERSION, **stored})
        return folder / RECORD_FILE


def origin_of(params: TrainParameters, data: Dataset) -> Origin:
    return Origin(
        sources=[mask_passwords(name) for name in (params.dataset, *(params.extra_dataset or ()))],
        spec=params.dataset_spec().model_copy(update={"extra_dataset": None}),
        has_val_split=data.has_val_split,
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
    return TypeAdapter(TrainingRecord).validate_python(stored)
