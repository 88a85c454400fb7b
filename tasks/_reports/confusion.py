"""The section of a report that shows which classes a model confuses."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np

from pixkiln.tasks._inference.scores import ScoredImage, Scores
from pixkiln.tasks._reports.pages import inline_image, table
from pixkiln.tasks._reports.scores import class_numbers, table_names

_MAX_CLASSES_DRAWN = 20
_MAX_PAIRS_SHOWN = 10
_OTHER_CLASSES = "(any other)"

PairCounts = Counter[tuple[str, str]]
"""The number of images with each label and predicted class."""


def confusion_section(scores: Scores, images: Sequence[ScoredImage]) -> list[str]:
    pair_counts = _count_pairs(images)
    classes = drawn_classes(scores, images)
    if not classes:
        return ["## Confusion", "Every test image was classified correctly."]

    caption = (
        "Each row counts the images of one label: correct ones in blue, and mistakes in orange. "
        "Darker cells hold a larger share of them."
    )
    if len(classes) < len(scores.per_class):
        total = len(scores.per_class)
        caption = f"The {len(classes)} of {total:,} classes that are confused most often. {caption}"
    picture = inline_image("Confusion matrix", _draw_matrix(scores, pair_counts, classes))
    return ["## Confusion", caption, picture, *_pairs_section(scores, pair_counts)]


def drawn_classes(scores: Scores, images: Sequence[ScoredImage]) -> list[str]:
    """All classes if they fit. Otherwise those of the most confused pairs, side by side."""
    if len(scores.per_class) <= _MAX_CLASSES_DRAWN:
        return list(scores.per_class)
    classes: list[str] = []
    for pair in _confused_pairs(_count_pairs(images)):
        new_classes = [name for name in pair if name not in classes]
        if len(classes) + len(new_classes) > _MAX_CLASSES_DRAWN:
            break
        classes += new_classes
    return classes


def _count_pairs(images: Sequence[ScoredImage]) -> PairCounts:
    return Counter((image.label, image.predicted) for image in images)


def _confused_pairs(pair_counts: PairCounts) -> list[tuple[str, str]]:
    """The most common first."""
    pairs = (pair for pair, _ in pair_counts.most_common())
    return [(label, predicted) for label, predicted in pairs if label != predicted]


def _draw_matrix(scores: Scores, pair_counts: PairCounts, classes: list[str]) -> bytes:
    from pixkiln.tasks._reports import figures  # Imports matplotlib.

    numbers = class_numbers(scores)
    row_names = [figures.tick_label(numbers[name], name) for name in classes]
    column_names = list(row_names)
    rows = []
    for label in classes:
        rows.append([pair_counts[label, predicted] for predicted in classes])
    counts = np.array(rows)

    class_sizes = np.array([scores.per_class[name]["count"] for name in classes])
    taken_for_others = class_sizes - counts.sum(axis=1)
    if taken_for_others.any():
        counts = np.column_stack([counts, taken_for_others])
        column_names.append(_OTHER_CLASSES)
    return figures.confusion_matrix(counts, row_names, column_names)


def _pairs_section(scores: Scores, pair_counts: PairCounts) -> list[str]:
    confused_pairs = _confused_pairs(pair_counts)
    if not confused_pairs:
        return []
    shown_pairs = confused_pairs[:_MAX_PAIRS_SHOWN]
    names = table_names(scores, chain.from_iterable(shown_pairs))
    rows = []
    for label, predicted in shown_pairs:
        count = pair_counts[label, predicted]
        share_of_label = count / scores.per_class[label]["count"]
        rows.append((names[label], names[predicted], f"{count:,}", f"{share_of_label:.1%}"))

    blocks = ["## Confused pairs"]
    if len(shown_pairs) < len(confused_pairs):
        shown_mistakes = sum(pair_counts[pair] for pair in shown_pairs)
        all_mistakes = sum(pair_counts[pair] for pair in confused_pairs)
        blocks.append(
            f"The {len(shown_pairs)} most common of {len(confused_pairs):,} pairs, with "
            f"{shown_mistakes:,} of the {all_mistakes:,} mistakes."
        )
    return [*blocks, table(("Label", "Predicted as", "Images", "Share of label"), rows)]
