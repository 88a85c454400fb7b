"""Comparing two candidates, image by image, on images that neither was trained on."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.atomic import atomic_file
from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.job import HELD_OUT_FILE, MODEL_FOLDER, VAL_ROWS
from pixkiln.model_zoo.model.labels import label_kind
from pixkiln.model_zoo.recipes import Metric
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.evaluation.scorer import Scorer
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.planning.selection import HeldOutScore
from pixkiln.tasks.tuning.candidates import MAX_TRIAL_IMAGES, TRIAL_HELD_OUT_SHARE

Indices = NDArray[np.int64]
_SPLITS = ("train", "val")
_IMAGES_FILE = "trial_images.npy"
_GOOD_PROBE_ERROR = 0.11
_GOOD_ERROR_FROM_SCRATCH = 0.03
_GOOD_SHARE_OF_GUESSING_ERROR = 0.25
"""Where one class has most images, a high accuracy alone says little."""
_MARGIN = 0.25
"""In standard errors. A near tie goes to the earlier candidate."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """How a model fares on each of its held-out images."""

    images: Indices
    """Sorted indices into the whole dataset's training images and then validation images."""
    brier: NDArray[np.float32]
    is_correct: NDArray[np.bool_]
    is_first_fold: NDArray[np.bool_]
    labels: NDArray[np.int32]
    metric: Metric

    def among(self, images: Indices) -> "Evidence":
        chosen = np.isin(self.images, images)
        arrays: dict[str, Any] = {
            name: value[chosen] for name, value in vars(self).items() if name != "metric"
        }
        return Evidence(**arrays, metric=self.metric)

    @property
    def weights(self) -> NDArray[np.float64]:
        """They sum to 1. Unless the metric is accuracy, every class counts the same."""
        counts = np.bincount(self.labels)[self.labels]
        weights: NDArray[np.float64] = 1 / (counts**0 if self.metric == "accuracy" else counts)
        return weights / float(weights.sum())

    @property
    def score(self) -> HeldOutScore:
        accuracy, brier = self.is_correct.mean(), self.brier @ self.weights
        return HeldOutScore(accuracy=float(accuracy), brier=float(brier))

    def is_good_enough(self, *, is_probe: bool) -> bool:
        guessing_error = 1 - np.bincount(self.labels, self.weights).max()
        limit = _GOOD_PROBE_ERROR if is_probe else _GOOD_ERROR_FROM_SCRATCH
        error = ~self.is_correct @ self.weights
        return bool(error <= min(limit, _GOOD_SHARE_OF_GUESSING_ERROR * guessing_error))


def note_trial_images(job: Job, train: Indices, val: Indices) -> None:
    """Say which of the dataset's images a job has, unless it has them all."""
    with atomic_file(job.folder / _IMAGES_FILE) as draft, draft.open("wb") as file:
        np.save(file, np.concatenate([train, val]))


def read_evidence(job: Job, data: Dataset, metric: Metric, limits: Limits) -> Evidence | None:
    """`data` is the whole dataset. None if the job held out no image."""
    import torch

    from pixkiln.tasks.evaluation.thresholds import fit_temperature  # Imports torch.

    images, folds, outputs = _held_out_logits(job, data, limits)
    images, first = np.unique(images, return_index=True)
    if not len(images):
        return None
    card = read_card(job.folder / MODEL_FOLDER)
    kind = label_kind(card)
    labels = prepared.split_rows(data, *_SPLITS)["label"][images]
    targets = torch.from_numpy(kind.targets(prepared.label_sets(data), len(data.classes))[labels])
    logits = torch.from_numpy(outputs[first])
    probabilities = kind.probabilities(logits / fit_temperature(logits, targets, kind))
    errors = probabilities - kind.soft_targets(logits, targets, softening=0)
    answers = kind.decide(probabilities, torch.tensor(card.class_thresholds))
    return Evidence(
        images=images,
        brier=errors.square().sum(1).numpy(),
        is_correct=kind.is_correct(answers, targets).numpy(),
        is_first_fold=folds[first] == folds.min(),
        labels=labels,
        metric=metric,
    )


def _held_out_logits(
    job: Job, data: Dataset, limits: Limits
) -> tuple[Indices, Indices, NDArray[np.float32]]:
    """The images, their folds and their logits: out of fold, or else of the validation images."""
    from pixkiln.tasks.evaluation.held_out import read_held_out, sample  # Imports torch.

    model = job.folder / MODEL_FOLDER
    own = job.folder / _IMAGES_FILE
    images = np.load(own) if own.exists() else np.arange(data.counts["train"] + data.counts["val"])
    if (job.folder / HELD_OUT_FILE).exists():
        held_out = read_held_out(job.folder / HELD_OUT_FILE, read_card(model))
        if held_out.images is None or held_out.folds is None:  # An earlier release trained it.
            return images[:0], images[:0], held_out.logits[:0]
        return images.take(held_out.images, mode="clip"), held_out.folds, held_out.logits
    val_count = len(np.load(job.folder / VAL_ROWS))
    chosen = sample(images[len(images) - val_count :], MAX_TRIAL_IMAGES)
    # The pixels that the job had may have left the cache since then.
    val = prepared.resplit(data, chosen[:0], chosen)
    val = prepared.resized(val, read_card(model).preprocessing.size, limits)
    logits, _ = Scorer(model).logits_and_embeddings(prepared.split_images(val, "val"))
    return chosen, np.zeros_like(chosen), logits


def trial_splits(data: Dataset, leader: Evidence) -> tuple[Indices, Indices]:
    """A trial's training and validation images. It holds out a fold that the leader held out.

    That fold keeps the shots of a scene together, so it flatters neither of them.
    """
    rng = np.random.default_rng(0)
    groups = prepared.split_groups(data, *_SPLITS)
    fold = leader.images[leader.is_first_fold]
    held_out = rng.permutation(fold)[: int(TRIAL_HELD_OUT_SHARE * MAX_TRIAL_IMAGES)]
    rest = rng.permutation(np.flatnonzero(~np.isin(groups, groups[fold])))
    # The leader's images come first, so that two probes on samples are compared on all of them.
    rest = rest[np.argsort(~np.isin(rest, leader.images), kind="stable")]
    return np.sort(rest[: MAX_TRIAL_IMAGES - len(held_out)]), np.sort(held_out)


def margin(challenger: Evidence, leader: Evidence) -> float:
    """By how much the challenger's Brier score must be lower. Both have the same images."""
    differences, weights = challenger.brier - leader.brier, leader.weights
    deviations = weights * (differences - differences @ weights)
    return _MARGIN * math.sqrt(deviations @ deviations)
