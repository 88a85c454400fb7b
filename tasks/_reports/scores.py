"""The sections of a page that show a model's test scores."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pixkiln.tasks._inference.evaluation import ScoredImage, Scores
from pixkiln.tasks._reports.pages import escape_markdown, inline_image, one_row_table, table

_MAX_CLASSES_SHOWN = 100
_MAX_CONFUSIONS_SHOWN = 8
_CALIBRATION_BINS = 10
_Z_95 = 1.96


class _CalibrationBin(NamedTuple):
    mean_confidence: float
    accuracy: float
    images: int


def evaluation_page(title: str, scores: Scores) -> list[str]:
    return [f"# {escape_markdown(title)}", headline_table(scores), *class_section(scores)]


def format_with_interval(share: float, count: float) -> str:
    """Format a share with its 95% Wilson interval, which holds for few images and at 0 or 100%."""
    if not count:
        return "-"
    denominator = 1 + _Z_95**2 / count
    centre = (share + _Z_95**2 / (2 * count)) / denominator
    variance = share * (1 - share) / count + (_Z_95 / (2 * count)) ** 2
    half_width = _Z_95 * math.sqrt(variance) / denominator
    low = max(0, centre - half_width)
    high = centre + half_width
    return f"{share:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def headline_table(scores: Scores) -> str:
    """A table of the main metrics."""
    largest_class_size = max(metrics["count"] for metrics in scores.per_class.values())
    cells = {
        "Accuracy (95% interval)": format_with_interval(scores.accuracy, scores.count),
        "Always the largest class": f"{largest_class_size / scores.count:.1%}",
        "Macro-F1": f"{scores.macro_f1:.1%}",
    }
    if len(scores.per_class) > 5:
        cells["Top-5"] = f"{scores.top5_accuracy:.1%}"
    cells["Test images"] = f"{scores.count:,}"
    return one_row_table(cells)


def class_section(scores: Scores) -> list[str]:
    from pixkiln.tasks._reports import figures  # Imports matplotlib.

    rows = []
    for number, name in _weakest_classes(scores):
        metrics = scores.per_class[name]
        # Where the confusion matrix shows a class by its number, this table gives the number too.
        is_shown_by_name = figures.tick_label(number, name) == name
        row = (
            name if is_shown_by_name else f"{name} ({number})",
            f"{metrics['count']:,}",
            format_with_interval(metrics["recall"], metrics["count"]),
            format_with_interval(metrics["precision"], metrics["predicted"]),
            f"{metrics['f1']:.1%}",
            f"{metrics['count'] / scores.count:.1%}",
        )
        rows.append(row)
    return [
        "## Classes",
        f"Weakest first, {len(rows)} of {len(scores.per_class)}, with 95% intervals. Baseline is "
        "the accuracy of always answering that class.",
        table(("Class", "Images", "Recall", "Precision", "F1", "Baseline"), rows),
    ]


def confusion_section(scores: Scores, images: Sequence[ScoredImage]) -> list[str]:
    from pixkiln.tasks._reports import figures  # Imports matplotlib.

    pair_counts = Counter((image.label, image.predicted) for image in images)
    classes = sorted(_weakest_classes(scores))
    names = [name for _, name in classes]
    matrix = []
    for label in names:
        matrix.append([pair_counts[label, predicted] for predicted in names])
    class_sizes = [scores.per_class[name]["count"] for name in names]
    png = figures.confusion_matrix(np.array(matrix), np.array(class_sizes), classes)

    heading = "## Confusion"
    if len(classes) < len(scores.per_class):
        heading += f" of the {len(classes)} weakest classes"
    blocks = [heading, inline_image("Confusion matrix", png)]
    confusions = _most_common_confusions(scores, pair_counts)
    if confusions:
        blocks.append(table(("Label", "Taken for", "Images", "Of that label"), confusions))
    return blocks


def calibration_section(scores: Scores, images: Sequence[ScoredImage]) -> list[str]:
    from pixkiln.tasks._reports import figures  # Imports matplotlib.

    bins = _calibration_bins(images)
    # Divided by the number of images, this is the expected calibration error.
    total_gap = sum(abs(confidence - accuracy) * count for confidence, accuracy, count in bins)
    return [
        "## Calibration",
        f"Mean confidence is {scores.mean_confidence:.1%} and accuracy {scores.accuracy:.1%}. Over "
        f"ten bins, the two lie {100 * total_gap / scores.count:.1f} points apart on average.",
        inline_image("Calibration", figures.calibration(bins)),
    ]


def _weakest_classes(scores: Scores) -> list[tuple[int, str]]:
    """The number, counted from 1, and the name of the classes with the lowest F1, lowest first."""
    classes = list(enumerate(scores.per_class, 1))
    classes.sort(key=lambda numbered: scores.per_class[numbered[1]]["f1"])
    return classes[:_MAX_CLASSES_SHOWN]


def _most_common_confusions(
    scores: Scores, pair_counts: Counter[tuple[str, str]]
) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for (label, predicted), count in pair_counts.most_common():
        if label != predicted:
            share_of_label = count / scores.per_class[label]["count"]
            rows.append((label, predicted, f"{count:,}", f"{share_of_label:.1%}"))
    return rows[:_MAX_CONFUSIONS_SHOWN]


def _calibration_bins(images: Sequence[ScoredImage]) -> list[_CalibrationBin]:
    """Group the images by confidence into bins of equal width. Empty bins are left out."""
    confidences = np.array([image.confidence for image in images])
    is_correct = np.array([image.label == image.predicted for image in images])
    bin_indices = np.minimum(confidences * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    bins = []
    for index in np.unique(bin_indices):
        in_bin = bin_indices == index
        bins.append(
            _CalibrationBin(
                mean_confidence=confidences[in_bin].mean(),
                accuracy=is_correct[in_bin].mean(),
                images=in_bin.sum(),
            )
        )
    return bins
