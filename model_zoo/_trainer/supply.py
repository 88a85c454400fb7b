"""From the cache's packs to pixels on the device, without making the device wait."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from .._packs import PackedImages
from .order import Epoch

_LOAD_BYTES = 2**28
_SMALL_BYTES = 2**20
"""Up to this size, a CPU fetches a pass sooner than it hands the work to a thread."""


class Supply:
    """The images live on the GPU if they fit. Otherwise the next pass is fetched ahead."""

    def __init__(self, images: PackedImages, device: torch.device) -> None:
        self.waited = 0.0
        """Seconds that `drawn` has taken."""
        self._images, self._device, self._each = images, device, 3 * images.size**2
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._ahead: tuple[tuple[int, slice], Future[Tensor]] | None = None
        self._helper, self._resident = ThreadPoolExecutor(1), None
        count, step = len(images), max(1, _LOAD_BYTES // self._each)
        if self._stream and 0 < count * self._each < torch.cuda.mem_get_info(device)[0] / 4:
            resident = torch.empty(
                count, images.size, images.size, 3, dtype=torch.uint8, device=device
            )
            for start in range(0, count, step):
                resident[start : start + step] = self.plain(range(count)[start : start + step])
            self._resident = resident

    def plain(self, part: range) -> Tensor:
        if self._resident is not None:
            return self._resident[part.start : part.stop : part.step]
        return self._arrived(self._fetch(torch.arange(part.start, part.stop, part.step)))

    def drawn(self, epoch: Epoch, part: slice, following: slice) -> Tensor:
        if self._resident is not None:
            return self._resident[epoch.device_indices[part]]
        began, ahead, self._ahead = time.perf_counter(), self._ahead, None
        is_ready = ahead and ahead[0] == (epoch.number, part)
        pixels = ahead[1].result() if ahead and is_ready else self._fetch(epoch.indices[part])
        pixels, coming = self._arrived(pixels), epoch.indices[following]
        if len(coming) * self._each > (0 if self._stream else _SMALL_BYTES):
            self._ahead = (epoch.number, following), self._helper.submit(self._fetch, coming)
        self.waited += time.perf_counter() - began
        return pixels

    def _fetch(self, indices: Tensor) -> Tensor:
        pixels = torch.from_numpy(self._images.take(indices.numpy().astype(np.int64)))
        # On a stream of its own, the copy runs beside the step before.
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            return (
                pixels.pin_memory().to(self._device, non_blocking=True) if self._stream else pixels
            )

    def _arrived(self, pixels: Tensor) -> Tensor:
        if self._stream:
            (main := torch.cuda.current_stream(self._device)).wait_stream(self._stream)
            pixels.record_stream(main)
        return pixels
