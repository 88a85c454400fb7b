"""From a model's output arrays to each image's most probable classes, and its sketch.

This needs no torch.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..card import DECISIONS, NO_DECISION, Decision

_WIDTH = 32
_DTYPE = np.dtype("<f2")


def sketch(embeddings: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.linalg.norm(embeddings, axis=1, keepdims=True).clip(min=1e-12)
    # einsum, unlike a matrix product, wakes no threads that would compete with the network's.
    sketches: NDArray[np.float32] = np.einsum(
        "ij,jk->ik", embeddings / lengths, _projection(embeddings.shape[1])
    )
    return sketches


@lru_cache
def _projection(embedding_width: int) -> NDArray[np.float32]:
    """Shards on other machines must get the same one, and NumPy never changes `RandomState`."""
    return np.random.RandomState(0).standard_normal((embedding_width, _WIDTH)).astype(np.float32)


def sketches_as_text(sketches: NDArray[np.float32]) -> list[str]:
    return sketches.astype(_DTYPE).tobytes().hex(" ", _WIDTH * _DTYPE.itemsize).split()


def sketches_from_text(texts: Iterable[str | None]) -> NDArray[np.float32]:
    """A missing sketch becomes zeros."""
    zeros = bytes(_WIDTH * _DTYPE.itemsize)
    joined = b"".join(bytes.fromhex(text) if text else zeros for text in texts)
    return np.nan_to_num(np.frombuffer(joined, _DTYPE).reshape(-1, _WIDTH).astype(np.float32))


class TopK(NamedTuple):
    """A `Prediction` with the indices of the classes, which is faster to make."""

    class_indices: list[int]
    """The label, and then the other classes from the most probable on."""
    confidences: list[float]
    label_indices: list[int]
    certainty: float
    """The probability that all of `label_indices` is right."""
    decision: Decision | None
    sketch: str
    """A short form of the image's embedding, by which images to label are kept varied."""


def rank_classes(outputs: Sequence[NDArray[Any]], top_k: int) -> list[TopK]:
    """`outputs` are those of `EndToEndModel.outputs_and_embedding`."""
    probabilities, applies, certainties, decisions, labels, embeddings = outputs
    keys = -probabilities
    keys[np.arange(len(keys)), labels] = -np.inf
    ranking = np.argsort(keys, axis=1, kind="stable")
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
