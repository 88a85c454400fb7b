"""Planning a defect detector: its recipe, its image size and the size of its memory bank."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pixkiln.model_zoo.card import ModelCard, read_card
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.tasks.config.specs import DETECTOR
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.jobs.lineage import has_trained_backbone

# Prediction computes in float32, and rounding would shift the distances that set the threshold.
DETECTOR_RECIPE = replace(RECIPES["probe"], name=DETECTOR, precision="fp32")

_NETWORKS = ("dinov2_small", "dinov2_base")
_SIZES = (224, 448)
_PATCH_SIZE = 14
_MAX_BANK_SIZE = 16_384
_MIN_GOOD_IMAGES = 3


def detector_size(side: int) -> int:
    """The nearer size, since a defect may be a few pixels."""
    return min(_SIZES, key=lambda size: abs(size - side))


def with_memory_bank(card: ModelCard, data: Dataset, start: Path | None) -> ModelCard:
    if card.network not in _NETWORKS or card.code:
        raise InputError(f"With normal_class, model must be {' or '.join(_NETWORKS)}.")
    if start and has_trained_backbone(read_card(start)):  # Its own images would look too alike.
        raise InputError("A detector cannot start from a fine-tuned model. Leave out weights.")
    is_good = prepared.split_rows(data, "train", "val")["label"] == 0
    distinct = len(np.unique(prepared.split_groups(data, "train", "val")[is_good]))
    if distinct < _MIN_GOOD_IMAGES:
        raise InputError(
            f'A detector needs {_MIN_GOOD_IMAGES} images of "{data.classes[0]}" besides the test '
            f"images, and there are {distinct}, if a group or near-duplicates count as one. Add "
            "good images."
        )
    patches = int(is_good.sum()) * round(card.preprocessing.size / _PATCH_SIZE) ** 2
    return replace(card, bank_size=min(_MAX_BANK_SIZE, patches))
