"""Reading decoded images from the cache's packs, through memory maps.

A pack is a file of raw images, one after another, each of size x size x 3 bytes.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..card import Preprocessing

ROW = np.dtype([("pack", "<i4"), ("row", "<i4"), ("label", "<i4")])
"""One image: the index of its pack, its index in that pack, and the index of its class."""
PROBE_ROW = np.dtype([("fold", "i1"), ("group", "<i8"), ("is_cached", "?")])
"""One image of a probe: its fold or -1, its group, and whether its features come with the job."""


class PackedImages:
    """Labelled images that are stored in packs."""

    def __init__(
        self, packs: Sequence[str | Path], rows: NDArray[np.void], preprocessing: Preprocessing
    ) -> None:
        self.size = preprocessing.size
        self.labels = rows["label"].astype(np.int64)
        self._pack_indices = rows["pack"]
        self._row_indices = rows["row"]
        self._packs = [_map_pack(pack, self.size) for pack in packs]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Copy these images into one array of N x size x size x 3."""
        pack_indices = self._pack_indices[indices]
        row_indices = self._row_indices[indices]
        pixels = np.empty((len(indices), self.size, self.size, 3), np.uint8)
        for pack_index in np.unique(pack_indices):
            is_in_pack = pack_indices == pack_index
            pixels[is_in_pack] = self._packs[pack_index][row_indices[is_in_pack]]
        return pixels


def find_copies(rows: NDArray[np.void]) -> list[int]:
    """The indices of the images that have the same pixels in the packs as an earlier one."""
    _, originals = np.unique(rows[["pack", "row"]], return_index=True)
    copies: list[int] = np.setdiff1d(np.arange(len(rows)), originals).tolist()
    return copies


def _map_pack(path: str | Path, size: int) -> NDArray[np.uint8]:
    return np.asarray(np.memmap(path, np.uint8, "r")).reshape(-1, size, size, 3)
