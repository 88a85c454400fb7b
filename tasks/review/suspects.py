"""Wrong labels and outliers, judged from the images' features.

Images are ranked by the out-of-fold probability of their label, as in confident learning
(Northcutt and others, arXiv 1911.00068).
"""

import math
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pixkiln.model_zoo.model.labels import LabelKind
from pixkiln.model_zoo.model.objective import Objective, make_objective
from pixkiln.model_zoo.model.reference import NEIGHBOURS, cosine_similarities, mean_of_nearest
from pixkiln.model_zoo.probe.features import Features, FeatureSample
from pixkiln.model_zoo.probe.fitting import fit_folds
from pixkiln.model_zoo.probe.regression import Regression
from pixkiln.tasks.data.splits import deal_groups
from pixkiln.tasks.evaluation.thresholds import fit_temperature
from pixkiln.tasks.runtime.progress import progress

_FOLDS = 5
_MAX_FITTED_IMAGES = 5_000
_MIN_FITTED_PER_CLASS = 20
"""More images would hardly change which labels stand out, so a large dataset fits on a sample."""
_CHUNK_IMAGES = 2048

_MAX_REFERENCE_IMAGES = 4096
"""Each image is compared with a sample of this size, so the cost per image does not grow."""
_MIN_GROUPS = 5 * NEIGHBOURS
_FENCE = 3.0
"""Tukey's outer fence: this many interquartile ranges beyond the quartile."""
_MIN_SPREAD = 0.005


@dataclass(frozen=True, kw_only=True)
class LabelledFeatures:
    features: Features
    labels: NDArray[np.int64]
    """Each image's row of `label_sets`."""
    label_sets: NDArray[np.bool_]
    kind: LabelKind
    groups: NDArray[np.int64]
    """Images of one group, such as near-duplicates, must not vouch for each other."""
    may_be_fitted: NDArray[np.bool_]


@dataclass(frozen=True)
class SuspectLabel:
    index: int
    suggested: tuple[int, ...]
    """The classes that the image more probably has."""
    confidence: float
    """The probability that its label is wrong."""


def find_suspect_labels(data: LabelledFeatures, device: torch.device) -> list[SuspectLabel]:
    """The images whose label the classifier disagrees with, the worst first."""
    folds = deal_groups(data.labels, data.groups, _FOLDS, seed=0)
    fitted = _sample(data)
    if len(np.unique(folds[fitted])) < 2 or len(np.unique(data.labels[fitted])) < 2:
        return []
    objective = make_objective(data.kind, data.label_sets, device)
    labels = torch.from_numpy(data.labels).to(device)
    weights, biases = _fold_classifiers(data, fitted, torch.from_numpy(folds).to(device), objective)

    ranked = []
    for start in range(0, len(labels), _CHUNK_IMAGES):
        chunk = slice(start, start + _CHUNK_IMAGES)
        rows = data.features.take(chunk).to(device).float()
        of_all_folds = torch.einsum("iw,fcw->ifc", rows, weights) + biases
        logits = of_all_folds[np.arange(len(rows)), folds[chunk]]
        losses = objective.losses(logits, labels[chunk])
        for row in (~objective.is_correct(logits, labels[chunk])).nonzero().flatten().tolist():
            classes = objective.predicted_classes(logits[row])
            ranked.append((-float(losses[row]), start + row, tuple(classes)))
    return [
        SuspectLabel(index, classes, -math.expm1(log_p)) for log_p, index, classes in sorted(ranked)
    ]


def _sample(data: LabelledFeatures) -> NDArray[np.int64]:
    """A random sample that has enough of each class, however rare."""
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(data.may_be_fitted))
    chosen = [shuffled[:_MAX_FITTED_IMAGES]]
    for has_class in data.label_sets.T:
        chosen.append(shuffled[has_class[data.labels[shuffled]]][:_MIN_FITTED_PER_CLASS])
    return np.unique(np.concatenate(chosen))


def _fold_classifiers(
    data: LabelledFeatures, fitted: NDArray[np.int64], all_folds: Tensor, objective: Objective
) -> tuple[Tensor, Tensor]:
    """The calibrated weights and biases of a classifier for each fold, which is left out of it."""
    device = all_folds.device
    folds = all_folds[fitted]
    labels = torch.from_numpy(data.labels[fitted]).to(device)
    balance = torch.ones(len(fitted), device=device)
    passes = count()
    with progress("Judging the labels", None, "passes") as report, torch.random.fork_rng():
        torch.manual_seed(0)
        sample = FeatureSample(data.features, fitted)
        regression = Regression(sample, labels, objective, lambda: report(next(passes)))
        best_loss = math.inf
        for _, weights, logits in fit_folds(regression, folds, _FOLDS, balance):
            temperature = fit_temperature(logits.cpu(), objective.targets(labels).cpu(), data.kind)
            loss = objective.summed_loss(logits / temperature, labels).item()
            if loss >= best_loss:
                break
            best_loss = loss
            best = weights / temperature
    heads = [regression.head(best[..., fold]) for fold in range(_FOLDS)]
    biases = torch.stack([head.bias for head in heads])
    return torch.stack([head.weight for head in heads]).to(device), biases.to(device)


def find_outliers(
    features: Features, embedding_width: int, groups: NDArray[np.int64]
) -> dict[int, float]:
    """Each outlier's index and similarity, the lowest first. A group's own images do not count."""
    _, one_of_each_group = np.unique(groups, return_index=True)
    if len(one_of_each_group) < _MIN_GROUPS:
        return {}
    sample = np.sort(
        np.random.default_rng(0).permutation(one_of_each_group)[:_MAX_REFERENCE_IMAGES]
    )
    reference = features.take(sample)[:, :embedding_width]
    reference = functional.normalize(reference.float(), dim=1)

    parts = []
    for start in range(0, len(features), _CHUNK_IMAGES):
        chunk = slice(start, start + _CHUNK_IMAGES)
        pairs = cosine_similarities(features.take(chunk)[:, :embedding_width], reference)
        pairs[torch.from_numpy(groups[chunk, None] == groups[sample])] = -1
        parts.append(mean_of_nearest(pairs).numpy())
    similarities = np.concatenate(parts)

    low, high = np.quantile(similarities[one_of_each_group], [0.25, 0.75])
    outliers = np.flatnonzero(similarities < low - _FENCE * max(high - low, _MIN_SPREAD))
    lowest_first = outliers[np.argsort(similarities[outliers], kind="stable")]
    return dict(zip(lowest_first.tolist(), similarities[lowest_first].tolist(), strict=True))
