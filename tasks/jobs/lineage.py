"""The images that a starting model, or any of its ancestors, was trained on.

Such an image, or a near-duplicate, can neither validate nor calibrate a model that starts from it.
"""

import shutil
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.atomic import atomic_file
from pixkiln.model_zoo.card import (
    SPARED_FILE,
    ModelCard,
    pack_seen,
    read_card,
    read_seen,
    read_spared,
)
from pixkiln.model_zoo.job import TRAIN_ROWS, TrainingPlan
from pixkiln.tasks import upgrade
from pixkiln.tasks.data import leakage
from pixkiln.tasks.data.manifest import SPLITS, used
from pixkiln.tasks.data.prepared import Dataset, split_digests, split_groups
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.version import DATASET_TAG, WEIGHTS_TAG, ModelVersion
from pixkiln.tasks.runtime.home import cached_folder, fingerprint

FITTED_ON_VALIDATION = "fitted_on_validation"
"""In a card's provenance: the `Part` of the model that its validation images fitted."""
_SPENT_FILE = "spent.npy"
"""In a job's folder: which validation images its first attempt moved to training."""

Part = Literal["nothing", "head", "network"]


class JobImages(NamedTuple):
    """Indices into the dataset's training images, followed by its validation images."""

    train: NDArray[np.int64]
    val: NDArray[np.int64]


def has_trained_backbone(card: ModelCard) -> bool:
    """Bare weights have no provenance."""
    return bool(card.provenance) and upgrade.backbone_was_trained(card.provenance)


def recipe_of(card: ModelCard) -> dict[str, Any]:
    return dict(card.provenance.get("recipe", {}))


def fitted_part(card: ModelCard) -> Part:
    """A model that never went through calibration does not say, so its recipe decides."""
    part: Part = "nothing"
    if FITTED_ON_VALIDATION in card.provenance:
        part = card.provenance[FITTED_ON_VALIDATION]
    elif recipe_of(card).get("keep") == "last":
        part = "network"
    elif recipe_of(card).get("probe"):
        part = "head"
    return part


def inherited_images(start: Path | None, *, is_probe: bool) -> set[bytes]:
    """The images that fitted those weights of `start` that a new model takes over."""
    if start is None or not start.exists():
        return set()
    card = read_card(start)
    if is_probe and not has_trained_backbone(card):  # A probe replaces the head.
        return set()
    if not is_probe and fitted_part(card) == "head":
        return read_seen(start)
    return read_seen(start) - read_spared(start)


def spent_validation(inherited: set[bytes], data: Dataset) -> NDArray[np.bool_]:
    """For each validation image: whether it, a near-duplicate or one of its group is inherited."""
    if not inherited:
        return np.zeros(data.counts["val"], bool)
    spent = inherited | leakage.near_duplicates_of(inherited, data)
    is_spent = [digest in spent for digest in split_digests(data, *SPLITS)]
    spent_groups = split_groups(data, *SPLITS)[is_spent]
    return np.isin(split_groups(data, "val"), spent_groups)


def job_images(plan: TrainingPlan, data: Dataset, folder: Path | None = None) -> JobImages:
    """What a job trains and validates on. With its `folder`, that is the same in each attempt."""
    if folder and ((folder / _SPENT_FILE).exists() or (folder / TRAIN_ROWS).exists()):
        is_spent = _staged_as_spent(folder, data)
    else:
        is_spent = spent_validation(inherited_images(plan.start, is_probe=plan.recipe.probe), data)
        if folder and is_spent.any():
            with atomic_file(folder / _SPENT_FILE) as draft, draft.open("wb") as file:
                np.save(file, is_spent)
    order = _order(is_spent, data)
    # If no epoch is chosen, the validation images are trained on.
    validating = 0 if plan.recipe.keep == "last" else int((~is_spent).sum())
    return JobImages(order[: len(order) - validating], order[len(order) - validating :])


def staged_order(folder: Path, data: Dataset) -> NDArray[np.int64]:
    """Both parts of the `job_images` of a staged job, one after the other."""
    return _order(_staged_as_spent(folder, data), data)


def _staged_as_spent(folder: Path, data: Dataset) -> NDArray[np.bool_]:
    if not (folder / _SPENT_FILE).exists():
        return np.zeros(data.counts["val"], bool)
    is_spent: NDArray[np.bool_] = np.load(folder / _SPENT_FILE)
    return is_spent


def _order(is_spent: NDArray[np.bool_], data: Dataset) -> NDArray[np.int64]:
    train = data.counts["train"]
    return np.concatenate([np.arange(train), train + np.argsort(~is_spent, kind="stable")])


def write_spared(model: Path, inherited: set[bytes], data: Dataset, part: Part) -> None:
    """Record which of the images that the model has seen never trained its network."""
    spared = read_seen(model) - inherited
    if part != "head":
        spared -= set(split_digests(data, "train"))
        is_trained_on = spent_validation(inherited, data) | (part == "network")
        spared -= set(compress(split_digests(data, "val"), is_trained_on))
    with atomic_file(model / SPARED_FILE) as draft:
        draft.write_bytes(pack_seen(spared))


def with_spared_images(start: Path, data: Dataset) -> Path:
    """`start`, or a copy with a `SPARED_FILE` if it lacks one."""
    card = read_card(start)
    if (start / SPARED_FILE).exists() or fitted_part(card) == "network" or not read_seen(start):
        return start
    spared = _spared_by_registry(card)
    if spared is None:
        has_same_splits = card.provenance.get("dataset_digest") == data.digest
        spared = set(split_digests(data, "val")) if has_same_splits else set()
    packed = pack_seen(spared)

    def fill(folder: Path) -> None:
        shutil.copytree(start, folder, dirs_exist_ok=True)
        (folder / SPARED_FILE).write_bytes(packed)

    return cached_folder("models", fingerprint(card.to_json(), packed.hex()), fill)


def _spared_by_registry(card: ModelCard) -> set[bytes] | None:
    """None if the model is not registered."""
    registry = Registry()
    found = registry.find_by_weights(card.weights_sha256)
    if not found:
        return None

    def read_splits(version: ModelVersion) -> list[tuple[bytes, str]]:
        return [(entry.digest, entry.split) for entry in used(registry.manifest(version))]

    versions = [
        upgrade.EarlierVersion(
            each.tags.get(WEIGHTS_TAG), each.tags.get(DATASET_TAG), partial(read_splits, each)
        )
        for each in registry.list_versions(found.name)
    ]
    return upgrade.spared_images(card, versions)
