"""A sketch: an embedding, projected to a few numbers that roughly keep its distances to others."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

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
