"""Choosing the thresholds that reach a target recall, from a model's outputs on held-out images.

A case is an image of the class that has the target.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from pixkiln.model_zoo.card import EVEN_ODDS, NEVER, Calibration, ModelCard, RecallTarget
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.model.labels import LabelKind, label_kind
from pixkiln.tasks.evaluation.accept_bound import ACCEPT_Z, min_images_to_accept, refutes
from pixkiln.tasks.evaluation.held_out import HeldOut
from pixkiln.tasks.evaluation.thresholds import wilson_lower_bound

_Z = 2.576
"""A confidence of 99.5%. At 95%, the next few hundred cases would miss the target too often."""
_TAIL_CASES = 10
_MIN_THRESHOLD = 1e-30
_SLACK = 0.999
"""So that rounding does not lose the case that lies on the threshold."""
_MAX_ROUNDS = 50


def fit_recall_threshold(scores: Tensor, groups: Tensor, target: float) -> float:
    """The highest threshold at which the lower Wilson bound of these cases' recall is `target`.

    It must be so with the images as the unit, and also when each of the `groups` counts only once.
    If the cases are too few for that even when all are found, the threshold lies below the lowest.
    """
    scores, order = scores.double().clamp(min=_MIN_THRESHOLD).sort()
    weights = _group_weights(groups[order])
    count = len(groups.unique())
    by_image = 1 - torch.arange(len(scores), dtype=torch.float64) / len(scores)
    by_group = 1 - (weights.cumsum(0) - weights)
    bound = wilson_lower_bound(by_image, len(scores), _Z)
    supported = scores[bound.minimum(wilson_lower_bound(by_group, count, _Z)) >= target]
    if len(supported):
        return float(supported[-1])
    # The share of cases below a low threshold falls as a power of it (Hill's estimator). So this
    # is about the lowest score that would be seen among as many cases as the bound needs.
    tail = scores[: _TAIL_CASES + 1].log()
    exponent = float((tail[-1] - tail).sum()) / max(1, len(tail) - 1)
    needed = _Z**2 * target / (1 - target)
    return float(scores[0] * min(1, count / needed) ** exponent)


def _group_weights(groups: Tensor) -> Tensor:
    """They add up to one, and each group has the same sum."""
    _, numbers, sizes = groups.unique(return_inverse=True, return_counts=True)
    weights: Tensor = 1 / (len(sizes) * sizes[numbers].double())
    return weights


class _Cases:
    """The held-out images of one class."""

    def __init__(
        self, held_out: HeldOut, kind: LabelKind, temperature: float, index: int, target: float
    ) -> None:
        own = held_out.take(kind.has_class(torch.from_numpy(held_out.labels), index).numpy())
        self.index = index
        self.target = target
        self.groups = torch.from_numpy(own.groups)
        self._kind = kind
        self._probabilities = kind.probabilities(torch.from_numpy(own.logits) / temperature)
        self._is_given = torch.from_numpy(own.is_given_validation)

    def needed_threshold(self, thresholds: Tensor) -> float:
        """The user's own validation images set it alone, if they fare worse beyond chance."""
        scores = self._kind.passing_score(self._probabilities, thresholds, self.index)
        threshold = fit_recall_threshold(scores, self.groups, self.target)
        scores, groups = scores[self._is_given], self.groups[self._is_given]
        if not len(scores):
            return threshold
        recall, count = float((scores >= threshold).double().mean()), len(groups.unique())
        is_enough = count >= min_images_to_accept(self.target)
        if (is_enough and recall < self.target) or refutes(recall, count, self.target):
            return fit_recall_threshold(scores, groups, self.target)
        return threshold

    def outcome(self, label: str, thresholds: Tensor) -> RecallTarget:
        answers = self._kind.decide(self._probabilities, thresholds)
        is_found = self._kind.has_class(self._kind.predicted(answers), self.index).double()
        by_group = (_group_weights(self.groups) @ is_found).clamp(max=1)
        bound = min(
            float(wilson_lower_bound(is_found.mean(), len(is_found), ACCEPT_Z)),
            float(wilson_lower_bound(by_group, len(self.groups.unique()), ACCEPT_Z)),
        )
        return RecallTarget(
            label=label,
            recall=self.target,
            threshold=float(thresholds[self.index]),
            held_out_cases=len(is_found),
            held_out_recall=float(is_found.mean()),
            is_supported=bound >= self.target,
        )


def fit_recall_targets(
    held_out: HeldOut, card: ModelCard, calibration: Calibration, targets: Mapping[str, float]
) -> Calibration:
    """`calibration` with these targets, by class. A target never raises a class's threshold."""
    kind = label_kind(card)
    by_class = {}
    for name, target in sorted(targets.items()):
        cases = _Cases(held_out, kind, calibration.temperature, card.classes.index(name), target)
        count, needed = len(cases.groups.unique()), min_images_to_accept(target)
        if count < needed:
            raise InputError(
                f'A recall of {target:g} for "{name}" needs {needed:,} held-out images of that '
                f"class, but the model has {count:,}. Add images of it, or lower target_recall."
            )
        by_class[name] = cases

    usual = torch.tensor(calibration.class_thresholds or (NEVER,) * len(card.classes))
    thresholds = _fit_together(list(by_class.values()), usual)
    return replace(
        calibration,
        class_thresholds=tuple(thresholds.tolist()) if kind.has_class_thresholds else (),
        recall_targets=tuple(cases.outcome(name, thresholds) for name, cases in by_class.items()),
    )


def _fit_together(all_cases: list[_Cases], usual: Tensor) -> Tensor:
    """Lowering one threshold can take cases from another class, which then needs a lower one too.

    If that does not end, no thresholds reach all targets, and each class gets that which it would
    need alone.
    """
    alone = usual.clone()
    for cases in all_cases:
        # From even odds on, a single label is the most probable one anyway.
        highest = EVEN_ODDS if usual[cases.index] == NEVER else float(usual[cases.index])
        needed = max(_MIN_THRESHOLD, _SLACK * cases.needed_threshold(usual))
        alone[cases.index] = min(highest, needed)

    thresholds = alone.clone()
    for _ in range(_MAX_ROUNDS):
        before = thresholds.clone()
        for cases in all_cases:
            needed = cases.needed_threshold(thresholds)
            if needed < thresholds[cases.index]:
                thresholds[cases.index] = _SLACK * needed
        if thresholds.min() < _MIN_THRESHOLD / 2:
            break
        if thresholds.equal(before):
            return thresholds
    return alone
