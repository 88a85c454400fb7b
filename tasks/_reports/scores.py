"""The sections of a page that show a model's test scores."""

import math
from collections.abc import Collection, Iterable

from pixkiln.tasks._inference.scores import Scores
from pixkiln.tasks._reports.names import numbered_name, shorten
from pixkiln.tasks._reports.pages import (
    Markup,
    bullet_list,
    escape_markdown,
    one_row_table,
    table,
)
from pixkiln.tasks._system.text import format_list

_MAX_CLASSES_SHOWN = 100
_Z_95 = 1.96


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
    if scores.multi_label:
        all_right = format_with_interval(scores.accuracy, scores.count)
        return one_row_table(
            {
                "Macro-F1": f"{scores.macro_f1:.1%}",
                "Mean average precision": f"{scores.mean_average_precision:.1%}",
                "All labels right (95% interval)": all_right,
                "Test images": f"{scores.count:,}",
            }
        )
    largest_class_size = max(metrics["count"] for metrics in scores.per_class.values())
    cells = {
        "Accuracy (95% interval)": format_with_interval(scores.accuracy, scores.count),
        "Majority-class baseline": f"{largest_class_size / scores.count:.1%}",
        "Macro-F1": f"{scores.macro_f1:.1%}",
    }
    if len(scores.per_class) > 5:
        cells["Top-5"] = f"{scores.top5_accuracy:.1%}"
    cells["Test images"] = f"{scores.count:,}"
    return one_row_table(cells)


def score_caveats(scores: Scores, model_classes: Collection[str]) -> list[str]:
    """What a reader must know to judge the main metrics: which images count, and which cannot."""
    caveats = []
    if scores.left_out:
        caveats.append(
            f"**Left out.** The model was trained on {scores.left_out:,} of the "
            f"{scores.left_out + scores.count:,} images. The scores are for the other "
            f"{scores.count:,}."
        )

    if scores.near_duplicates:
        caveats.append(f"**Near-duplicates.** {describe_near_duplicates(scores)}")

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


def describe_near_duplicates(scores: Scores) -> str:
    finding = (
        f"{scores.near_duplicates:,} of the {scores.count:,} test images have a near-duplicate "
        "that the model was trained on."
    )
    accuracy = scores.accuracy_without_near_duplicates
    if accuracy is None:
        return f"{finding} These scores say nothing about new images."
    return f"{finding} Without them, accuracy is {accuracy:.2%}."


def class_numbers(scores: Scores) -> dict[str, int]:
    """The number, counted from 1, that stands for a class where its name cannot be shown whole."""
    return {name: number for number, name in enumerate(scores.per_class, 1)}


def table_names(scores: Scores, classes: Iterable[str]) -> dict[str, str]:
    """What tables call these classes. Where the confusion matrix shows a number, they do too."""
    from pixkiln.tasks._reports import figures  # Imports matplotlib.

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
            format_with_interval(metrics["recall"], metrics["count"]),
            format_with_interval(metrics["precision"], metrics["predicted"]),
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
