"""From a model's output arrays to each image's most probable classes. This needs no torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._card import DECISIONS, NO_DECISION, Decision
from ._sketches import sketch, sketches_as_text


class TopK(NamedTuple):
    """A `Prediction` with the indices of the classes, which is faster to make."""

    class_indices: list[int]
    confidences: list[float]
    label_indices: list[int]
    certainty: float
    """The probability that all of `label_indices` is right."""
    decision: Decision | None
    sketch: str
    """A short form of the image's embedding, by which images to label are kept varied."""


def rank_classes(outputs: Sequence[NDArray[Any]], top_k: int) -> list[TopK]:
    """`outputs` are those of `EndToEndModel.outputs_and_embedding`."""
    probabilities, applies, certainties, decisions, embeddings = outputs
    ranking = np.argsort(-probabilities, axis=1, kind="stable")
    indices = ranking[:, : max(1, top_k)]
    confidences = np.take_along_axis(probabilities, indices, axis=1)
    is_multi_label = applies.shape[1] > 0
    if is_multi_label:
        rows = zip(ranking, applies, strict=True)
        label_indices = [ranked[is_on[ranked]].tolist() for ranked, is_on in rows]
    else:
        label_indices = ranking[:, :1].tolist()
    names = [None if index == NO_DECISION else DECISIONS[index] for index in decisions.tolist()]
    columns = (indices.tolist(), confidences.tolist(), label_indices, certainties.tolist())
    return list(map(TopK, *columns, names, sketches_as_text(sketch(embeddings))))
