"""The sections of a report that show which classes and which images a model gets wrong."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.model.labels import label_kind
from pixkiln.tasks.evaluation.scores import ScoredImage, Scores
from pixkiln.tasks.reports.pages import display_width, escape_markdown, inline_image, table
from pixkiln.tasks.reports.scores import class_numbers, table_names

_MAX_CLASSES_DRAWN = 20
_MAX_PAIRS_SHOWN = 10
_OTHER_CLASSES = "(any other)"

PairCounts = Counter[tuple[str, str]]
"""The number of images with each label and predicted class."""

log = logging.getLogger(__name__)

_HEADING = "## Most confident mistakes"
_MAX_TEXT_WIDTH = 50  # What fits in Prefect beside two thumbnails and a confidence, in letters.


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
    if any(name != shown for name, shown in table_names(scores, classes).items()):
        caption += ' A number in brackets stands for a class: see "Full class names" at the end.'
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
    from pixkiln.tasks.reports import figures  # Imports matplotlib.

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


class Mistake(NamedTuple):
    image: ScoredImage
    file_name: str
    pixels: NDArray[np.uint8]
    heat_map: NDArray[np.uint8] | None = None
    """The image, under the heat map of its wrong prediction."""


def mistaken_classes(mistakes: Sequence[Mistake]) -> list[str]:
    classes = []
    for image, *_ in mistakes:
        for label in (image.label, image.predicted):
            classes += label_kind(image).classes_in(label)
    return classes


def with_heat_maps(model: Path, mistakes: Sequence[Mistake]) -> list[Mistake]:
    """The model is registered by now, so a network that has no gradients must not fail the run."""
    from pixkiln.tasks.evaluation.heat_maps import Explainer, overlay  # Imports torch.

    if not mistakes:
        return []
    explainer = Explainer(model)
    explained = []
    for mistake in mistakes:
        try:
            heat = explainer.explain(mistake.pixels, *_wrong_class(mistake.image)).heat
        except PixkilnError as error:
            log.warning(f"The report has no heat maps. {error}")
            return list(mistakes)
        picture = overlay(Image.fromarray(mistake.pixels), heat)
        explained.append(mistake._replace(heat_map=np.asarray(picture)))
    return explained


def _wrong_class(image: ScoredImage) -> tuple[str, bool]:
    """The class to explain, and whether the mistake is that the model missed it."""
    kind = label_kind(image)
    labels = set(kind.classes_in(image.label))
    predicted = set(kind.classes_in(image.predicted))
    name = min(predicted - labels or labels - predicted)
    return name, name in labels


def mistakes_section(scores: Scores, mistakes: Sequence[Mistake]) -> list[str]:
    """A table of thumbnails. If the files' names are too long for it, they follow in a list."""
    from pixkiln.tasks.reports import figures  # Imports matplotlib.

    if not mistakes:
        return [_HEADING, "No test image was misclassified."]
    names = table_names(scores, mistaken_classes(mistakes))

    def shown(label: str) -> str:
        classes = label_kind(scores).classes_in(label)
        return ", ".join(names[name] for name in classes) or "(no label)"

    labels = [shown(mistake.image.label) for mistake in mistakes]
    predicted = [shown(mistake.image.predicted) for mistake in mistakes]
    files = [mistake.file_name for mistake in mistakes]
    columns: dict[str, Sequence[object]] = {
        "Image": [inline_image("Thumbnail", figures.thumbnail(item.pixels)) for item in mistakes]
    }
    explanation = "The images are as the model saw them. Some of their labels may be wrong."
    heat_maps = [mistake.heat_map for mistake in mistakes if mistake.heat_map is not None]
    if heat_maps:
        thumbnails = map(figures.thumbnail, heat_maps)
        columns["Heat map"] = [inline_image("Heat map", png) for png in thumbnails]
        regions = "contribute most to the wrong prediction"
        if scores.is_of_detector:
            regions = "are least like the good images"
        explanation += f" In a heat map, red marks the regions that {regions}."
    columns |= {
        "Label": labels,
        "Predicted": predicted,
        "Confidence": [f"{mistake.image.certainty:.1%}" for mistake in mistakes],
        "File": files,
    }

    file_list = []
    text_width = sum(max(map(display_width, column)) for column in (labels, predicted, files))
    if text_width > _MAX_TEXT_WIDTH:
        columns["File"] = range(1, len(files) + 1)
        lines = (f"{number}. {escape_markdown(file)}" for number, file in enumerate(files, 1))
        file_list = ["\n".join(lines)]
    return [
        _HEADING,
        explanation,
        table(list(columns), zip(*columns.values(), strict=True)),
        *file_list,
    ]
