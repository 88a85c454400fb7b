"""Predicting on a CPU with ONNX Runtime, which starts and computes faster than torch.

A model is converted when it first predicts, and the copy is cached. Both compute in float32. A
model that cannot be converted, or whose copy gives other results, is left to torch.
"""

import logging
from importlib.metadata import version
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.card import CASCADE_FILE, REFERENCE_FILE, WEIGHTS_FILE, ModelCard
from pixkiln.model_zoo.model.top_k import TopK, rank_classes
from pixkiln.tasks.evaluation.onnx_session import open_session
from pixkiln.tasks.runtime.code import code_version
from pixkiln.tasks.runtime.home import cached_folder, fingerprint

log = logging.getLogger(__name__)

_ENGINE_FILE = "model.onnx"
_REFUSAL_FILE = "refusal.txt"
_CONVERTING_PACKAGES = ("torch", "onnxscript", "onnxruntime")
_BATCH_PIXELS = 2**16
"""The activations of such a batch stay in the CPU's cache."""


class OnnxEngine:
    """It has the `top_k` of torch's `Engine`. Threads may share it."""

    def __init__(self, path: Path, image_size: int, threads_per_batch: int) -> None:
        self._session = open_session(path, threads_per_batch)
        self._batch_size = max(1, _BATCH_PIXELS // image_size**2)

    def top_k(self, pixels: NDArray[np.uint8], k: int) -> list[TopK]:
        results = []
        for start in range(0, len(pixels), self._batch_size):
            batch = pixels[start : start + self._batch_size]
            results += rank_classes(self._session.run(None, {"pixels": batch}), k)
        return results


def load_engine(folder: Path, card: ModelCard, threads_per_batch: int) -> OnnxEngine | None:
    """None if torch has to run this model."""
    if card.code:  # Whether its code is trusted must be checked at each load.
        return None
    # A changed file makes a new copy, and the conversion checks the file against the card.
    stamps = [_stamp(folder / name) for name in (WEIGHTS_FILE, REFERENCE_FILE, CASCADE_FILE)]
    try:
        versions = [code_version(), *map(version, _CONVERTING_PACKAGES)]
        key = fingerprint(versions, card.to_json(), stamps)
        entry = cached_folder("engines", key, lambda draft: _convert(folder, draft))
    except (OSError, MemoryError, ImportError) as error:  # The next run tries again.
        log.warning(f"Cannot convert the model for ONNX Runtime, so torch runs it: {error}")
        return None
    if not (entry / _ENGINE_FILE).exists():
        return None
    size = (card.cascade or card.preprocessing).size
    return OnnxEngine(entry / _ENGINE_FILE, size, threads_per_batch)


def _stamp(path: Path) -> tuple[int, int] | None:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _convert(folder: Path, entry: Path) -> None:
    from pixkiln.tasks.evaluation.exporting import write_engine  # Imports torch.

    log.info("Converting the model for ONNX Runtime. This is done once for each model.")
    refusal = write_engine(folder, entry / _ENGINE_FILE)
    if refusal:
        log.info(f"ONNX Runtime cannot run this model, so torch does: {refusal}")
        (entry / _ENGINE_FILE).unlink(missing_ok=True)
        (entry / _REFUSAL_FILE).write_text(refusal, encoding="utf-8")
