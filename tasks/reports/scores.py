"""The sections of a page that show a model's test scores."""

import math
from collections.abc import Collection, Iterable

from pixkiln.model_zoo.card import ANOMALY
from pixkiln.tasks.evaluation.detection import NO_ANOMALIES
from pixkiln.tasks.evaluation.gate import Z_95
from pixkiln.tasks.evaluation.scores import Scores
from pixkiln.tasks.reports.pages import (
    Markup,
    bullet_list,
    escape_markdown,
    numbered_name,
    one_row_table,
    shorten,
    table,
)
from pixkiln.tasks.runtime.text import format_list

_MAX_CLASSES_SHOWN = 100
_MIN_SHARE_ALONE = 0.9
"""If the images are worth fewer independent ones than this share, the page says so."""


def format_with_interval(share: float, count: float) -> str:
    """Format a share with its 95% Wilson interval, which holds for few images and at 0 or 100%."""
    if not count:
        return "-"
    denominator = 1 + Z_95**2 / count
    centre = (share + Z_95**2 / (2 * count)) / denominator
    variance = share * (1 - share) / count + (Z_95 / (2 * count)) ** 2
    half_width = Z_95 * math.sqrt(variance) / denominator
    low = max(0, centre - half_width)
    high = centre + half_width
    return f"{share:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def headline_table(scores: Scores) -> str:
    """A table of the main metrics."""
    if scores.is_of_detector:
        return _detection_table(scores)
    accuracy = format_with_interval(scores.accuracy, scores.effective_count or scores.count)
    macro_f1 = f"{scores.macro_f1:.1%}{macro_scope(scores)}"
    if scores.multi_label:
        return one_row_table(
            {
                "Macro-F1": macro_f1,
                "Mean average precision": (
                    f"{scores.mean_average_precision:.1%}{macro_scope(scores)}"
                ),
                "All labels right (95% interval)": accuracy,
                "Test images": f"{scores.count:,}",
            }
        )
    largest_class_size = max(metrics["count"] for metrics in scores.per_class.values())
    cells = {
        "Accuracy (95% interval)": accuracy,
        "Majority-class baseline": f"{largest_class_size / scores.count:.1%}",
        "Macro-F1": macro_f1,
    }
    if len(scores.per_class) > 5:
        cells["Top-5"] = f"{scores.top5_accuracy:.1%}"
    cells["Test images"] = f"{scores.count:,}"
    return one_row_table(cells)


def _detection_table(scores: Scores) -> str:
    """No accuracy, which says little where nearly all images are good."""
    counts = {name == ANOMALY: row["effective_count"] for name, row in scores.per_class.items()}

    def rate(share: float | None, *, of_anomalies: bool) -> str:
        return "unknown" if share is None else format_with_interval(share, counts[of_anomalies])

    return one_row_table(
        {
            "AUROC": "unknown" if scores.auroc is None else f"{scores.auroc:.1%}",
            "False alarms (95% interval)": rate(scores.false_alarm_rate, of_anomalies=False),
            "Anomalies missed (95% interval)": rate(scores.miss_rate, of_anomalies=True),
            "Test images": f"{scores.count:,}",
        }
    )


def macro_scope(scores: Scores) -> str:
    """What follows a mean over classes, so that nobody takes it for the mean of all of them."""
    if not scores.untested_classes:
        return ""
    tested = sum(bool(metrics["count"]) for metrics in scores.per_class.values())
    return f" ({tested:,} of {tested + len(scores.untested_classes):,} classes tested)"


def describe_left_out(scores: Scores) -> dict[str, str]:
    """A sentence for each kind of image that was not scored, by its heading."""
    images = scores.left_out + scores.near_duplicates + scores.count
    sentences = {}
    if scores.left_out:
        sentences["Left out"] = (
            f"The model was trained on {scores.left_out:,} of the {images:,} images, so they are "
            "not scored."
        )
    if scores.near_duplicates:
        sentences["Near-duplicates"] = (
            f"{scores.near_duplicates:,} of the {images:,} images are near-duplicates of images "
            "that the model was trained on, so they are not scored."
        )
    if scores.duplicates:
        sentences["Duplicates"] = (
            f"{scores.duplicates:,} file(s) are duplicates of another file. Each image counts once."
        )
    return sentences


