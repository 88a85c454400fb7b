"""The section of a report that shows the test images on which a model is most wrong."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._inference.scores import ScoredImage, Scores
from pixkiln.tasks._models.label_sets import classes_in
from pixkiln.tasks._reports.names import display_width
from pixkiln.tasks._reports.pages import escape_markdown, inline_image, table
from pixkiln.tasks._reports.scores import table_names

log = logging.getLogger(__name__)

_HEADING = "## Most confident mistakes"
_MAX_TEXT_WIDTH = 50  # What fits in Prefect beside two thumbnails and a confidence, in letters.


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
            classes += classes_in(label, multi_label=bool(image.multi_label))
    return classes


def with_heat_maps(model: Path, mistakes: Sequence[Mistake]) -> list[Mistake]:
    """The model is registered by now, so a network that has no gradients must not fail the run."""
    from pixkiln.tasks._inference.heat_maps import Explainer, overlay  # Imports torch.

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
    if not image.multi_label:
        return image.predicted, False
    labels = set(classes_in(image.label, multi_label=True))
    predicted = set(classes_in(image.predicted, multi_label=True))
    name = min(predicted - labels or labels - predicted)
    return name, name in labels


def mistakes_section(scores: Scores, mistakes: Sequence[Mistake]) -> list[str]:
    """A table of thumbnails. If the files' names are too long for it, they follow in a list."""
    from pixkiln.tasks._reports import figures  # Imports matplotlib.

    if not mistakes:
        return [_HEADING, "No test image was misclassified."]
    names = table_names(scores, mistaken_classes(mistakes))

    def shown(label: str) -> str:
        classes = classes_in(label, multi_label=scores.multi_label)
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
        explanation += (
            " In a heat map, red marks the regions that contribute most to the wrong prediction."
        )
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
