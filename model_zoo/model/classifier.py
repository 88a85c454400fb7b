"""A model folder, loaded and ready to predict."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ..card import Decision, read_card
from ..images.arrays import Array, holds_pixels, images_in
from ..images.decoder import ImageInput, read_pixels
from ..networks.custom import code_digest, trust
from .engine import Engine


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What a classifier says of one image."""

    label: str
    """The most probable class, unless a class with a target recall passes its threshold."""
    confidence: float
    """The probability of `label`."""
    top_k: list[tuple[str, float]]
    """`label`, and then the most probable other labels in descending order, with confidences."""
    decision: Decision | None = None
    """`accept`, `review` or `unknown`. None if the model was stored without thresholds."""
    labels: list[str] = field(default_factory=list)
    """Every label that applies, the most confident first. A multi-label model may give none."""


class Classifier:
    """A trained network with its own classes and preprocessing. Make one with `load`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._card = engine.card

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
        return cls(Engine(Path(folder), device))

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
        while batch := list(islice(remaining, self._engine.batch_size)):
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
        for result in self._engine.top_k(pixels, top_k):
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