def describe_untested(scores: Scores) -> str:
    if scores.is_of_detector and scores.miss_rate is None:
        return f"{NO_ANOMALIES} Add images of defects: a few help, and none trains the detector."
    names = format_list(map(shorten, scores.untested_classes), _MAX_CLASSES_SHOWN)
    return (
        f"{len(scores.untested_classes):,} class(es) were not tested, because no scored image has "
        f"them: {names}. No score says how well the model recognizes them. Add images of them."
    )


def score_caveats(scores: Scores, model_classes: Collection[str]) -> list[str]:
    """What a reader must know to judge the main metrics: which images count, and which cannot."""
    caveats = [f"**{title}.** {text}" for title, text in describe_left_out(scores).items()]
    if scores.untested_classes:
        caveats.append(f"**Not tested.** {escape_markdown(describe_untested(scores))}")
    if scores.effective_count and scores.effective_count < _MIN_SHARE_ALONE * scores.count:
        caveats.append(
            "**Groups.** Images of one group tend to be right or wrong together, so the intervals "
            f"count the {scores.count:,} images as {scores.effective_count:,.0f}."
        )

    known_classes = set(model_classes)
    unknown_classes = [name for name in scores.per_class if name not in known_classes]
    if unknown_classes:
        unknown_images = sum(scores.per_class[name]["count"] for name in unknown_classes)
        names = escape_markdown(format_list(map(shorten, unknown_classes)))
        unit = "label(s)" if scores.multi_label else "image(s)"
        caveat = (
            f"**Unknown classes.** The model does not know {names}. Their {unknown_images:,} "
            f"{unit} all count as wrong."
        )
        known_images = scores.count - unknown_images
        if known_images and not scores.multi_label:
            accuracy = scores.accuracy * scores.count / known_images
            caveat += f" On the other {known_images:,}, accuracy is {accuracy:.1%}."
        caveats.append(caveat)
    return caveats


def class_numbers(scores: Scores) -> dict[str, int]:
    """The number, counted from 1, that stands for a class where its name cannot be shown whole."""
    return {name: number for number, name in enumerate(scores.per_class, 1)}


def table_names(scores: Scores, classes: Iterable[str]) -> dict[str, str]:
    """What tables call these classes. Where the confusion matrix shows a number, they do too."""
    from pixkiln.tasks.reports import figures  # Imports matplotlib.

    numbers = class_numbers(scores)
    names = {}
    for name in classes:
        is_shown_whole = figures.tick_label(numbers[name], name) == name
        names[name] = name if is_shown_whole else numbered_name(numbers[name], name)
    return names


def weakest_classes(scores: Scores) -> list[str]:
    """The classes with the lowest F1, lowest first."""
    weakest_first = sorted(scores.per_class, key=lambda name: scores.per_class[name]["f1"])
    return weakest_first[:_MAX_CLASSES_SHOWN]


def class_section(scores: Scores) -> list[str]:
    rows = []
    for name, short_name in table_names(scores, weakest_classes(scores)).items():
        metrics = scores.per_class[name]
        row = [
            short_name,
            f"{metrics['count']:,}",
            format_with_interval(metrics["recall"], metrics["effective_count"]),
            format_with_interval(metrics["precision"], metrics["effective_predicted"]),
            f"{metrics['f1']:.1%}",
        ]
        if scores.multi_label:
            row.append(f"{metrics['average_precision']:.1%}")
        rows.append([*row, f"{metrics['count'] / scores.count:.1%}"])
    header = ["Class", "Images", "Recall", "Precision", "F1"]
    if scores.multi_label:
        header.append("Average precision")
    baseline = "precision" if scores.multi_label else "accuracy"
    return [
        "## Classes",
        f"{len(rows)} of {len(scores.per_class):,} classes, the lowest F1 first, with 95% "
        f"confidence intervals. Baseline is the {baseline} of always predicting that class.",
        table([*header, "Baseline"], rows),
    ]


def full_names_section(scores: Scores, classes: Iterable[str]) -> list[str]:
    """The full name of each of these classes that the page shows by its number."""
    numbers = class_numbers(scores)
    in_order = sorted(set(classes), key=lambda name: numbers[name])
    items = []
    for name, short_name in table_names(scores, in_order).items():
        if short_name != name:
            items.append(Markup(f"**({numbers[name]})** {escape_markdown(name)}"))
    return ["## Full class names", bullet_list(items)] if items else []
