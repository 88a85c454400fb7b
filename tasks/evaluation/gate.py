"""The promotion rule: a pure function of two models' predictions on the same images."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.model.labels import SINGLE_LABEL, LabelKind, summarize

Z_95 = 1.96
"""The standard errors on each side of a 95% interval."""
_MIN_RELABELLED = 3
_MAX_ACCURACY_DROP = 0.05
_MAX_CLASSES_SHOWN = 5


class Outcome(NamedTuple):
    """One test image: its label, and the class that each model predicts.

    For multi-label models, each field is a set of classes as text: see `MultiLabel`.
    """

    label: str
    champion: str
    candidate: str
    group: int | None = None
    """Images with the same number, such as one patient's, are not independent of each other."""


class Answer(NamedTuple):
    """Like `Outcome`, for one model."""

    label: str
    predicted: str
    group: int | None = None


class Relabelling(NamedTuple):
    """An `Outcome` for an image that also tested the champion, with the label that it had then."""

    old_label: str
    label: str
    champion: str
    candidate: str
    group: int | None = None
    is_corrected: bool = False
    """Whether `label` is from the model's label store, so that the old one is known to be wrong."""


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
    """The ends of a paired 95% confidence interval for candidate minus champion."""
    standard_error: float | None = None
    """That of the gain. A verdict that release 0.1 or 0.2 stored has none, and no `groups`."""
    groups: int | None = None
    """How many independent groups the images form."""

    @property
    def gain(self) -> float:
        return round(self.candidate - self.champion, 12)

    @property
    def noise(self) -> float:
        return round(self.standard_error or 0, 12)

    @property
    def is_as_good(self) -> bool:
        return -self.gain <= min(self.noise, _MAX_ACCURACY_DROP)

    @property
    def is_far_worse(self) -> bool:
        return -self.gain > max(self.noise, _MAX_ACCURACY_DROP)


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Whether a version became the champion, and why."""

    promoted: bool
    reason: str
    comparison: Comparison | None = None
    pending: bool = False
    """Whether it has passed the gate, and waits for approval."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = json.loads(text)
        if stored["comparison"]:
            stored["comparison"] = Comparison(**stored["comparison"])
        return cls(**stored)


class _Tally:
    """Sums from which a metric follows. Those of several groups of images add up."""

    def __init__(self, outcomes: Sequence[Outcome], metric: str, kind: LabelKind) -> None:
        texts = {text for outcome in outcomes for text in outcome[:3]}
        names = sorted({name for text in texts for name in kind.classes_in(str(text))})
        self._index = {name: index for index, name in enumerate(names)}
        self._metric = metric
        self._kind = kind
        self._images = len(outcomes)

    def sums(self, outcomes: Sequence[Outcome]) -> NDArray[np.int64]:
        """A row for each model: how many images it gets right, and then its counts by class."""
        labels, *models, _ = zip(*outcomes, strict=True)
        truth = self._kind.encode(labels, self._index)
        rows = []
        for answers in models:
            right = sum(label == answer for label, answer in zip(labels, answers, strict=True))
            predicted = self._kind.encode(answers, self._index)
            rows.append(np.append(right, self._kind.count(truth, predicted, len(self._index))))
        return np.stack(rows)

    def score(self, sums: NDArray[np.int64]) -> float:
        accuracy = float(sums[0] / self._images)
        counts = sums[1:].reshape(3, len(self._index))
        # Where no image has a label, there is no class to average over.
        if self._metric == "accuracy" or not counts[0].any():
            return accuracy
        return summarize(counts, accuracy)[self._metric]


def compare(
    outcomes: Sequence[Outcome], metric: str, champion_version: int, kind: LabelKind = SINGLE_LABEL
) -> Comparison:
    """Score both models, and estimate the sampling error of the difference, group by group.

    If the models are equally good, their answers on any group might as well have been swapped. A
    group's effect is half of what such a swap takes from the gain, and the gain's variance is the
    sum of the squared effects. For accuracy and single images, this is McNemar's test.
    """
    tally = _Tally(outcomes, metric, kind)
    old, new = tally.sums(outcomes)
    champion, candidate = tally.score(old), tally.score(new)
    gain = candidate - champion

    groups = _by_group(outcomes)
    effects = []
    for differences, repeats in Counter(filter(None, groups)).items():
        old_part, new_part = tally.sums(differences)
        moved = new_part - old_part
        effect = (gain - tally.score(new - moved) + tally.score(old + moved)) / 2
        if round(effect, 12):
            effects += [effect] * repeats

    # Few differences understate the noise. So one typical win and one typical loss are added, as
    # in Bonett and Price's interval. A gain on only one or two groups then never exceeds it.
    variance = sum(effect**2 for effect in effects) * (1 + 2 / max(1, len(effects)))
    # Groups can also gain together what none gains alone, as by ridding macro-F1 of a class.
    standard_error = math.sqrt(variance) if effects else abs(gain)
    margin = Z_95 * standard_error
    return Comparison(
        champion_version=champion_version,
        metric=metric,
        count=len(outcomes),
        champion=champion,
        candidate=candidate,
        gain_low=max(gain - margin, -1.0),
        gain_high=min(gain + margin, 1.0),
        standard_error=standard_error,
        groups=len(groups),
    )


