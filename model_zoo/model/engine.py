"""Running a model folder on decoded pixels, in batches and a precision that suit its device."""

import warnings
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..card import CASCADE_CPU_BATCH
from ..images.decoder import max_pixels
from ..networks.build import fold_batch_norm, move_to
from ..networks.dinov2 import Dinov2
from ..networks.heads import SplitNetwork
from .cascade import Scored
from .end_to_end import EndToEndModel, scoring_batch_size
from .top_k import TopK, rank_classes

Score = Callable[[Tensor], Scored]
Finish = Callable[[Scored], Iterable[Tensor]]
"""From the network's outputs to the wanted results, each with a row for each image."""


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
        self.first_stage = model.first_stage
        if self.first_stage and self.device.type == "cpu":
            self.batch_size = CASCADE_CPU_BATCH

    def top_k(self, pixels: NDArray[np.uint8], k: int) -> list[TopK]:
        if not len(pixels):
            return []
        return rank_classes(self._run(pixels, self._model.outputs_and_embedding), k)

    def outputs(self, pixels: NDArray[np.uint8]) -> list[NDArray[Any]]:
        """The fields of `Outputs`, of which the first is the probabilities."""
        return self._run(pixels, self._model.outputs)

    def logits_and_embeddings(self, pixels: NDArray[np.uint8]) -> list[NDArray[np.float32]]:
        """The logits are not calibrated."""
        return self._run(pixels, lambda scored: (scored.logits, scored.embedding.float()))

    def small_features(self, pixels: NDArray[np.uint8], size: int) -> Tensor:
        """The features from which a first stage of this size would answer."""
        network = cast(Dinov2, self.network)
        positions = network.positions(size)

        def score(images: Tensor) -> Scored:
            features = network.small_features(images, positions).float()
            return Scored(features, features[:, :0])

        return torch.from_numpy(self._run(pixels, lambda scored: scored[:1], score)[0])

    @cached_property
    def split(self) -> SplitNetwork:
        """Only a network with a linear head has features."""
        return SplitNetwork(self.network, self.card.network)

    @torch.inference_mode()
    def features(self, pixels: NDArray[np.uint8]) -> Tensor:
        """The input of the network's head. This and `top_k_of` are for a CPU."""
        return self.split.features(self._model.normalize(torch.from_numpy(pixels)))

    @torch.inference_mode()
    def top_k_of(self, scored: Scored, k: int) -> list[TopK]:
        outputs = self._model.outputs_and_embedding(scored)
        return rank_classes([output.numpy() for output in outputs], k)

    @torch.inference_mode()
    def _run(
        self, pixels: NDArray[np.uint8], finish: Finish, score: Score | None = None
    ) -> list[NDArray[Any]]:
        """After an overflow it goes on in float32, and after running out of memory in halves."""
        while True:
            uses_half = self._uses_half
            try:
                scored = self._forward(pixels, score or self._model.score, uses_half=uses_half)
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise
                self.batch_size = max(1, min(self.batch_size, len(pixels)) // 2)
                continue
            is_finite, *results = self._to_cpu(scored.logits.isfinite().all(), *finish(scored))
            if is_finite or not uses_half:
                return [result.numpy() for result in results]
            self._uses_half = False

    def _forward(self, pixels: NDArray[np.uint8], score: Score, *, uses_half: bool) -> Scored:
        results = []
        for batch in torch.from_numpy(pixels).split(self.batch_size):
            images = self._model.normalize(self._to_device(batch))
            with torch.autocast("cuda" if uses_half else "cpu", torch.float16, enabled=uses_half):
                results.append(score(images))
        fields = zip(*results, strict=True)
        return Scored(*(torch.cat(parts) for parts in fields if parts[0] is not None))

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
