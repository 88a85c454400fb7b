"""Calibrating a finished job's model, and storing the result in its folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pixkiln.model_zoo._atomic import write_json
from pixkiln.model_zoo._card import CARD_FILE, Calibration, ModelCard, read_card, read_seen
from pixkiln.model_zoo._embeddings import write_reference
from pixkiln.model_zoo._end_to_end import multi_label_outputs, single_label_outputs
from pixkiln.model_zoo._job import HELD_OUT_FILE, MODEL_FOLDER, START_FOLDER
from pixkiln.tasks._datasets.prepared import Dataset, split_digests
from pixkiln.tasks._inference.held_out import (
    HeldOut,
    embed_training,
    read_held_out,
    reference_size,
    sample,
    score_validation,
    write_logits,
)
from pixkiln.tasks._inference.scorer import Scorer
from pixkiln.tasks._models import thresholds
from pixkiln.tasks._models.plan import has_trained_backbone

_FITTED_ON_VALIDATION = "fitted_on_validation"
"""In a card's provenance: the `_Part` that validation images fitted, here or in an ancestor."""
_LOGITS_FILE = "calibration.npz"
"""In the job's folder: the held-out logits, from which a new target gets its threshold."""
_MAX_LOGITS = 20_000_000

_Part = Literal["nothing", "head", "network"]


def calibrate(job_folder: Path, data: Dataset, target_accuracy: float) -> Calibration | None:
    """Returns None if the model has no held-out images. It is safe to interrupt and to repeat."""
    model = job_folder / MODEL_FOLDER
    card = read_card(model)
    if card.calibration is None:
        card = _calibrated(job_folder, card, data, target_accuracy)
    elif card.calibration.target_accuracy != target_accuracy:
        refitted = fit_calibration(read_held_out(job_folder / _LOGITS_FILE, card), target_accuracy)
        calibration = replace(
            card.calibration,
            target_accuracy=target_accuracy,
            accept_threshold=refitted.accept_threshold,
        )
        card = replace(card, calibration=calibration)
    # The card is written last and in one step, so it never describes a file that is not there.
    write_json(model / CARD_FILE, card.to_json())
    return card.calibration


def _calibrated(job_folder: Path, card: ModelCard, data: Dataset, target: float) -> ModelCard:
    held_out, fitted_part = _find_held_out(job_folder, card, data)
    card = replace(card, provenance=card.provenance | {_FITTED_ON_VALIDATION: fitted_part})
    is_probe = (job_folder / HELD_OUT_FILE).exists()
    if is_probe:
        card = _as_probe(card, job_folder / START_FOLDER)
    if held_out is None or not len(held_out.logits):
        return card
    if is_probe and not held_out.training.vectors.size:
        scorer = Scorer(job_folder / MODEL_FOLDER)
        held_out = replace(held_out, training=embed_training(scorer, data))
    write_logits(job_folder / _LOGITS_FILE, held_out)
    calibration = fit_calibration(held_out, target)
    reference, threshold = fit_unknown(held_out, reference_size(card))
    if threshold is not None:
        sha256 = write_reference(job_folder / MODEL_FOLDER, reference.numpy())
        calibration = replace(calibration, unknown_threshold=threshold, reference_sha256=sha256)
    return replace(card, calibration=calibration)


def _as_probe(card: ModelCard, start: Path) -> ModelCard:
    """If fine-tuning was tried and lost, the backbone is still that of the starting model."""
    was_trained = start.exists() and has_trained_backbone(read_card(start))
    return replace(card, provenance=card.provenance | {"backbone_was_trained": was_trained})


def _find_held_out(
    job_folder: Path, card: ModelCard, data: Dataset
) -> tuple[HeldOut | None, _Part]:
    """Outputs on images that fitted no part of the model, and the part that validation fitted."""
    start = job_folder / START_FOLDER
    inherited = _fitted_part(read_card(start)) if start.exists() else "nothing"
    if inherited == "head":  # A probe replaces the head. Any other recipe trains on from it.
        inherited = "nothing" if _recipe(card).get("probe") else "network"
    left_out = set() if inherited == "nothing" else read_seen(start)

    if (job_folder / HELD_OUT_FILE).exists():
        held_out = None
        if left_out.isdisjoint(split_digests(data, "val")):
            held_out = read_held_out(job_folder / HELD_OUT_FILE, card)
        return held_out, "head" if inherited == "nothing" else "network"
    if _recipe(card).get("keep") == "last":
        return None, "network"
    return score_validation(job_folder / MODEL_FOLDER, data, left_out), inherited


def _recipe(card: ModelCard) -> dict[str, Any]:
    return dict(card.provenance.get("recipe", {}))


def _fitted_part(card: ModelCard) -> _Part:
    """A model that never went through calibration does not say, so its recipe decides."""
    part: _Part = "nothing"
    if _FITTED_ON_VALIDATION in card.provenance:
        part = card.provenance[_FITTED_ON_VALIDATION]
    elif _recipe(card).get("keep") == "last":
        part = "network"
    elif _recipe(card).get("probe"):
        part = "head"
    return part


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


def fit_unknown(held_out: HeldOut, size: int) -> tuple[Tensor, float | None]:
    """A reference of at most `size` embeddings, and its threshold if there can be one."""
    vectors, groups = map(torch.from_numpy, held_out.training)
    reference = functional.normalize(vectors[:size], dim=1).half()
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
            groups[:size],
        )
        if threshold is not None:
            found.append(threshold)
    return reference, min(found, default=None)
