"""A frozen backbone's features: computing them, and holding them in memory-mapped files."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor, nn

from ..atomic import reserve_space
from ..card import ModelCard
from ..job import CACHED_FEATURES_FILE, NEW_FEATURES_FILE
from ..model.end_to_end import Normalize, scoring_batch_size
from ..networks.heads import SplitNetwork

_COPIED_VALUES = 2**26


class Extractor(SplitNetwork):
    """Turns a batch of pixels into a frozen network's features, computing in `dtype`."""

    def __init__(
        self, network: nn.Module, card: ModelCard, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(network.eval(), card.network)
        self._normalize = Normalize(card.preprocessing).to(device)
        self._device = device
        self.dtype = dtype

    @torch.no_grad()
    def __call__(self, pixels: NDArray[np.uint8]) -> Tensor:
        images = self._normalize(torch.from_numpy(pixels).to(self._device))
        with torch.autocast(self._device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.features(images).float()

    def in_full_batch(self, pixels: NDArray[np.uint8]) -> Tensor:
        """A CPU rounds differently in a smaller batch, so that is padded.

        Otherwise a model's weights would depend on which features happened to be cached.
        """
        batch_size = scoring_batch_size(pixels.shape[1], self._device)
        if self._device.type != "cpu" or len(pixels) >= batch_size:
            return self(pixels)
        return self(np.resize(pixels, (batch_size, *pixels.shape[1:])))[: len(pixels)]


class Features:
    """One row per image. A job has its training and then its validation images."""

    def __init__(
        self, folder: Path, is_cached: NDArray[np.bool_], width: int, dtype: DTypeLike = np.float16
    ) -> None:
        self.width = width
        self._is_cached = is_cached
        self._positions = np.where(is_cached, is_cached.cumsum(), (~is_cached).cumsum()) - 1
        self._cached = np.empty((0, width), dtype)
        if is_cached.any():
            self._cached = np.load(folder / CACHED_FEATURES_FILE, mmap_mode="r")
        shape = (int((~is_cached).sum()), width)
        self.new = np.lib.format.open_memmap(folder / NEW_FEATURES_FILE, "w+", dtype, shape)
        """The rows that are not cached."""
        reserve_space(folder / NEW_FEATURES_FILE)

    def __len__(self) -> int:
        return len(self._is_cached)

    def write(self, start: int, rows: Tensor) -> None:
        """Fill `new` from row `start` on. A value that its type cannot hold becomes the largest."""
        largest = float(np.finfo(self.new.dtype).max)
        target = torch.from_numpy(self.new[start : start + len(rows)])
        target.copy_(rows.clamp(-largest, largest).to(target.dtype))  # A GPU converts faster.

    def take(self, images: slice | NDArray[np.int64]) -> Tensor:
        is_cached = self._is_cached[images]
        positions = self._positions[images]
        rows = np.empty((len(positions), self.width), self.new.dtype)
        rows[is_cached] = self._cached[positions[is_cached]]
        rows[~is_cached] = self.new[positions[~is_cached]]
        return torch.from_numpy(rows)


class FeatureSample(Features):
    """Some rows of the features, in the memory of a device."""

    def __init__(
        self,
        features: Features,
        indices: NDArray[np.int64],
        device: torch.device | str = "cpu",
        width: int | None = None,
    ) -> None:
        """With `width`, only the first columns are kept."""
        self.width = width or features.width
        dtype = features.take(indices[:0]).dtype
        self._rows = torch.empty(len(indices), self.width, dtype=dtype, device=device)
        step = max(1, _COPIED_VALUES // features.width)
        for start in range(0, len(indices), step):
            part = slice(start, start + step)
            self._rows[part] = features.take(indices[part])[:, : self.width].to(device)

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, images: slice | NDArray[np.int64]) -> Tensor:
        return self._rows[images]


def resident_on(device: torch.device, features: Features) -> Features:
    """A GPU keeps the features if they take under half its free memory, and so reads them once."""
    if device.type != "cuda":
        return features
    free_bytes, _ = torch.cuda.mem_get_info(device)
    if len(features) * features.width * features.new.itemsize > free_bytes / 2:
        return features
    return FeatureSample(features, np.arange(len(features)), device)
