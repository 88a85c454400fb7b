"""Loading pixels from the cache's packs onto the device, so that the device need not wait."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._packs import PackedImages
from .sampler import Epoch

_UPLOAD_CHUNK_BYTES = 2**28
_MAX_DIRECT_LOAD_BYTES = 2**20
"""Up to this size, a CPU loads a micro-batch faster than it can hand the work to a thread."""


class _Prefetch(NamedTuple):
    epoch_number: int
    part: slice
    pixels: Future[Tensor]


class Prefetcher:
    """Keeps all images on the GPU if they fit. Otherwise a thread loads the next micro-batch."""

    def __init__(self, images: PackedImages, device: torch.device) -> None:
        self.wait_seconds = 0.0
        """The total time spent in `sampled`."""
        self._images = images
        self._device = device
        self._image_bytes = 3 * images.size**2
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._prefetch: _Prefetch | None = None
        self._gpu_images: Tensor | None = None
        if self._fits_on_gpu():
            self._gpu_images = self._upload_all()

    def in_order(self, part: range) -> Tensor:
        """The images with these indices."""
        if self._gpu_images is not None:
            return self._gpu_images[part.start : part.stop : part.step]
        indices = torch.arange(part.start, part.stop, part.step)
        return self._wait_for_copy(self._load(indices))

    def sampled(self, epoch: Epoch, part: slice, next_part: slice) -> Tensor:
        """The images at these positions in the epoch. It starts to load `next_part`."""
        if self._gpu_images is not None:
            return self._gpu_images[epoch.device_indices[part]]
        start_time = time.perf_counter()
        pixels = self._wait_for_copy(self._prefetched_or_load(epoch, part))
        self._start_prefetch(epoch, next_part)
        self.wait_seconds += time.perf_counter() - start_time
        return pixels

    def _fits_on_gpu(self) -> bool:
        """The images may take up to a quarter of the GPU's free memory."""
        if self._device.type != "cuda" or len(self._images) == 0:
            return False
        free_bytes, _ = torch.cuda.mem_get_info(self._device)
        return len(self._images) * self._image_bytes < free_bytes / 4

    def _upload_all(self) -> Tensor:
        count = len(self._images)
        size = self._images.size
        gpu_images = torch.empty(count, size, size, 3, dtype=torch.uint8, device=self._device)
        chunk_size = max(1, _UPLOAD_CHUNK_BYTES // self._image_bytes)
        for start in range(0, count, chunk_size):
            stop = min(start + chunk_size, count)
            gpu_images[start:stop] = self.in_order(range(start, stop))
        return gpu_images

    def _prefetched_or_load(self, epoch: Epoch, part: slice) -> Tensor:
        prefetch = self._prefetch
        self._prefetch = None
        if prefetch is not None and prefetch.epoch_number == epoch.number and prefetch.part == part:
            return prefetch.pixels.result()
        return self._load(epoch.indices[part])

    def _start_prefetch(self, epoch: Epoch, part: slice) -> None:
        indices = epoch.indices[part]  # This is empty after the epoch's last batch.
        max_direct_bytes = _MAX_DIRECT_LOAD_BYTES if self._copy_stream is None else 0
        if len(indices) * self._image_bytes > max_direct_bytes:
            pixels = self._executor.submit(self._load, indices)
            self._prefetch = _Prefetch(epoch.number, part, pixels)

    def _load(self, indices: Tensor) -> Tensor:
        """Read images and start their copy to the GPU. Call `_wait_for_copy` before using them."""
        pixels = torch.from_numpy(self._images.take(indices.numpy().astype(np.int64)))
        if self._copy_stream is None:
            return pixels
        torch.cuda.set_device(self._device)  # A new thread would open a context on the first GPU.
        # On its own CUDA stream, the copy overlaps with the previous step.
        with torch.cuda.stream(self._copy_stream):
            return pixels.pin_memory().to(self._device, non_blocking=True)

    def _wait_for_copy(self, pixels: Tensor) -> Tensor:
        """Make the GPU's compute stream wait for the copy. The CPU does not wait."""
        if self._copy_stream is not None:
            compute_stream = torch.cuda.current_stream(self._device)
            compute_stream.wait_stream(self._copy_stream)
            pixels.record_stream(compute_stream)
        return pixels
