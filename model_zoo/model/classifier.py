"""A model folder, loaded and ready to predict."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ..card import Decision, read_card
from ..images.arrays import Array, holds_pixels, images_in
from ..images.decoder import ImageInput, max_pixels, read_pixels
from ..networks.build import fold_batch_norm
from ..networks.custom import code_digest, trust
from ..networks.dinov2 import Dinov2
from .end_to_end import EndToEndModel
from .engine import Runner, default_device
from .top_k import TopK, rank_classes


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What a classifier says of one image."""

    label: str
    confidence: float
    top_k: list[tuple[str, float]]
    """The most probable labels with their confidences, in descending order."""
    decision: Decision | None = None
    """`accept`, `review` or `unknown`. None if the model was stored without thresholds."""
    labels: list[str] = field(default_factory=list)
    """Every label that applies, the most confident first. A multi-label model may give none."""


class Classifier:
    """A trained network with its own classes and preprocessing. Make one with `load`."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        max_pixels()  # A bad limit fails here, and not in a decoder process or at each request.
        model = EndToEndModel(folder)
        fold_batch_norm(model.network)
        self._model = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._card = model.card
        self._device = device
        self._runner = Runner(self._model, device)

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], *, device: str | None = None, trust_code: bool = False
    ) -> "Classifier":
        """Load a model folder, by default onto a GPU if there is one.

        A model with a custom network contains its code, which runs only with `trust_code`. For a
        registered name, use `pixkiln.tasks.load_model`.
        """
        if trust_code:
            trust([code_digest(read_card(Path(folder)).code)])
        return cls(Path(folder), torch.device(device or default_device()))

    @property
    def classes(self) -> list[str]:
        return list(self._card.classes)

    def predict(
        self, images: ImageInput | Array | Iterable[ImageInput | Array], *, top_k: int = 1
    ) -> list[Prediction]:
        """One result per path, bytes, Pillow image, NumPy array or tensor.

        An array or a tensor holds one RGB or grey image, or a batch of them, with the channels
        first or last. It is not normalized. A bad image raises ValueError.
        """
        if isinstance(images, (str, bytes, os.PathLike, Image.Image)) or holds_pixels(images):
            images = [images]
        remaining = self._with_arrays_as_images(images)
        predictions = []
        while batch := list(islice(remaining, self._runner.batch_size)):
            pixels = np.stack([read_pixels(image, self._card.preprocessing) for image in batch])
            predictions += self._predict_pixels(pixels, top_k)
        return predictions

    def _with_arrays_as_images(self, images: Iterable[ImageInput | Array]) -> Iterator[ImageInput]:
        for image in images:
            if isinstance(image, (np.ndarray, Tensor)):
                yield from images_in(image, self._card.preprocessing.value_range)
            else:
                yield image

    def _predict_pixels(self, pixels: NDArray[np.uint8], top_k: int) -> list[Prediction]:
        classes = self._card.classes
        predictions = []
        for result in self._top_k(pixels, top_k):
            names = [classes[index] for index in result.class_indices]
            prediction = Prediction(
                label=names[0],
                confidence=result.confidences[0],
                top_k=list(zip(names, result.confidences, strict=True)),
                decision=result.decision,
                labels=[classes[index] for index in result.label_indices],
            )
            predictions.append(prediction)
        return predictions

    def _top_k(self, pixels: NDArray[np.uint8], top_k: int) -> list[TopK]:
        return rank_classes(self._runner.run(pixels, self._model.outputs_and_embedding), top_k)

    @torch.inference_mode()
    def _features(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The input of a DINOv2 network's head, on the CPU."""
        network = cast(Dinov2, self._model.network)
        return network.features(self._model.normalize(torch.from_numpy(pixels))).numpy()

    @torch.inference_mode()
    def _top_k_of_features(self, features: NDArray[np.float32], top_k: int) -> list[TopK]:
        network = cast(Dinov2, self._model.network)
        outputs = self._model.outputs_and_embedding(*network.classify(torch.from_numpy(features)))
        return rank_classes([output.numpy() for output in outputs], top_k)

    def _probabilities(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        return self._outputs(pixels)[0]

    def _outputs(self, pixels: NDArray[np.uint8]) -> list[NDArray[Any]]:
        """The fields of `Outputs`."""
        return self._runner.run(pixels, self._model.outputs)

    def _logits_and_embeddings(self, pixels: NDArray[np.uint8]) -> list[NDArray[Any]]:
        """The logits are not calibrated."""
        return self._runner.run(pixels, lambda logits, embeddings: (logits, embeddings.float()))
