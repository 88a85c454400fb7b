"""Calibrating a finished job's model, and storing the result in its folder."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pixkiln.model_zoo._atomic import write_json
from pixkiln.model_zoo._card import CARD_FILE, Calibration, ModelCard, read_card, read_seen
from pixkiln.model_zoo._embeddings import write_reference
from pixkiln.model_zoo._end_to_end import multi_label_outputs, single_label_outputs
from pixkiln.model_zoo._job import MODEL_FOLDER, START_FOLDER
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._inference.held_out import (
    HELD_OUT_FILE,
    HeldOut,
    read_held_out,
    reference_size,
    sample,
    score_validation,
)
from pixkiln.tasks._models import thresholds

_TRAINED_ON_VALIDATION = "trained_on_validation"
"""In a card's provenance: whether the model, or an ancestor, was fitted on validation images."""
_MAX_LOGITS = 20_000_000


def calibrate(job_folder: Path, data: Dataset, target_accuracy: float) -> Calibration | None:
    """Returns None if the model has no held-out images. It is safe to interrupt and to repeat."""
    model = job_folder / MODEL_FOLDER
    card = read_card(model)
    if card.calibration and card.calibration.target_accuracy == target_accuracy:
        return card.calibration

    start = job_folder / START_FOLDER
    start_used_validation = start.exists() and _trained_on_validation(read_card(start))
    is_cross_validated = (job_folder / HELD_OUT_FILE).exists()
    used_validation = is_cross_validated or _keeps_last_epoch(card)
    held_out = None
    if is_cross_validated:
        held_out = read_held_out(job_folder / HELD_OUT_FILE, card)
    elif not used_validation:
        left_out = read_seen(start) if start_used_validation else set()
        held_out = score_validation(model, data, left_out)

    calibration = None
    if held_out and len(held_out.logits):
        calibration = fit_calibration(held_out, target_accuracy)
        calibration = _with_unknown(calibration, held_out, model, card)
    # The card is written last and in one step, so it never describes a file that is not there.
    provenance = card.provenance | {
        _TRAINED_ON_VALIDATION: used_validation or start_used_validation
    }
    card = replace(card, calibration=calibration, provenance=provenance)
    write_json(model / CARD_FILE, card.to_json())
    return calibration


def _keeps_last_epoch(card: ModelCard) -> bool:
    return bool(card.provenance.get("recipe", {}).get("keep") == "last")


def _trained_on_validation(card: ModelCard) -> bool:
    return bool(card.provenance.get(_TRAINED_ON_VALIDATION)) or _keeps_last_epoch(card)


def fit_calibration(held_out: HeldOut, target_accuracy: float) -> Calibration:
    """The temperature, and the thresholds for `accept` and for the classes."""
    images, classes = held_out.logits.shape
    chosen = sample(np.arange(images), _MAX_LOGITS // classes)
    logits = torch.from_numpy(held_out.logits[chosen])
    labels = torch.from_numpy(held_out.labels[chosen])
    temperature = thresholds.fit_temperature(logits, labels)

    class_thresholds: tuple[float, ...] = ()
    if labels.ndim == 2:
        class_thresholds = thresholds.fit_class_thresholds(logits / temperature, labels)
        outputs = multi_label_outputs(logits, temperature, torch.tensor(class_thresholds))
        _, applies, certainty = outputs
        is_correct = (applies == labels.bool()).all(1)
    else:
        probabilities, certainty = single_label_outputs(logits, temperature)
        is_correct = probabilities.argmax(1) == labels
    return Calibration(
        temperature=temperature,
        target_accuracy=target_accuracy,
        accept_threshold=thresholds.fit_accept_threshold(certainty, is_correct, target_accuracy),
        held_out_count=len(labels),
        class_thresholds=class_thresholds,
    )


def _with_unknown(
    calibration: Calibration, held_out: HeldOut, model: Path, card: ModelCard
) -> Calibration:
    """Add the threshold for `unknown`, and store its reference in the model's folder."""
    if card.calibration:  # Only the target has changed, and the reference is in use.
        threshold = card.calibration.unknown_threshold
        sha256 = card.calibration.reference_sha256
    else:
        reference, threshold = fit_unknown(held_out, reference_size(card))
        sha256 = "" if threshold is None else write_reference(model, reference.numpy())
    return replace(calibration, unknown_threshold=threshold, reference_sha256=sha256)


def fit_unknown(held_out: HeldOut, size: int) -> tuple[Tensor, float | None]:
    """A reference of at most `size` embeddings, and its threshold if there can be one."""
    vectors, groups = map(torch.from_numpy, held_out.training)
    chosen = sample(np.arange(len(vectors)), size)
    reference = functional.normalize(vectors[chosen], dim=1).half()
    if not reference.numel():
        return reference, None

    # A network draws the images that it was trained on close together. New images are further
    # away, so the validation images can lower the threshold.
    found = []
    for embeddings in filter(None, (held_out.training, held_out.validation)):
        threshold = thresholds.fit_unknown_threshold(
            torch.from_numpy(embeddings.vectors),
            torch.from_numpy(embeddings.groups),
            reference.float(),
            groups[chosen],
        )
        if threshold is not None:
            found.append(threshold)
    return reference, min(found, default=None)
