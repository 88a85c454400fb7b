"""The section of a report that shows the test images on which a model is most wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pixkiln.tasks._inference.scores import ScoredImage, Scores
from pixkiln.tasks._models.label_sets import classes_in
from pixkiln.tasks._reports.names import display_width
from pixkiln.tasks._reports.pages import escape_markdown, inline_image, table
from pixkiln.tasks._reports.scores import table_names

_HEADING = "## Most confident mistakes"
_MAX_TEXT_WIDTH = 64  # What fits in Prefect beside a thumbnail and a confidence, in letters.


class Mistake(NamedTuple):
    image: ScoredImage
    file_name: str
    pixels: NDArray[np.uint8]


def mistaken_classes(mistakes: Sequence[Mistake]) -> list[str]:
    classes = []
    for image, _, _ in mistakes:
        for label in (image.label, image.predicted):
            classes += classes_in(label, multi_label=bool(image.multi_label))
    return classes


def mistakes_section(scores: Scores, mistakes: Sequence[Mistake]) -> list[str]:
    """A table of thumbnails. If the files' names are too long for it, they follow in a list."""
    from pixkiln.tasks._reports import figures  # Imports matplotlib.

    if not mistakes:
        return [_HEADING, "There is none."]
    names = table_names(scores, mistaken_classes(mistakes))

    def shown(label: str) -> str:
        classes = classes_in(label, multi_label=scores.multi_label)
        return ", ".join(names[name] for name in classes) or "(no label)"

    labels = [shown(mistake.image.label) for mistake in mistakes]
    predicted = [shown(mistake.image.predicted) for mistake in mistakes]
    files = [mistake.file_name for mistake in mistakes]
    columns: dict[str, Sequence[object]] = {
        "Image": [inline_image("Thumbnail", figures.thumbnail(item.pixels)) for item in mistakes],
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
        "The images are as the model saw them. Some of their labels may be wrong.",
        table(list(columns), zip(*columns.values(), strict=True)),
        *file_list,
    ]
