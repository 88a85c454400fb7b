"""The files that only a probe's job has: its folds, and features to and from the cache."""

from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.atomic import atomic_file
from pixkiln.model_zoo.images.packs import PROBE_ROW
from pixkiln.model_zoo.job import CACHED_FEATURES_FILE, NEW_FEATURES_FILE, PROBE_ROWS, TrainingPlan
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.data.splits import NOT_HELD_OUT, assign_folds
from pixkiln.tasks.embeddings.store import EmbeddingStore
from pixkiln.tasks.jobs import lineage

_SPLITS = ("train", "val")


def stage_probe(folder: Path, plan: TrainingPlan, data: Dataset) -> None:
    """A resumed job keeps these files, because its checkpoint counts the images not cached then."""
    if (folder / PROBE_ROWS).exists():
        return
    order = np.concatenate(lineage.job_images(plan, data, folder))
    digests = _digests(data, order)
    rows = np.zeros(len(digests), PROBE_ROW)
    rows["group"] = prepared.split_groups(data, *_SPLITS)[order]
    rows["fold"] = _folds(plan, data, order, rows["group"])
    rows["is_cached"] = EmbeddingStore.for_training(plan).get(
        digests, folder / CACHED_FEATURES_FILE
    )
    with atomic_file(folder / PROBE_ROWS) as draft, draft.open("wb") as file:
        np.save(file, rows)


def out_of_fold_images(plan: TrainingPlan, data: Dataset) -> NDArray[np.int64]:
    """The images that a probe will hold out, numbered like those of `lineage.JobImages`."""
    order = np.concatenate(lineage.job_images(plan, data))
    folds = _folds(plan, data, order, prepared.split_groups(data, *_SPLITS)[order])
    held_out: NDArray[np.int64] = order[folds != NOT_HELD_OUT]
    return held_out


def collect_features(folder: Path, plan: TrainingPlan, data: Dataset, *, rented: bool) -> None:
    """Move a finished job's features to the cache. Those of a rented server are not trusted."""
    new_features = folder / NEW_FEATURES_FILE
    rows = None if rented else _mapped(new_features)
    if rows is not None:
        is_new = ~np.load(folder / PROBE_ROWS)["is_cached"]
        digests = compress(_digests(data, lineage.staged_order(folder, data)), is_new)
        EmbeddingStore.for_training(plan).add(list(digests), rows)
    new_features.unlink(missing_ok=True)
    (folder / CACHED_FEATURES_FILE).unlink(missing_ok=True)


def _mapped(path: Path) -> NDArray[np.floating] | None:
    try:
        rows: NDArray[np.floating] = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return None
    return rows


def _digests(data: Dataset, order: NDArray[np.int64]) -> list[bytes]:
    digests = prepared.split_digests(data, *_SPLITS)
    return [digests[index] for index in order]


def _folds(
    plan: TrainingPlan, data: Dataset, order: NDArray[np.int64], groups: NDArray[np.int64]
) -> NDArray[np.int8]:
    is_val = order >= data.counts["train"]
    if plan.backbone_was_trained:
        # Its features give away the labels of its training images, which would inflate the scores.
        is_spent = lineage.spent_validation(
            lineage.inherited_images(plan.start, is_probe=True), data
        )
        is_val[is_val] = ~is_spent[order[is_val] - data.counts["train"]]
        return np.where(is_val, 0, NOT_HELD_OUT).astype(np.int8)
    labels = prepared.split_rows(data, *_SPLITS)["label"][order]
    folds = assign_folds(labels, groups, plan.recipe.seed)
    if data.has_val_split and folds.max() == 0 and 2 * is_val.sum() < len(order):
        # A large dataset has one fold. The user's validation images may have to set the threshold.
        folds[np.isin(groups, groups[is_val])] = 0
    return folds
