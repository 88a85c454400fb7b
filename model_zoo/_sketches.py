"""A sketch: an embedding, projected to a few numbers that roughly keep its distances to others."""

from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

_WIDTH = 32
_DTYPE = np.dtype("<f2")


def sketch(embeddings: "Tensor") -> list[str]:
    """Each embedding's sketch, as hexadecimal text."""
    vectors = embeddings.float()
    directions = vectors / vectors.norm(dim=1, keepdim=True).clamp(min=1e-12)
    projected = directions @ directions.new_tensor(_projection(vectors.shape[1]))
    packed: bytes = projected.cpu().numpy().astype(_DTYPE).tobytes()
    return packed.hex(" ", _WIDTH * _DTYPE.itemsize).split()


@lru_cache
def _projection(embedding_width: int) -> NDArray[np.float32]:
    """Shards on other machines must get the same one, and NumPy never changes `RandomState`."""
    matrix = np.random.RandomState(0).standard_normal((embedding_width, _WIDTH))
    return matrix.astype(np.float32)


def sketches_from_text(texts: Iterable[str | None]) -> NDArray[np.float32]:
    """A missing sketch becomes zeros."""
    zeros = bytes(_WIDTH * _DTYPE.itemsize)
    joined = b"".join(bytes.fromhex(text) if text else zeros for text in texts)
    return np.nan_to_num(np.frombuffer(joined, _DTYPE).reshape(-1, _WIDTH).astype(np.float32))
