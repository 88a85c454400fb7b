"""Running a loaded model on decoded pixels, in batches and a precision that suit its device."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .end_to_end import EndToEndModel, scoring_batch_size

Finish = Callable[[Tensor, Tensor], Iterable[Tensor]]
"""From the logits and the embeddings to the wanted results, each with a row for each image."""


def default_device() -> str:
    """The GPU, unless it is missing or older than this build of torch supports."""
    if not torch.cuda.is_available():
        return "cpu"
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        warnings.warn(f"The GPU cannot be used, so the CPU predicts: {error}", stacklevel=3)
        return "cpu"
    return "cuda"


class Runner:
    """A GPU computes in float16, which is as exact as the TF32 that its convolutions use anyway."""

    def __init__(self, model: EndToEndModel, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._uses_half = device.type == "cuda"
        self.batch_size = scoring_batch_size(model.card.preprocessing.size, device)

    @torch.inference_mode()
    def run(self, pixels: NDArray[np.uint8], finish: Finish) -> list[NDArray[Any]]:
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
        if self._device.type != "cuda":
            return pixels.to(self._device)
        with torch.cuda.device(self._device):  # Pinning would open a context on the first GPU.
            return pixels.pin_memory().to(self._device, non_blocking=True)

    def _to_cpu(self, *tensors: Tensor) -> list[Tensor]:
        """This waits for a GPU only once."""
        if self._device.type != "cuda":
            return [tensor.cpu() for tensor in tensors]
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        torch.cuda.current_stream(self._device).synchronize()
        return copies
