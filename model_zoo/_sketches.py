"""A sketch: an embedding, projected to a few numbers that roughly keep its distances to others."""

from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_WIDTH = 32
_DTYPE = np.dtype("<f2")


def sketch(embeddings: "Tensor") -> "Tensor":
    vectors = embeddings.float()
    directions: Tensor = vectors / vectors.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return directions @ _projection(vectors.shape[1], vectors.device)


@lru_cache
def _projection(embedding_width: int, device: "torch.device") -> "Tensor":
    """Shards on other machines must get the same one, and NumPy never changes `RandomState`."""
    import torch  # Reading sketches does not need it.

    matrix = np.random.RandomState(0).standard_normal((embedding_width, _WIDTH))
    return torch.from_numpy(matrix).float().to(device)


def sketches_as_text(sketches: NDArray[np.float32]) -> list[str]:
    return sketches.astype(_DTYPE).tobytes().hex(" ", _WIDTH * _DTYPE.itemsize).split()


def sketches_from_text(texts: Iterable[str | None]) -> NDArray[np.float32]:
    """A missing sketch becomes zeros."""
    zeros = bytes(_WIDTH * _DTYPE.itemsize)
    joined = b"".join(bytes.fromhex(text) if text else zeros for text in texts)
    return np.nan_to_num(np.frombuffer(joined, _DTYPE).reshape(-1, _WIDTH).astype(np.float32))
