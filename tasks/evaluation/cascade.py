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
from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.model_zoo.model.cascade import confidence
from pixkiln.model_zoo.model.labels import LabelKind, label_kind
from pixkiln.model_zoo.model.objective import Objective, make_objective, score
from pixkiln.model_zoo.model.reference import write_arrays
from pixkiln.model_zoo.networks import dinov2
from pixkiln.model_zoo.networks.backbones import BACKBONES
from pixkiln.model_zoo.probe.features import Features
from pixkiln.model_zoo.probe.fitting import class_balance, cross_validate
from pixkiln.model_zoo.probe.regression import LinearHead, Regression
from pixkiln.model_zoo.probe.sampling import covering_sample
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.data.splits import deal_groups
from pixkiln.tasks.evaluation.cached_scoring import cached_features
from pixkiln.tasks.evaluation.held_out import HeldOut, reference_size
from pixkiln.tasks.evaluation.scorer import Scorer
from pixkiln.tasks.evaluation.scores import effective_size
from pixkiln.tasks.evaluation.thresholds import fit_temperature, similarities_to_others
from pixkiln.tasks.jobs import lineage
from pixkiln.tasks.runtime.home import cache

log = logging.getLogger(__name__)

_MIN_IMAGE_SIZE = 168
_SIZE_SHARE = 3 / 8
_MIN_GROUPS = 300
"""Fewer could not show a loss of `_MAX_ACCURACY_LOSS`."""
_MAX_ACCURACY_LOSS = 0.003
_MAX_F1_LOSS = 0.01
_MAX_BRIER_RISE = 0.02
_UNFAMILIAR_SHARE = 0.03
"""Three times the share that is `unknown`, because a small image hides what makes it strange."""
_MAX_COST = 0.8
"""Of the network alone. A smaller gain is not worth any risk."""
_FOLDS = 5
_THRESHOLDS = 20


def fit_cascade(
    model: Path, card: ModelCard, data: Dataset, held_out: HeldOut
) -> tuple[Cascade | None, HeldOut]:
    """The cascade, if it pays, with its file in `model`; and the logits that the model now gives.

    `held_out.images` count the dataset's training and then its validation images.
    """
    if card.network not in dinov2.WIDTHS or card.bank_size or held_out.images is None:
        return None, held_out
    if card.preprocessing.size < _MIN_IMAGE_SIZE or card.preprocessing.views != "plain":
        return None, held_out
    if effective_size(np.unique(held_out.groups, return_counts=True)[1].tolist()) < _MIN_GROUPS:
        return None, held_out

    size = dinov2.PATCH_SIZE * round(_SIZE_SHARE * card.preprocessing.size / dinov2.PATCH_SIZE)
    log.info(f"Trying a first stage at {size} px, for faster prediction.")
    kind = label_kind(card)
    rows = prepared.split_rows(data, "train", "val")
    images = PackedImages(prepared.pack_paths(data), rows, card.preprocessing)
    digests = prepared.split_digests(data, "train", "val")
    labels = torch.from_numpy(rows["label"][held_out.images].astype(np.int64))
    objective = make_objective(kind, prepared.label_matrix(data), torch.device("cpu"))
    width = dinov2.WIDTHS[card.network]
    with tempfile.TemporaryDirectory(".partial", ".", cache()) as scratch:
        features = cached_features(
            Scorer(model), images, digests, held_out.images, Path(scratch), first_size=size
        )
        head, early = _fit_head(card, features, objective, labels, _folds(held_out, labels), width)
        parts = np.array_split(np.arange(len(labels)), 1 + len(labels) // 1024)
        embeddings = torch.cat([features.take(part)[:, : 2 * width].clone() for part in parts])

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
    comparison = _Comparison(kind, objective, labels, early, whole / scale)
    threshold = comparison.lowest_safe_threshold(confidences, held_out.is_given_validation)

    is_early = confidences >= threshold
    share = float(is_early.float().mean())
    cost = BACKBONES[card.network].cost
    relative_cost = cost(size) / cost(card.preprocessing.size) + 1 - share
    if relative_cost > _MAX_COST:
        log.info(f"It can answer only {share:.0%} of the images without loss, so it is left out.")
        return None, held_out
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


def _folds(held_out: HeldOut, labels: Tensor) -> Tensor:
    """The probe's own, which keep scenes together. A large dataset has only one, which is split."""
    folds = held_out.folds
    if folds is None or len(np.unique(folds)) < 2:
        folds = deal_groups(labels.numpy(), held_out.groups, _FOLDS, seed=0)
    return torch.from_numpy(folds)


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

    def __init__(
        self, kind: LabelKind, objective: Objective, labels: Tensor, early: Tensor, whole: Tensor
    ) -> None:
        self._objective, self._labels, self._early, self._whole = objective, labels, early, whole
        truth = kind.soft_targets(whole, objective.targets(labels), softening=0)
        early_brier, whole_brier = (
            (kind.probabilities(logits) - truth).square().sum(1) for logits in (early, whole)
        )
        self._brier_rise = early_brier - whole_brier

    def lowest_safe_threshold(self, confidences: Tensor, is_given: NDArray[np.bool_]) -> float:
        """The user's validation images may be from another source, so they must not lose either."""
        samples = [torch.ones(len(is_given), dtype=torch.bool)]
        samples += [torch.from_numpy(is_given)] if is_given.any() else []
        shares = torch.arange(_THRESHOLDS) / _THRESHOLDS
        thresholds = confidences[confidences >= 0].quantile(shares)
        for threshold in thresholds.tolist():
            if all(self._is_safe(confidences >= threshold, sample) for sample in samples):
                return float(threshold)
        return float("inf")

    def _is_safe(self, is_early: Tensor, sample: Tensor) -> bool:
        mixed = torch.where(is_early[:, None], self._early, self._whole)
        before, after = (
            score(self._objective, logits[sample], self._labels[sample])
            for logits in (self._whole, mixed)
        )
        return (
            before["accuracy"] - after["accuracy"] <= _MAX_ACCURACY_LOSS
            and before["macro_f1"] - after["macro_f1"] <= _MAX_F1_LOSS
            and float((self._brier_rise * is_early)[sample].mean()) <= _MAX_BRIER_RISE
        )