def _by_group(outcomes: Sequence[Outcome]) -> list[tuple[Outcome, ...]]:
    """For each group, its images on which the models differ. Groups that are alike are equal."""
    groups: defaultdict[int, list[Outcome]] = defaultdict(list)
    for position, (label, champion, candidate, group) in enumerate(outcomes):
        differences = groups[-1 - position if group is None else group]
        if champion != candidate:
            differences.append(Outcome(label, champion, candidate))
    return [tuple(sorted(differences)) for differences in groups.values()]


def describe_images(count: int, groups: int | None, kind: str = "images") -> str:
    in_groups = f" in {groups:,} group(s)" if groups and groups < count else ""
    return f"{count:,} {kind}{in_groups}"


def check_beats_guessing(
    images: Sequence[Answer], metric: str, kind: LabelKind = SINGLE_LABEL
) -> str | None:
    """Returns an objection, unless the model has learnt something from the images.

    It must score higher than always answering the commonest label. Chance alone often does that,
    and under macro-F1 nearly always. So it must also lead clearly, on a metric on which no way of
    guessing does better than the one that it is compared with.
    """
    labels = Counter(image.label for image in images)
    commonest = max(sorted(labels), key=labels.__getitem__)

    def against(guess: str, by: str) -> Comparison:
        outcomes = [Outcome(label, guess, predicted, group) for label, predicted, group in images]
        return compare(outcomes, by, 0, kind)

    def leads_clearly(guess: str, by: str) -> bool:
        found = against(guess, by)
        # A handful of images or groups cannot show more than halving the mistakes.
        return found.gain > min(found.noise, round((1 - found.champion) / 2, 12))

    by_class = kind.guess_by_class(labels, commonest)
    found = against(commonest, metric)
    if found.gain > 0 and (leads_clearly(commonest, "accuracy") or leads_clearly(*by_class)):
        return None

    if len(labels) == 1:
        advice = "Every test image has that label: add images or groups of the other classes."
    elif found.gain <= 0 and leads_clearly(*by_class):
        advice = f"It does find the rarer classes: to judge by those, set metric to {by_class[1]}."
    else:
        advice = "Check the labels, add images or train for longer."
    answer = kind.quoted(commonest)
    tested = describe_images(found.count, found.groups, "test images")
    return (
        f"It does not {'clearly ' if found.gain > 0 else ''}beat guessing: its {metric} on "
        f"{tested} is {found.candidate:.2%}, and always answering {answer} gives "
        f"{found.champion:.2%}. {advice}"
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
    images: Sequence[Relabelling],
    champion_version: int,
    *,
    same_classes: bool,
    is_detector: bool = False,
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

    # A new class makes the old ones harder even if all labels are right. A detector's accuracy
    # mostly counts missed anomalies, for which its own gate has a rule.
    if not images or not same_classes or is_detector:
        return None
    outcomes = [
        Outcome(i.label if i.is_corrected else i.old_label, i.champion, i.candidate, i.group)
        for i in images
    ]
    result = compare(outcomes, "accuracy", champion_version)
    if result.is_far_worse:
        return (
            f"On the {result.count:,} images that tested version {champion_version}, as labelled "
            f"then, accuracy falls from {result.champion:.1%} to {result.candidate:.1%}. Check "
            "the newer labels."
        )
    return None


def judge(
    comparison: Comparison,
    *,
    min_gain: float = 0.0,
    added: Sequence[str] = (),
    objection: str | None = None,
    mends_promise: bool = False,
) -> Verdict:
    """`added` are the classes that only the candidate has. An `objection` prevents promotion.

    `mends_promise` is whether the test images refute the champion's promise, and the candidate
    keeps its own or stops the champion's from being broken.
    """
    gain, noise = comparison.gain, comparison.noise
    promoted = False
    if objection:
        lead = f"{objection} It has"
    elif gain > noise and gain >= min_gain:
        promoted, lead = True, "Better than the champion:"
    elif min_gain < 0 and gain >= min_gain:
        promoted, lead = True, f"Good enough for min_gain ({100 * min_gain:g} points):"
    elif mends_promise and min_gain <= 0 and comparison.is_as_good:
        promoted = True
        lead = "As good as the champion, whose target accuracy the test images refute:"
    elif gain < 0:
        lead = "Worse than the champion:"
    elif gain == 0:
        lead = "A tie keeps the champion:"
    elif gain <= noise:
        lead = "The gain is within noise, so the champion stays:"
    else:
        lead = f"The gain is under min_gain ({100 * min_gain:g} points):"

    tested = describe_images(comparison.count, comparison.groups, "test images")
    reason = (
        f"{lead} {comparison.metric} {comparison.candidate:.2%} against {comparison.champion:.2%} "
        f"for version {comparison.champion_version} on {tested} "
        f"(gain {100 * gain:+.2f} points, standard error {100 * noise:.2f})."
    )
    if added:
        names = ", ".join(added[:_MAX_CLASSES_SHOWN])
        reason += f" The champion counts as wrong on the new classes: {names}."
    return Verdict(promoted=promoted, reason=reason, comparison=comparison)
