"""The promotion rule: a pure function of two models' predictions on the same images."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo._metrics import count_per_class, summarize, summarize_multi_label
from pixkiln.tasks._models.label_sets import classes_in, label_matrix

_BOOTSTRAP_SAMPLES = 1000
_MIN_RELABELLED = 3
_MAX_ACCURACY_DROP = 0.05
_MAX_CLASSES_SHOWN = 5


class Outcome(NamedTuple):
    """One test image: its label, and the class that each model predicts.

    For multi-label models, each field is a set of classes as text: see `label_sets`.
    """

    label: str
    champion: str
    candidate: str


class Relabelling(NamedTuple):
    """An `Outcome` for an image that also tested the champion, with the label that it had then."""

    old_label: str
    label: str
    champion: str
    candidate: str


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Champion and candidate on the test images that neither was trained on."""

    champion_version: int
    metric: str
    count: int
    champion: float
    candidate: float
    gain_low: float
    gain_high: float
    """The ends of a paired 95% bootstrap interval for candidate minus champion."""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Whether a version became the champion, and why."""

    promoted: bool
    reason: str
    comparison: Comparison | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = json.loads(text)
        if stored["comparison"]:
            stored["comparison"] = Comparison(**stored["comparison"])
        return cls(**stored)


def compare(
    outcomes: Sequence[Outcome], metric: str, champion_version: int, *, multi_label: bool = False
) -> Comparison:
    """Score both models, and bootstrap the difference."""
    # Resampling the counts of the distinct outcomes equals resampling the images, and is faster.
    counter = Counter(outcomes)
    distinct = sorted(counter)
    observed = np.array([counter[outcome] for outcome in distinct])
    texts = {text for outcome in distinct for text in outcome}
    names = sorted({name for text in texts for name in classes_in(text, multi_label=multi_label)})
    if multi_label:
        columns = [label_matrix(column, names) for column in zip(*distinct, strict=True)]
    else:
        class_index = {name: index for index, name in enumerate(names)}
        columns = list(np.array([[class_index[name] for name in row] for row in distinct]).T)
    labels, champion_predicted, candidate_predicted = columns

    def score(predicted: NDArray[Any], repeats: NDArray[Any]) -> float:
        if multi_label:
            return summarize_multi_label(labels, predicted, repeats)[metric]
        return summarize(count_per_class(labels, predicted, len(names), repeats))[metric]

    rng = np.random.default_rng(0)
    gains = []
    for _ in range(_BOOTSTRAP_SAMPLES):
        sample = rng.multinomial(len(outcomes), observed / len(outcomes))
        gains.append(score(candidate_predicted, sample) - score(champion_predicted, sample))
    gain_low, gain_high = np.quantile(gains, [0.025, 0.975]).tolist()
    return Comparison(
        champion_version=champion_version,
        metric=metric,
        count=len(outcomes),
        champion=score(champion_predicted, observed),
        candidate=score(candidate_predicted, observed),
        gain_low=gain_low,
        gain_high=gain_high,
    )


def check_min_recall(recalls: dict[str, float | None], min_recall: float) -> str | None:
    """Returns an objection, if any. A class with no test image cannot reach a minimum recall."""
    too_low = []
    for name, recall in recalls.items():
        if (recall or 0) < min_recall:
            finding = "has no test image" if recall is None else f"is {recall:.1%}"
            too_low.append(f'"{name}" {finding}')
    if not too_low:
        return None
    return f"Recall must be {min_recall:.1%}, but {', '.join(too_low[:_MAX_CLASSES_SHOWN])}."


def check_label_drift(
    images: Sequence[Relabelling], champion_version: int, *, same_classes: bool
) -> str | None:
    """Returns an objection if the labels seem to have been corrupted since the champion's run.

    Corrupted labels are also in the test split, so a model that has learnt them wins there.
    This check therefore uses the champion's own test images, with the labels that they had then.
    """
    class_sizes = Counter(image.old_label for image in images)
    relabelled = Counter(image.old_label for image in images if image.old_label != image.label)
    for name, count in relabelled.most_common():
        size = class_sizes[name]
        if count >= _MIN_RELABELLED and count > size / 2:
            return f'{count} of the {size} earlier test images of "{name}" were relabelled.'

    # A new class makes the old ones harder even if all labels are right.
    if not images or not same_classes:
        return None
    outcomes = [Outcome(image.old_label, image.champion, image.candidate) for image in images]
    result = compare(outcomes, "accuracy", champion_version)
    if result.gain_high < 0 and result.champion - result.candidate > _MAX_ACCURACY_DROP:
        return (
            f"On the {result.count:,} images that tested version {champion_version}, as labelled "
            f"then, accuracy falls from {result.champion:.1%} to {result.candidate:.1%}. Check "
            "the newer labels."
        )
    return None


def judge(
    comparison: Comparison, *, min_gain: float, added: Sequence[str], objection: str | None
) -> Verdict:
    """`added` are the classes that only the candidate has. An `objection` prevents promotion."""
    gain = round(comparison.candidate - comparison.champion, 12)
    promoted = False
    if objection:
        lead = f"{objection} It has"
    elif gain < 0:
        lead = "Worse than the champion:"
    elif gain == 0:
        lead = "A tie keeps the champion:"
    elif gain < min_gain:
        lead = f"The gain is under min_gain ({100 * min_gain:g} points):"
    else:
        promoted = True
        caveat = ", but within noise" if comparison.gain_low <= 0 else ""
        lead = f"Better than the champion{caveat}:"

    reason = (
        f"{lead} {comparison.metric} {comparison.candidate:.2%} against {comparison.champion:.2%} "
        f"for version {comparison.champion_version} on {comparison.count:,} test images "
        f"(gain {100 * gain:+.2f} points, 95% interval {100 * comparison.gain_low:+.2f} to "
        f"{100 * comparison.gain_high:+.2f})."
    )
    if added:
        names = ", ".join(added[:_MAX_CLASSES_SHOWN])
        reason += f" The champion counts as wrong on the new classes: {names}."
    return Verdict(promoted=promoted, reason=reason, comparison=comparison)
