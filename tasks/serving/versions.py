"""One version of a model, loaded and warmed up for serving."""

import ctypes
import gc
import logging
import math
import threading
import time
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

import numpy as np
import torch

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.model.classifier import Classifier, Prediction
from pixkiln.model_zoo.model.engine import Engine
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.serving.decoding import Failure

log = logging.getLogger(__name__)

loading = threading.Lock()
"""Versions load one at a time, so that only one of them needs memory beside those in use."""
_BATCH_TOLERANCE = 1e-4
_QUICK_SECONDS = 0.003


class LoadedVersion:
    """It is on the GPU, if there is one. It takes no lock on it, which would stop all training."""

    def __init__(self, folder: Path, version: str) -> None:
        self.version = version
        with loading:
            load_settings().trust_networks()
            try:
                self._load(Engine(folder))
            except torch.OutOfMemoryError:
                log.warning(f"The GPU has no memory left, so the CPU serves version {version}.")
                self._load(Engine(folder, "cpu"))

    def score(self, batch: list[tuple[bytes, int]]) -> list[Prediction | Failure]:
        """Each item is an image's pixels, and the length of its `top_k`."""
        try:
            predictions = self._predict([pixels for pixels, _ in batch], max(k for _, k in batch))
        except Exception as error:  # A custom network may raise anything, for one image alone.
            if len(batch) > 1:
                return [self.score([item])[0] for item in batch]
            return [Failure(f"the model failed ({error!r})", HTTPStatus.INTERNAL_SERVER_ERROR)]
        pairs = zip(predictions, batch, strict=True)
        return [replace(prediction, top_k=prediction.top_k[:k]) for prediction, (_, k) in pairs]

    def _load(self, engine: Engine) -> None:
        self._classifier = Classifier(engine)
        self.preprocessing = engine.card.preprocessing
        self.device = engine.device.type
        self.batch_size = engine.batch_size

        # This warms the engine up, and tries it.
        noise = np.random.default_rng(0).bytes(self.preprocessing.image_bytes)
        self._predict([noise], 1)
        start = time.thread_time()
        (alone,) = self._predict([noise], 1)
        self.is_quick = self.device != "cpu" or time.thread_time() - start < _QUICK_SECONDS
        """Whether a batch's fixed cost outweighs that of an image."""
        if engine.card.code:
            beside_black, _ = self._predict([noise, bytes(len(noise))], 1)
            if abs(beside_black.confidence - alone.confidence) > _BATCH_TOLERANCE:
                log.warning("This network mixes the images of a batch, so it gets one at a time.")
                self.batch_size = 1

    def _predict(self, images: list[bytes], top_k: int) -> list[Prediction]:
        size = self.preprocessing.size
        pixels = np.frombuffer(b"".join(images), np.uint8).reshape(-1, size, size, 3)
        predictions = self._classifier.predict(pixels, top_k=top_k)
        if not all(math.isfinite(value) for each in predictions for _, value in each.top_k):
            raise PixkilnError("The network's output is not a number.")
        return predictions


def free_memory() -> None:
    """Give the memory of versions that are no longer used back to the system."""
    gc.collect()  # A network and its hooks refer to each other.
    torch.cuda.empty_cache()
    with suppress(OSError, AttributeError):  # The C library is not glibc.
        ctypes.CDLL(None).malloc_trim(0)
