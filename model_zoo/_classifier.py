"""A model folder, loaded and ready to predict."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ._card import read_card
from ._images import ImageInput, max_pixels, read_pixels
from ._inputs import Normalize, scoring_batch_size, tta_logits
from ._networks.build import build_network
from ._networks.custom import code_digest, trust
from ._networks.folding import fold_batch_norm
from ._weights import read_model


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What a classifier says of one image."""

    label: str
    confidence: float
    top_k: list[tuple[str, float]]
    """The most probable labels with their confidences, in descending order."""


class Classifier:
    """A trained network with its own classes and preprocessing. Make one with `load`."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        max_pixels()  # A bad limit fails here, and not in a decoder process or at each request.
        self._card, weights = read_model(folder)
        self._device = device
        network = build_network(self._card)
        network.load_state_dict(weights)
        fold_batch_norm(network.eval())
        self._network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._normalize = Normalize(self._card.preprocessing).to(device)
        self._batch_size = scoring_batch_size(self._card.preprocessing.size, device)

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], *, device: str | None = None, trust_code: bool = False
    ) -> "Classifier":
        """Load a model folder, by default onto a GPU if there is one.

        A model with a custom network contains its code, which runs only with `trust_code`.
        """
        if trust_code:
            trust([code_digest(read_card(Path(folder)).code)])
        if not device:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        return cls(Path(folder), torch.device(device))

    @property
    def classes(self) -> list[str]:
        return list(self._card.classes)

    def predict(
        self, images: ImageInput | Iterable[ImageInput], *, top_k: int = 1
    ) -> list[Prediction]:
        """One result per path, bytes or Pillow image. A bad image raises ValueError."""
        if isinstance(images, (str, bytes, os.PathLike, Image.Image)):
            images = [images]
        remaining = iter(images)
        predictions = []
        while batch := list(islice(remaining, self._batch_size)):
            pixels = np.stack([read_pixels(image, self._card.preprocessing) for image in batch])
            predictions += self._predict_pixels(pixels, top_k)
        return predictions

    def _predict_pixels(self, pixels: NDArray[np.uint8], top_k: int) -> list[Prediction]:
        all_indices, all_confidences = self._top_k(pixels, top_k)
        predictions = []
        for indices, confidences in zip(all_indices, all_confidences, strict=True):
            labels = [self._card.classes[index] for index in indices]
            ranked = list(zip(labels, confidences, strict=True))
            predictions.append(Prediction(label=labels[0], confidence=confidences[0], top_k=ranked))
        return predictions

    def _top_k(
        self, pixels: NDArray[np.uint8], top_k: int
    ) -> tuple[list[list[int]], list[list[float]]]:
        """For each image, the indices of its most probable classes, and their confidences."""
        probabilities = self._probabilities(pixels)
        ranking = np.argsort(-probabilities, axis=1, kind="stable")
        indices = ranking[:, : max(1, top_k)]
        confidences = np.take_along_axis(probabilities, indices, axis=1)
        return indices.tolist(), confidences.tolist()

    @torch.inference_mode()
    def _probabilities(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        views = self._card.preprocessing.views
        logits = []
        for batch in torch.from_numpy(pixels).split(self._batch_size):
            images = self._normalize(batch.to(self._device))
            logits.append(tta_logits(self._network, images, views))
        return torch.cat(logits).softmax(1).cpu().numpy()
