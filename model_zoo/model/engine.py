"""Running a model folder on decoded pixels, in batches and a precision that suit its device."""

import warnings
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..images.decoder import max_pixels
from ..networks.build import fold_batch_norm, move_to
from ..networks.heads import SplitNetwork
from .end_to_end import EndToEndModel, scoring_batch_size
from .top_k import TopK, rank_classes

Finish = Callable[[Tensor, Tensor], Iterable[Tensor]]
"""From the logits and the embeddings to the wanted results, each with a row for each image."""


def default_device() -> str:
    """The GPU, unless it is missing or older than this build of torch supports."""
    if not torch.cuda.is_available():
        return "cpu"
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        warnings.warn(f"The GPU cannot be used, so the CPU predicts: {error}", stacklevel=4)
        return "cpu"
    return "cuda"


class Engine:
    """A model on one device. Pixels are N x size x size x 3 bytes. Threads may share an engine.

    A GPU computes in float16, which is as exact as the TF32 that its convolutions use anyway.
    """

    def __init__(self, folder: Path, device: str | None = None) -> None:
        max_pixels()  # A bad limit fails here, and not in a decoder process or at each request.
        self.device = torch.device(device or default_device())
        model = EndToEndModel(folder)
        fold_batch_norm(model.network)
        move_to(model, self.device)
        self._model = model
        self._uses_half = self.device.type == "cuda"
        self.card = model.card
        self.network = model.network
        self.batch_size = scoring_batch_size(model.card.preprocessing.size, self.device)

    def top_k(self, pixels: NDArray[np.uint8], k: int) -> list[TopK]:
        if not len(pixels):
            return []
        return rank_classes(self._run(pixels, self._model.outputs_and_embedding), k)

    def outputs(self, pixels: NDArray[np.uint8]) -> list[NDArray[Any]]:
        """The fields of `Outputs`, of which the first is the probabilities."""
        return self._run(pixels, self._model.outputs)

    def logits_and_embeddings(self, pixels: NDArray[np.uint8]) -> list[NDArray[np.float32]]:
        """The logits are not calibrated."""
        return self._run(pixels, lambda logits, embeddings: (logits, embeddings.float()))

    @cached_property
    def split(self) -> SplitNetwork:
        """Only a network with a linear head has features."""
        return SplitNetwork(self.network, self.card.network)

    @torch.inference_mode()
    def features(self, pixels: NDArray[np.uint8]) -> Tensor:
        """The input of the network's head. This and `top_k_of_features` are for a CPU."""
        return self.split.features(self._model.normalize(torch.from_numpy(pixels)))

    @torch.inference_mode()
    def top_k_of_features(self, features: Tensor, k: int) -> list[TopK]:
        outputs = self._model.outputs_and_embedding(*self.split.classify(features))
        return rank_classes([output.numpy() for output in outputs], k)

    @torch.inference_mode()
    def _run(self, pixels: NDArray[np.uint8], finish: Finish) -> list[NDArray[Any]]:
        """After an overflow it goes on in float32, and after running out of memory in halves."""
        while True:
            uses_half = self._uses_half
            try:
                logits, embeddings = self._forward(torch.from_numpy(pixels), uses_half=uses_half)
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise
                self.batch_size = max(1, min(self.batch_size, len(pixels)) // 2)
                continue
            is_finite, *results = self._to_cpu(logits.isfinite().all(), *finish(logits, embeddings))
            if is_finite or not uses_half:
                return [result.numpy() for result in results]
            self._uses_half = False

    def _forward(self, pixels: Tensor, *, uses_half: bool) -> tuple[Tensor, Tensor]:
        results = []
        for batch in pixels.split(self.batch_size):
            images = self._model.normalize(self._to_device(batch))
            with torch.autocast("cuda" if uses_half else "cpu", torch.float16, enabled=uses_half):
                results.append(self._model.logits_and_embedding(images))
        logits, embeddings = zip(*results, strict=True)
        return torch.cat(logits), torch.cat(embeddings)

    def _to_device(self, pixels: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return pixels.to(self.device)
        with torch.cuda.device(self.device):  # Pinning would open a context on the first GPU.
            return pixels.pin_memory().to(self.device, non_blocking=True)

    def _to_cpu(self, *tensors: Tensor) -> list[Tensor]:
        """This waits for a GPU only once."""
        if self.device.type != "cuda":
            return [tensor.cpu() for tensor in tensors]
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        torch.cuda.current_stream(self.device).synchronize()
        return copies
