"""Choosing a temperature and thresholds from a model's outputs on held-out images."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pixkiln.model_zoo.model.labels import LabelKind
from pixkiln.model_zoo.model.reference import NEIGHBOURS, cosine_similarities, mean_of_nearest
from pixkiln.tasks.evaluation.accept_bound import ACCEPT_Z

_MIN_TEMPERATURE = 0.02
_MAX_TEMPERATURE = 50
_BISECTIONS = 14
_UNKNOWN_SHARE = 0.01
"""The share of the model's own kind of images that may be called unknown."""
_MIN_SIMILARITIES = 30
"""With fewer, more than 3% of the model's own kind of images would lie below the lowest one."""
_F1_SMOOTHING = 0.5
"""The width, in logits, over which a class's F1 is smoothed before its best threshold is taken."""
_PRIOR_POSITIVES = 10
"""With this many positive images, a class's threshold moves halfway from 0.5 to its own best."""


def fit_temperature(logits: Tensor, targets: Tensor, kind: LabelKind) -> float:
    """The temperature with the lowest cross-entropy.

    The targets are softened by 1 / (N + 2), as in Platt scaling. Otherwise a few images that are
    all classified correctly would push every confidence to 100%.
    """
    softened = kind.soft_targets(logits, targets, softening=1 / (len(targets) + 2))

    def is_overconfident(log_temperature: float) -> bool:
        """The sign of the loss's slope. The loss is convex in 1 / temperature."""
        probabilities = kind.probabilities(logits / math.exp(log_temperature))
        return bool(((probabilities - softened) * logits).sum() > 0)

    low, high = math.log(_MIN_TEMPERATURE), math.log(_MAX_TEMPERATURE)
    return math.exp(_bisect(is_overconfident, low, high))


def _bisect(is_too_low: Callable[[float], bool], low: float, high: float) -> float:
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if is_too_low(middle):
            low = middle
        else:
            high = middle
    return (low + high) / 2


def fit_accept_threshold(
    certainty: Tensor,
    is_correct: Tensor,
    target: float,
    groups: Tensor | None = None,
    lowest: float = 0.0,
) -> float | None:
    """The lowest threshold at which the lower Wilson bound of accuracy reaches `target`, if any.

    It must do so with the images as the unit, and also when each of the `groups` counts only once.
    """
    certainty, order = certainty.sort(descending=True)
    is_correct = is_correct[order]
    count = torch.arange(1, len(order) + 1, dtype=torch.float64)
    lower_bound = wilson_lower_bound(is_correct.cumsum(0) / count, count)
    if groups is not None:
        lower_bound = lower_bound.minimum(_bound_over_groups(is_correct, groups[order]))
    # A threshold accepts all images of equal certainty, or none of them.
    is_last_of_equals = certainty != functional.pad(certainty[1:], (0, 1), value=-1)
    supported = certainty[(lower_bound >= target) & is_last_of_equals & (certainty >= lowest)]
    return float(supported[-1]) if len(supported) else None


def _bound_over_groups(is_correct: Tensor, groups: Tensor) -> Tensor:
    """The bound for the first 1, 2, 3... images, if those of one group share a weight of one."""
    _, numbers, sizes = groups.unique(return_inverse=True, return_counts=True)
    by_group = numbers.argsort(stable=True)
    earlier_in_group = torch.empty_like(numbers)
    earlier_in_group[by_group] = (
        torch.arange(len(numbers)) - (sizes.cumsum(0) - sizes)[numbers[by_group]]
    )
    weights = 1 / sizes[numbers].double()
    total = weights.cumsum(0)
    # Kish's effective number of groups, from the sum of the squares of their weights so far.
    count = total**2 / ((2 * earlier_in_group + 1) * weights**2).cumsum(0)
    return wilson_lower_bound((weights * is_correct).cumsum(0) / total, count)


def wilson_lower_bound(share: Tensor, count: Tensor | int, z: float = ACCEPT_Z) -> Tensor:
    spread = (share * (1 - share) / count + (z / (2 * count)) ** 2).sqrt()
    return (share + z**2 / (2 * count) - z * spread) / (1 + z**2 / count)


def fit_class_thresholds(scaled_logits: Tensor, labels: Tensor) -> tuple[float, ...]:
    """For each class, the probability from which it applies, chosen for its F1.

    The best threshold on a few positive images is mostly noise. So F1 is smoothed first, and the
    threshold of a rare class stays near 0.5.
    """
    candidates = torch.linspace(-4, 4, 41)
    targets = labels.float()
    positives = targets.sum(0)
    f1_by_candidate = []
    for candidate in candidates:
        predicted = ((scaled_logits - candidate) / _F1_SMOOTHING).sigmoid()
        true_positives = (predicted * targets).sum(0)
        f1_by_candidate.append(2 * true_positives / (predicted.sum(0) + positives).clamp(min=1e-9))
    best = candidates[torch.stack(f1_by_candidate).argmax(0)]
    shrunk = best * positives / (positives + _PRIOR_POSITIVES)
    return tuple(shrunk.sigmoid().tolist())


def fit_unknown_threshold(
    embeddings: Tensor, groups: Tensor, reference: Tensor, reference_groups: Tensor
) -> float | None:
    """The similarity to `reference` that nearly all `embeddings` reach. None if too few."""
    if len(reference) < NEIGHBOURS:
        return None
    nearest = similarities_to_others(embeddings, groups, reference, reference_groups)
    nearest = nearest[nearest.isfinite()].sort().values
    if len(nearest) < _MIN_SIMILARITIES:
        return None
    # A new image falls below the k-th lowest of N with a probability of k / (N + 1).
    rank = max(1, int(_UNKNOWN_SHARE * (len(nearest) + 1)))
    return float(nearest[rank - 1])


def similarities_to_others(
    embeddings: Tensor, groups: Tensor, reference: Tensor, reference_groups: Tensor
) -> Tensor:
    """Each image is compared only with other groups, as a new one has no copy in the reference."""
    similarities = cosine_similarities(embeddings, reference)
    similarities[groups[:, None] == reference_groups] = -math.inf
    return mean_of_nearest(similarities)
