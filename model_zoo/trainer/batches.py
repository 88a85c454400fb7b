"""The batches of training, from the cache's packs to augmented images on the device."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..images.packs import PackedImages
from ..job import JobSpec
from ..model.end_to_end import Normalize, scoring_batch_size
from ..networks.heads import SplitNetwork
from .augment import augment, is_flipped
from .ranks import Ranks
from .sampler import Epoch

_UPLOAD_CHUNK_BYTES = 2**28
_MAX_DIRECT_LOAD_BYTES = 2**20
"""Up to this size, a CPU loads a micro-batch faster than it can hand the work to a thread."""

_INTERVAL_SECONDS = 1.0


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


class Batches(Protocol):
    """One split of the dataset, on the training device."""

    labels: Tensor
    eval_batch_size: int

    def eval_batch(self, part: range) -> Tensor:
        """The inputs with these indices, without augmentation."""

    def train_batch(self, epoch: Epoch, part: slice, next_part: slice) -> Tensor:
        """The inputs at these positions in the epoch, augmented. `next_part` may be prefetched."""

    def wait_seconds(self) -> float:
        """The total time that training has waited for data."""


def eval_batch_size(job: JobSpec, images: int, device: torch.device) -> int:
    """For validation and for features. It is halved after each out-of-memory error."""
    full_size = min(images, scoring_batch_size(job.card.preprocessing.size, device))
    return max(1, full_size // job.batch_splits)


class PixelBatches:
    def __init__(self, images: PackedImages, job: JobSpec, device: torch.device) -> None:
        self.labels = torch.from_numpy(images.labels).to(device)
        self.eval_batch_size = eval_batch_size(job, len(images), device)
        self._prefetcher = Prefetcher(images, device)
        self._recipe = job.recipe
        self._normalize = Normalize(job.card.preprocessing).to(device)

    def eval_batch(self, part: range) -> Tensor:
        images: Tensor = self._normalize(self._prefetcher.in_order(part))
        return images

    def train_batch(self, epoch: Epoch, part: slice, next_part: slice) -> Tensor:
        pixels = self._prefetcher.sampled(epoch, part, next_part)
        images: Tensor = self._normalize(augment(pixels, epoch.draws[part], self._recipe))
        return images

    def wait_seconds(self) -> float:
        return self._prefetcher.wait_seconds


class FeatureBatches:
    """The inputs of the network's head, computed in advance."""

    eval_batch_size = 4096

    def __init__(self, labels: Tensor, features: Tensor) -> None:
        """`features` is images x views x width. A second view is the horizontally flipped image."""
        self.labels = labels
        self._features = features

    def eval_batch(self, part: range) -> Tensor:
        return self._features[part.start : part.stop : part.step, 0]

    def train_batch(self, epoch: Epoch, part: slice, next_part: slice) -> Tensor:
        indices = epoch.device_indices[part]
        has_flips = self._features.shape[1] == 2
        if not has_flips:
            return self._features[indices, 0]
        return self._features[indices, is_flipped(epoch.draws[part]).long()]

    def wait_seconds(self) -> float:
        return 0.0


@torch.no_grad()
def extract_features(
    batches: PixelBatches,
    network: SplitNetwork,
    *,
    with_flips: bool,
    ranks: Ranks,
    should_continue: Callable[[], bool],
    on_batch: Callable[[int], None],
) -> FeatureBatches:
    """Each rank computes its shard. The result is incomplete if `should_continue` returns False."""
    num_images = len(batches.labels)
    num_views = 2 if with_flips else 1
    features = torch.zeros(num_images, num_views, network.width, device=ranks.device)
    for part in chunks(ranks.shard(num_images), batches.eval_batch_size):
        if not should_continue():
            break
        images = batches.eval_batch(part)
        features[part.start : part.stop, 0] = network.features(images)
        if with_flips:
            features[part.start : part.stop, 1] = network.features(images.flip(3))
        on_batch(len(part))
    # The other ranks' rows are zero here, so the sum gives every rank all the rows.
    return FeatureBatches(batches.labels, ranks.sum(features))


def chunks(indices: range, size: int) -> list[range]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


class FeatureProgress:
    """The first rank reports for all, since the ranks have equal shards and work at one pace."""

    def __init__(self, total_images: int, batch_size: int, ranks: Ranks) -> None:
        self._total = total_images
        self._batch_size = batch_size
        self._ranks = ranks
        self._done = 0
        self._emit()

    def add(self, images: int) -> None:
        """Count a batch that this rank has finished."""
        self._done = min(self._done + images * self._ranks.world_size, self._total)
        if time.monotonic() - self._last_time >= _INTERVAL_SECONDS:
            self._emit()

    def _emit(self) -> None:
        self._last_time = time.monotonic()
        self._ranks.emit_from_first(
            "features", done=self._done, total=self._total, micro_batch_size=self._batch_size
        )
