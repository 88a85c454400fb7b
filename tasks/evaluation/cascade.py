"""Fitting a probe's first stage, and deciding from held-out images which ones it may answer.

The constants were chosen on the photo suite's training images. This module imports torch.
"""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pixkiln.model_zoo.card import CASCADE_FILE, Cascade, ModelCard
from pixkiln.model_zoo.model.cascade import confidence
from pixkiln.model_zoo.model.labels import LabelKind, label_kind, summarize
from pixkiln.model_zoo.model.objective import Objective, make_objective
from pixkiln.model_zoo.model.reference import write_arrays
from pixkiln.model_zoo.networks import dinov2
from pixkiln.model_zoo.networks.backbones import BACKBONES
from pixkiln.model_zoo.probe.features import Features, FeatureSample
from pixkiln.model_zoo.probe.fitting import class_balance, cross_validate
from pixkiln.model_zoo.probe.regression import LinearHead, Regression
from pixkiln.model_zoo.probe.sampling import covering_sample
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.data.splits import NOT_HELD_OUT
from pixkiln.tasks.evaluation.cached_scoring import cached_features, has_space_for
from pixkiln.tasks.evaluation.held_out import HeldOut, reference_size, sample
from pixkiln.tasks.evaluation.scorer import Scorer
from pixkiln.tasks.evaluation.scores import effective_size
from pixkiln.tasks.evaluation.thresholds import (
    fit_class_thresholds,
    fit_temperature,
    similarities_to_others,
)
from pixkiln.tasks.jobs import lineage
from pixkiln.tasks.runtime.home import cache

log = logging.getLogger(__name__)

_MIN_IMAGE_SIZE = 168
_SIZE_SHARE = 3 / 8
_MIN_GROUPS = 300
"""Fewer could not show a loss of `_MAX_ACCURACY_LOSS`."""
_MAX_ACCURACY_LOSS = 0.003
_MAX_F1_LOSS = 0.01
_MAX_RECALL_LOSS = 0.05
"""Of any one class, besides one image."""
_MAX_BRIER_RISE = 0.02
_UNFAMILIAR_SHARE = 0.03
"""Three times the share that is `unknown`, because a small image hides what makes it strange."""
_MAX_COST = 0.8
"""Of the network alone. A smaller gain is not worth any risk."""
_MAX_IMAGES = 5000
"""Of those that were held out, and again of the others. The worker computes their features."""
_SPLITS = ("train", "val")
_THRESHOLDS = 20


def fit_cascade(
    model: Path, card: ModelCard, data: Dataset, held_out: HeldOut
) -> tuple[Cascade | None, HeldOut]:
    """The cascade, if it pays, with its file in `model`; and the logits that the model now gives.

    `held_out.images` count the dataset's training and then its validation images.
    """
    unchanged = None, held_out
    held_out = held_out.take(sample(np.arange(len(held_out.logits)), _MAX_IMAGES))
    if held_out.images is None or held_out.folds is None or not _can_try(card, held_out):
        return unchanged

    size = dinov2.PATCH_SIZE * round(_SIZE_SHARE * card.preprocessing.size / dinov2.PATCH_SIZE)
    log.info(f"Trying a first stage at {size} px, for faster prediction.")
    kind = label_kind(card)
    rows = prepared.split_rows(data, *_SPLITS)
    # The head also learns from images that were never held out, such as most of a large dataset.
    all_groups = prepared.split_groups(data, *_SPLITS)
    others = np.flatnonzero(~np.isin(all_groups, all_groups[held_out.images]))
    if len(others):
        others = others[covering_sample(rows["label"][others], _MAX_IMAGES)]
    fitted = np.concatenate([held_out.images, others])
    folds = torch.from_numpy(np.concatenate([held_out.folds, np.full(len(others), NOT_HELD_OUT)]))
    fitted_labels = torch.from_numpy(rows["label"][fitted].astype(np.int64))
    labels = fitted_labels[: len(held_out.images)]
    objective = make_objective(kind, prepared.label_matrix(data), torch.device("cpu"))
    width = dinov2.WIDTHS[card.network]
    images, digests = prepared.split_images(data, *_SPLITS), prepared.split_digests(data, *_SPLITS)
    with tempfile.TemporaryDirectory(".partial", ".", cache()) as scratch:
        scorer = Scorer(model)
        features = cached_features(scorer, images, digests, fitted, Path(scratch), first_size=size)
        log.info(f"Fitting its head to the features of {len(fitted):,} images.")
        head, early = _fit_head(card, features, objective, fitted_labels, folds, width)
        embeddings = FeatureSample(features, np.arange(len(labels)), width=2 * width).take(
            slice(None)
        )

    chosen = covering_sample(labels.numpy(), reference_size(card))
    reference = functional.normalize(embeddings[chosen], dim=1).half()
    groups = torch.from_numpy(held_out.groups)
    similarity = similarities_to_others(embeddings, groups, reference.float(), groups[chosen])
    min_similarity = float(similarity.clamp(min=-1).quantile(_UNFAMILIAR_SHARE))

    targets, whole = torch.from_numpy(held_out.labels), torch.from_numpy(held_out.logits)
    temperature = fit_temperature(early, targets, kind)
    scale = fit_temperature(whole, targets, kind)
    early = early / temperature
    confidences = confidence(kind, early).where(similarity >= min_similarity, -1)
    comparison = _Comparison(kind, targets, early, whole / scale)
    threshold = comparison.lowest_safe_threshold(confidences, held_out.is_given_validation)

    is_early = confidences >= threshold
    share = float(is_early.float().mean())
    cost = BACKBONES[card.network].cost
    relative_cost = cost(size) / cost(card.preprocessing.size) + 1 - share
    if relative_cost > _MAX_COST:
        log.info(f"It can answer only {share:.0%} of the images without loss, so it is left out.")
        return unchanged
    arrays = {
        "weight": head.weight / temperature,
        "bias": head.bias / temperature,
        "reference": reference,
    }
    cascade = Cascade(
        size=size,
        min_confidence=threshold,
        min_similarity=min_similarity,
        logit_scale=scale,
        early_share=share,
        relative_cost=relative_cost,
        sha256=write_arrays(model / CASCADE_FILE, {k: v.numpy() for k, v in arrays.items()}),
    )
    logits = torch.where(is_early[:, None], early * scale, whole)
    return cascade, replace(held_out, logits=logits.numpy())


