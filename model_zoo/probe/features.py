"""Every image's features, in memory-mapped files, so that they need not fit in memory."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..atomic import reserve_space
from ..job import CACHED_FEATURES_FILE, NEW_FEATURES_FILE


class Features:
    """One float16 row per image, in the order of the training and then the validation images."""

    def __init__(self, folder: Path, is_cached: NDArray[np.bool_], width: int) -> None:
        self.width = width
        self._is_cached = is_cached
        self._positions = np.where(is_cached, is_cached.cumsum(), (~is_cached).cumsum()) - 1
        self._cached = np.empty((0, width), np.float16)
        if is_cached.any():
            self._cached = np.load(folder / CACHED_FEATURES_FILE, mmap_mode="r")
        shape = (int((~is_cached).sum()), width)
        self.new = np.lib.format.open_memmap(folder / NEW_FEATURES_FILE, "w+", np.float16, shape)
        """The rows that this job computes."""
        reserve_space(folder / NEW_FEATURES_FILE)

    def __len__(self) -> int:
        return len(self._is_cached)

    def take(self, images: slice | NDArray[np.int64]) -> Tensor:
        is_cached = self._is_cached[images]
        positions = self._positions[images]
        rows = np.empty((len(positions), self.width), np.float16)
        rows[is_cached] = self._cached[positions[is_cached]]
        rows[~is_cached] = self.new[positions[~is_cached]]
        return torch.from_numpy(rows)


class FeatureSample(Features):
    """Some rows of the features, in memory."""

    def __init__(self, features: Features, indices: NDArray[np.int64]) -> None:
        self.width = features.width
        self._rows = features.take(indices)

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, images: slice | NDArray[np.int64]) -> Tensor:
        return self._rows[images]
