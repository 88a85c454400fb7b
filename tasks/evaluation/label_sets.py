"""The labels of a multi-label image as one text, so that two sets of labels compare with `==`."""

import json
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray


def as_text(labels: Iterable[str]) -> str:
    """A sorted JSON list, as the manifest has it."""
    return json.dumps(sorted(labels), ensure_ascii=False)


def label_matrix(texts: Sequence[str], classes: Sequence[str]) -> NDArray[np.bool_]:
    """A row for each text, and a column for each class."""
    class_index = {name: index for index, name in enumerate(classes)}
    matrix = np.zeros((len(texts), len(classes)), bool)
    for row, text in enumerate(texts):
        matrix[row, [class_index[name] for name in json.loads(text)]] = True
    return matrix


def classes_in(label: str, *, multi_label: bool) -> list[str]:
    """The classes that an image's label stands for."""
    return list(json.loads(label)) if multi_label else [label]


def kind_name(multi_label: bool) -> str:
    return "multi-label" if multi_label else "single-label"