def _can_try(card: ModelCard, held_out: HeldOut) -> bool:
    preprocessing, targets = card.preprocessing, held_out.labels
    is_plain_dinov2 = card.network in dinov2.WIDTHS and preprocessing.views == "plain"
    if not is_plain_dinov2 or card.bank_size or preprocessing.size < _MIN_IMAGE_SIZE:
        return False
    support = label_kind(card).count(targets, targets, len(card.classes))[0]
    groups = effective_size(np.unique(held_out.groups, return_counts=True)[1].tolist())
    return bool(support.all()) and groups >= _MIN_GROUPS and has_space_for(2 * len(targets))


def _fit_head(
    card: ModelCard,
    features: Features,
    objective: Objective,
    labels: Tensor,
    folds: Tensor,
    class_token_width: int,
) -> tuple[LinearHead, Tensor]:
    """The head for all images, and the out-of-fold logits. It is chosen as the probe's is."""
    is_balanced = lineage.recipe_of(card).get("balance")
    balance = class_balance(labels) if is_balanced else torch.ones(len(labels))
    candidates = []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for emphasized in (class_token_width, 0):
            regression = Regression(features, labels, objective, lambda: None, emphasized)
            validated = cross_validate(regression, objective, labels, folds, balance)
            candidates.append((validated, regression))
    chosen, regression = min(candidates, key=lambda candidate: candidate[0].loss)
    weights = regression.fit(chosen.mean_weights, balance[:, None], chosen.penalty)
    return regression.head(weights[..., 0]), chosen.logits


class _Comparison:
    """The calibrated logits of the first stage and of the whole network, on the same images."""

    def __init__(self, kind: LabelKind, targets: Tensor, early: Tensor, whole: Tensor) -> None:
        self._kind, self._targets, self._early, self._whole = kind, targets, early, whole
        self._thresholds = torch.tensor(
            fit_class_thresholds(whole, targets) if kind.has_class_thresholds else ()
        )

    def lowest_safe_threshold(self, confidences: Tensor, is_given: NDArray[np.bool_]) -> float:
        """The user's validation images may be from another source, so they must not lose either."""
        samples = [torch.ones(len(is_given), dtype=torch.bool)]
        samples += [torch.from_numpy(is_given)] if is_given.any() else []
        shares = torch.arange(_THRESHOLDS) / _THRESHOLDS
        for threshold in confidences[confidences >= 0].quantile(shares).tolist():
            mixed = torch.where(confidences[:, None] >= threshold, self._early, self._whole)
            if all(self._is_safe(mixed, chosen) for chosen in samples):
                return float(threshold)
        return float("inf")

    def _is_safe(self, mixed: Tensor, chosen: Tensor) -> bool:
        (before, counts), (after, new_counts) = (
            self._scores(logits[chosen], self._targets[chosen]) for logits in (self._whole, mixed)
        )
        support, lost = counts[0], counts[2] - new_counts[2]
        return (
            before["accuracy"] - after["accuracy"] <= _MAX_ACCURACY_LOSS
            and before["macro_f1"] - after["macro_f1"] <= _MAX_F1_LOSS
            and after["brier"] - before["brier"] <= _MAX_BRIER_RISE
            and bool((lost <= 1 + _MAX_RECALL_LOSS * support).all())
        )

    def _scores(
        self, logits: Tensor, targets: Tensor
    ) -> tuple[dict[str, float], NDArray[np.int64]]:
        kind = self._kind
        probabilities = kind.probabilities(logits)
        answers = kind.decide(probabilities, self._thresholds)
        truth = targets.bool() if kind.has_class_thresholds else targets
        counts = kind.count(truth.numpy(), kind.predicted(answers).numpy(), logits.shape[1])
        errors = probabilities - kind.soft_targets(logits, targets, softening=0)
        scores = summarize(counts, float(kind.is_correct(answers, targets).double().mean()))
        return scores | {"brier": float(errors.square().sum(1).mean())}, counts
