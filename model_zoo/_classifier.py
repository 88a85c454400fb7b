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
from ._images import ImageInput, read_pixels
from ._inputs import Normalize, averaged_logits, scoring_batch_size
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
    """The likeliest labels with their confidences, best first."""


class Classifier:
    """A trained network with its own classes and preprocessing. Make one with `load`."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._card, weights = read_model(folder)
        self._device = device
        network = build_network(self._card)
        network.load_state_dict(weights)
        fold_batch_norm(network.eval())
        self._network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._normalise = Normalize(self._card.preprocessing).to(device)
        self._batch_size = scoring_batch_size(self._card.preprocessing.size, device)

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], *, device: str | None = None, trust_code: bool = False
    ) -> "Classifier":
        """Load a model folder, by default onto a GPU if there is one.

        A site's own network is code inside the folder, which runs only with `trust_code`.
        """
        if trust_code:
            trust([code_digest(read_card(Path(folder)).code)])
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        return cls(Path(folder), torch.device(device))

    @property
    def classes(self) -> list[str]:
        return list(self._card.classes)

    def predict(
        self, images: ImageInput | Iterable[ImageInput], *, top_k: int = 1
    ) -> list[Prediction]:
        """One result per path, bytes or Pillow image. A bad image raises ValueError."""
        single = isinstance(images, str | bytes | os.PathLike | Image.Image)
        waiting = iter([images] if single else images)  # type: ignore[arg-type]
        preprocessing, results = self._card.preprocessing, []
        while batch := list(islice(waiting, self._batch_size)):
            pixels = np.stack([read_pixels(image, preprocessing) for image in batch])  # type: ignore[arg-type]
            results += self._predict_pixels(pixels, top_k)
        return results

    def _predict_pixels(self, pixels: NDArray[np.uint8], top_k: int) -> list[Prediction]:
        results = []
        for indices, confidences in zip(*self._top_k(pixels, top_k), strict=True):
            top = [(self._card.classes[i], c) for i, c in zip(indices, confidences, strict=True)]
            results.append(Prediction(label=top[0][0], confidence=top[0][1], top_k=top))
        return results

    def _top_k(
        self, pixels: NDArray[np.uint8], top_k: int
    ) -> tuple[list[list[int]], list[list[float]]]:
        """For each image, its likeliest classes by number, and their confidences."""
        probabilities = self._probabilities(pixels)
        order = np.argsort(-probabilities, axis=1, kind="stable")[:, : max(1, top_k)]
        return order.tolist(), np.take_along_axis(probabilities, order, axis=1).tolist()

    @torch.inference_mode()
    def _probabilities(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        views = self._card.preprocessing.views
        logits = [
            averaged_logits(self._network, self._normalise(batch.to(self._device)), views)
            for batch in torch.from_numpy(pixels).split(self._batch_size)
        ]
        return torch.cat(logits).softmax(1).cpu().numpy()
