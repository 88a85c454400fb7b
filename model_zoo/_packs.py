"""Reading decoded pixels from the cache's memory-mapped packs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ._card import Preprocessing

ROW = np.dtype([("pack", "<i4"), ("row", "<i4"), ("label", "<i4")])
"""Where one image lies, and its class."""


class PackedImages:
    """Labelled images that lie in packs: files of raw size x size x 3 bytes, image after image."""

    def __init__(
        self, packs: Sequence[str | Path], rows: NDArray[np.void], preprocessing: Preprocessing
    ) -> None:
        self.size = size = preprocessing.size
        self.labels = rows["label"].astype(np.int64)
        self._pack, self._row = rows["pack"], rows["row"]
        self._packs = [
            np.asarray(np.memmap(pack, np.uint8, "r")).reshape(-1, size, size, 3) for pack in packs
        ]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: NDArray[np.int64]) -> NDArray[np.uint8]:
        packs, rows = self._pack[indices], self._row[indices]
        pixels = np.empty((len(indices), self.size, self.size, 3), np.uint8)
        for pack in np.unique(packs):
            here = packs == pack
            pixels[here] = self._packs[pack][rows[here]]
        return pixels
