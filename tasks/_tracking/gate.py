"""The promotion rule: a pure function of two models' answers on the same images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pixkiln.model_zoo._metrics import count_outcomes, summarise

_RESAMPLES = 1000
_FEWEST_RELABELLED, _MOST_LOSS = 3, 0.05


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


def compare(
    outcomes: Sequence[tuple[str, str, str]], metric: str, champion_version: int
) -> Comparison:
    """`outcomes` holds each image's label, the champion's answer and the candidate's."""
    cells = Counter(outcomes)
    numbers = {name: i for i, name in enumerate(sorted({name for c in cells for name in c}))}
    labels, *answers = np.array([[numbers[name] for name in cell] for cell in sorted(cells)]).T
    weights = np.array([cells[cell] for cell in sorted(cells)])

    def scores(times: np.ndarray) -> list[float]:
        counts = (count_outcomes(labels, answer, len(numbers), times) for answer in answers)
        return [summarise(count)[metric] for count in counts]

    champion, candidate = scores(weights)
    random, shares = np.random.default_rng(0), weights / len(outcomes)
    gains = [np.diff(scores(random.multinomial(len(outcomes), shares))) for _ in range(_RESAMPLES)]
    low, high = np.quantile(gains, [0.025, 0.975]).tolist()
    return Comparison(
        champion_version=champion_version,
        metric=metric,
        count=len(outcomes),
        champion=champion,
        candidate=candidate,
        gain_low=low,
        gain_high=high,
    )


def below_floor(recalls: dict[str, float | None], min_recall: float) -> str | None:
    """A class with no test image has no recall, and so cannot clear a floor."""
    short = [
        f'"{name}" {"has no test image" if recall is None else f"is {recall:.1%}"}'
        for name, recall in recalls.items()
        if (recall or 0) < min_recall
    ]
    return f"Recall must be {min_recall:.1%}, but {', '.join(short[:5])}." if short else None


def doubt_labels(
    outcomes: Sequence[tuple[str, str, str, str]], champion_version: int, *, same_classes: bool
) -> str | None:
    """Spoiled labels spoil the test split too, and a model that learnt them wins on it.

    So look at the champion's own test images. `outcomes` holds each one's label then, its label
    now, the champion's answer and the candidate's.
    """
    had = Counter(then for then, *_ in outcomes)
    moved = Counter(then for then, now, *_ in outcomes if then != now)
    for name, count in moved.most_common():
        if count >= _FEWEST_RELABELLED and count > had[name] / 2:
            return f'{count} of the {had[name]} earlier test images of "{name}" were relabelled.'
    # A new class makes the old ones harder, through no fault of the labels.
    if outcomes and same_classes:
        c = compare([(then, old, new) for then, _, old, new in outcomes], "accuracy", 0)
        if c.gain_high < 0 and c.champion - c.candidate > _MOST_LOSS:
            return (
                f"On the {c.count:,} images that tested version {champion_version}, as labelled "
                f"then, accuracy falls from {c.champion:.1%} to {c.candidate:.1%}. Check the "
                "newer labels."
            )
    return None


def judge(
    comparison: Comparison, *, min_gain: float, added: Sequence[str], objection: str | None
) -> Verdict:
    c = comparison
    gain = round(c.candidate - c.champion, 12)
    figures = (
        f"{c.metric} {c.candidate:.2%} against {c.champion:.2%} for version {c.champion_version} "
        f"on {c.count:,} test images (gain {100 * gain:+.2f} points, 95% interval "
        f"{100 * c.gain_low:+.2f} to {100 * c.gain_high:+.2f})."
    )
    if added:
        figures += f" The champion counts as wrong on the new classes: {', '.join(added[:5])}."
    if objection:
        lead = f"{objection} It has"
    elif gain <= 0:
        lead = "Worse than the champion:" if gain else "A tie keeps the champion:"
    elif gain < min_gain:
        lead = f"The gain is under min_gain ({100 * min_gain:g} points):"
    else:
        lead = "Better than the champion" + (", but within noise:" if c.gain_low <= 0 else ":")
        return Verdict(promoted=True, reason=f"{lead} {figures}", comparison=c)
    return Verdict(promoted=False, reason=f"{lead} {figures}", comparison=c)
