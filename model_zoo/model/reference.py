"""An image's embedding, and its similarity to those of the training images."""

import hashlib
import io
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from ..atomic import atomic_file
from ..card import CARD_FILE, REFERENCE_FILE
from ..errors import InputError

NEIGHBOURS = 3
"""An image's similarity is its mean cosine similarity to this many nearest reference images."""


class Embedder:
    """Runs a network once, for both its logits and its embedding. Threads may share it.

    A network may define `logits_and_embedding(images)`. Otherwise the embedding is the input of its
    last `nn.Linear`.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._own_method = getattr(network, "logits_and_embedding", None)
        self._captured = threading.local()
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
        if layers and not self._own_method:
            layers[-1].register_forward_pre_hook(self._capture)

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The embedding has no columns if the network has none to give."""
        if self._own_method:
            logits, embedding = self._own_method(images)
            return logits, embedding
        self._captured.input = None
        logits = self._network(images)
        embedding = self._captured.input
        is_one_row_per_image = embedding is not None and embedding.shape[:-1] == images.shape[:1]
        return logits, embedding if is_one_row_per_image else logits[:, :0]

    def _capture(self, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._captured.input = inputs[0] if inputs else None


def cosine_similarities(embeddings: Tensor, reference: Tensor) -> Tensor:
    """A row for each embedding. In `reference`, all rows but class centres have a length of 1."""
    return functional.normalize(embeddings.float(), dim=1) @ reference.T


def mean_of_nearest(similarities: Tensor) -> Tensor:
    return similarities.topk(NEIGHBOURS, dim=1).values.mean(1)


def write_reference(folder: Path, reference: NDArray[np.float16]) -> str:
    """Store the reference in a model folder, and return its SHA-256."""
    return _write(folder / REFERENCE_FILE, lambda file: np.save(file, reference))


def read_reference(folder: Path, sha256: str) -> Tensor:
    return torch.from_numpy(np.load(_checked(folder / REFERENCE_FILE, sha256))).float()


def write_arrays(path: Path, arrays: dict[str, Any]) -> str:
    """Returns the file's SHA-256."""
    return _write(path, lambda file: np.savez(file, **arrays))


def read_arrays(path: Path, sha256: str) -> dict[str, NDArray[Any]]:
    return dict(np.load(_checked(path, sha256)))


def _write(path: Path, save: Callable[[io.BytesIO], None]) -> str:
    content = io.BytesIO()
    save(content)
    with atomic_file(path) as draft:
        draft.write_bytes(content.getvalue())
    return hashlib.sha256(content.getvalue()).hexdigest()


def _checked(path: Path, sha256: str) -> io.BytesIO:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{path.parent} is incomplete: it has no {path.name}.") from None
    if hashlib.sha256(content).hexdigest() != sha256:
        raise InputError(f"{path} is not the file that {CARD_FILE} describes.")
    return io.BytesIO(content)
