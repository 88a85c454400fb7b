"""The parts of a page that say how good a model is."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from pixkiln.tasks._inference.evaluation import ScoredImage, Scores
from pixkiln.tasks._reports.pages import escape_markdown, picture, table

MOST_CLASSES, _MOST_PAIRS, _Z = 100, 8, 1.96


def with_interval(share: float, count: float) -> str:
    """Wilson's 95% interval, which also holds for few images and at 0 or 100%."""
    if not count:
        return "-"
    shrink = 1 + _Z**2 / count
    centre = (share + _Z**2 / (2 * count)) / shrink
    reach = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2) / shrink
    return f"{share:.1%} ({100 * max(0, centre - reach):.1f} to {100 * (centre + reach):.1f})"


def headline(scores: Scores) -> str:
    largest = max(figures["count"] for figures in scores.per_class.values())
    cells = {
        "Accuracy (95% interval)": with_interval(scores.accuracy, scores.count),
        "Always the largest class": f"{largest / scores.count:.1%}",
        "Macro-F1": f"{scores.macro_f1:.1%}",
        "Top-5": f"{scores.top5_accuracy:.1%}" if len(scores.per_class) > 5 else None,
        "Test images": f"{scores.count:,}",
    }
    shown = {title: cell for title, cell in cells.items() if cell}
    return table(list(shown), [list(shown.values())])


def evaluation_page(title: str, scores: Scores) -> list[str]:
    return [f"# {escape_markdown(title)}", headline(scores), *class_section(scores)]


def _weakest(scores: Scores) -> list[tuple[int, str]]:
    numbered = enumerate(scores.per_class, 1)
    return sorted(numbered, key=lambda item: scores.per_class[item[1]]["f1"])[:MOST_CLASSES]


def class_section(scores: Scores) -> list[str]:
    from pixkiln.tasks._reports.figures import label_of

    rows = [
        (
            name if label_of(number, name) == name else f"{name} ({number})",
            f"{(c := scores.per_class[name])['count']:,}",
            with_interval(c["recall"], c["count"]),
            with_interval(c["precision"], c["predicted"]),
            *(f"{c['f1']:.1%}", f"{c['count'] / scores.count:.1%}"),
        )
        for number, name in _weakest(scores)
    ]
    return [
        "## Classes",
        f"Weakest first, {len(rows)} of {len(scores.per_class)}, with 95% intervals. Baseline is "
        "the accuracy of always answering that class.",
        table(("Class", "Images", "Recall", "Precision", "F1", "Baseline"), rows),
    ]


def confusion_section(scores: Scores, answers: Sequence[ScoredImage]) -> list[str]:
    from pixkiln.tasks._reports import figures

    pairs, names = Counter((a.label, a.predicted) for a in answers), sorted(_weakest(scores))
    counts = np.array([[pairs[label, predicted] for _, predicted in names] for _, label in names])
    totals = np.array([scores.per_class[name]["count"] for _, name in names])
    mixed = [
        (label, predicted, f"{count:,}", f"{count / scores.per_class[label]['count']:.1%}")
        for (label, predicted), count in pairs.most_common()
        if label != predicted
    ][:_MOST_PAIRS]
    format_list = (
        f" of the {len(names)} weakest classes" if len(names) < len(scores.per_class) else ""
    )
    return [
        f"## Confusion{format_list}",
        picture("Confusion matrix", figures.confusion(counts, totals, names)),
        *([table(("Label", "Taken for", "Images", "Of that label"), mixed)] if mixed else []),
    ]


def calibration_bins(answers: Sequence[ScoredImage]) -> list[tuple[float, float, int]]:
    """By tenths of confidence: the mean confidence, the accuracy and the number of images."""
    confidence, right = np.array([(a.confidence, a.label == a.predicted) for a in answers]).T
    tenth = np.minimum(confidence * 10, 9).astype(int)
    inside = (tenth == number for number in np.unique(tenth))
    return [(confidence[here].mean(), right[here].mean(), here.sum()) for here in inside]


def calibration_section(scores: Scores, answers: Sequence[ScoredImage]) -> list[str]:
    from pixkiln.tasks._reports import figures

    bins = calibration_bins(answers)
    error = sum(abs(confidence - right) * images for confidence, right, images in bins)
    return [
        "## Calibration",
        f"Mean confidence is {scores.mean_confidence:.1%} and accuracy {scores.accuracy:.1%}. Over "
        f"ten bins, the two lie {100 * error / scores.count:.1f} points apart on average.",
        picture("Calibration", figures.calibration(bins)),
    ]
