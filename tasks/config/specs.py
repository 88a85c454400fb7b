"""The parts of a run's flat parameters that reading a dataset and planning a model each need."""

import math
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pixkiln.model_zoo.job import Strategy
from pixkiln.tasks.config import fields
from pixkiln.tasks.config.fields import Parameters

Augment = Literal["none", "no_crop", "no_flip", "standard", "strong"]

DETECTOR = "detector"
"""The recipe of a run with `normal_class`."""

RECIPE_OVERRIDES = {
    *("epochs", "batch_size", "lr", "seed", "optimizer", "schedule", "weight_decay"),
    *("precision", "accumulation", "metric", "patience", "balance", "head_only"),
}
"""The train parameters that replace the recipe's field of the same name."""


class DatasetSpec(Parameters):
    """How to read a dataset: its columns, its filters, and what is added to it."""

    include: fields.Include = None
    exclude: fields.Exclude = None
    group_by: fields.GroupBy = None
    max_skipped: fields.MaxSkipped = 0.1
    path_column: fields.PathColumn = None
    label_column: fields.LabelColumn = None
    split_column: fields.SplitColumn = None
    image_folder: fields.ImageFolder = None
    label_separator: fields.LabelSeparator = None
    multi_label: fields.MultiLabel = None
    label_from: fields.LabelFrom = None
    extra_dataset: fields.ExtraDataset = None
    encoding: fields.Encoding = None
    value_range: fields.ValueRange = None
    merge_labels: fields.MergeLabels = None


class ReadsDataset(Parameters):
    """Flat parameters that have each field of `DatasetSpec`."""

    def dataset_spec(self) -> DatasetSpec:
        return DatasetSpec(**{name: getattr(self, name) for name in DatasetSpec.model_fields})


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The model that a run asks for. `TrainParameters` describes the fields."""

    recipe: str
    model: str | None
    image_size: int | None
    pretrained: bool | None
    weights: str | None
    warm_start: bool
    augment: Augment
    strategy: Strategy
    time_limit_minutes: float | None
    target_recall: list[str] | None
    normal_class: str | None
    overrides: dict[str, Any]
    """Those of `RECIPE_OVERRIDES` that the run sets."""

    @property
    def recall_by_class(self) -> dict[str, float]:
        return read_target_recall(self.target_recall or ())


def read_target_recall(texts: Iterable[str]) -> dict[str, float]:
    """From texts such as `crack=0.98`. Raises ValueError."""
    targets: dict[str, float] = {}
    for text in texts:
        name, _, number = text.rpartition("=")
        name = unicodedata.normalize("NFC", name.strip())
        try:
            recall = float(number)
        except ValueError:
            recall = math.nan
        if not name or not 0 < recall < 1:
            raise ValueError(f'write CLASS=0.98, with a recall between 0 and 1, and not "{text}"')
        if targets.setdefault(name, recall) != recall:
            raise ValueError(f'"{name}" has two targets')
    return targets
