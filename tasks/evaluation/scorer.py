"""The one scorer, which calibration, evaluation, the gate and prediction use, and its devices.

It chooses the engine, the devices and the batch size, and runs the network in several threads. Each
thread loads its own batch and then runs the network on it. The threads drift apart, so loading
overlaps with compute, and no thread spins while it waits for another.
"""

import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.card import CASCADE_CPU_BATCH, ModelCard, read_card
from pixkiln.model_zoo.cpu import keep_freed_memory
from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.model_zoo.model.top_k import TopK
from pixkiln.model_zoo.node import gpus as node_gpus
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.config.targets import Target
from pixkiln.tasks.config.targets.base import LocalTarget
from pixkiln.tasks.config.targets.ray import RayTarget
from pixkiln.tasks.evaluation.onnx_engine import load_engine
from pixkiln.tasks.runtime import machine
from pixkiln.tasks.runtime.machine import cores, may_have_gpu

if TYPE_CHECKING:
    from pixkiln.model_zoo.model.engine import Engine


log = logging.getLogger(__name__)

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_run_target: ContextVar[Target | RayTarget | None] = ContextVar("run_target", default=None)

Batch = TypeVar("Batch")
Context = TypeVar("Context")
Result = TypeVar("Result")

_CPU_BATCH_PIXELS = 2**19
_GPU_BATCH_PIXELS = 2**23
_BATCHES_PER_GPU = 2
"""At one time. The other threads only decode, because more batches would fill the memory."""
_MIN_BATCH_SIZE = 8
_MAX_CPU_BATCH_SIZE = 256
_MAX_GPU_BATCH_SIZE = 2048


@contextmanager
def scoring_on(target: Target | RayTarget) -> Iterator[None]:
    """In this block, a local target's GPUs take the place of those of the target `local`."""
    token = _run_target.set(target)
    try:
        yield
    finally:
        _run_target.reset(token)


@contextmanager
def reserved_gpus() -> Iterator[list[str]]:
    """The GPUs' names for torch. Other scorers may share them, but no training job starts there."""
    with ExitStack() as locks:
        devices = []
        for index, uuid in _allowed_gpus().items():
            descriptor = node_gpus.lock(uuid, shared=True)
            if descriptor is None:
                log.warning(f"A training job holds GPU {index}, so it is not used for scoring.")
                continue
            locks.callback(os.close, descriptor)
            error = node_gpus.kernel_error(index)
            if error:
                machine.warn_of_unusable_gpu(error)
            else:
                devices.append(f"cuda:{index}")
        yield devices


def _allowed_gpus() -> dict[int, str]:
    """The UUIDs, by their index in this process."""
    if not machine.has_gpu_driver():
        return {}
    try:
        uuids = dict(enumerate(node_gpus.list_uuids()))
    except RuntimeError as error:
        machine.warn_of_unusable_gpu(str(error).partition("\n")[0])
        return {}
    visible_devices = _local_target_variables().get(_VISIBLE_DEVICES)
    if visible_devices is None:
        return uuids
    allowed = _uuids_of(visible_devices)
    return {index: uuid for index, uuid in uuids.items() if uuid in allowed}


def _local_target_variables() -> dict[str, str]:
    target = _run_target.get()
    if not isinstance(target, LocalTarget):
        target = load_settings().any_target("local")
    return target.env if isinstance(target, LocalTarget) else {}


@cache
def _uuids_of(visible_devices: str) -> list[str]:
    return machine.visible_gpus({_VISIBLE_DEVICES: visible_devices})


class Scorer:
    """Runs one model folder. torch is not imported until scoring starts."""

    def __init__(self, folder: Path, *, allows_onnx: bool = False, max_cores: int = 0) -> None:
        """Converting a model for ONNX Runtime takes seconds, and pays only if it predicts often.

        `max_cores` is for a process that shares the machine with other scorers.
        """
        self._folder = folder
        self.cores = max_cores or cores()
        self._onnx_engine = cache(lambda threads: load_engine(folder, self.card, threads))
        self._kept_engines: list[Engine] = []
        self._tries_onnx = allows_onnx and not may_have_gpu()
        self.card = read_card(folder)
        self.batch_size = _batch_size(self.card)

    def score(
        self,
        batches: Iterable[Batch],
        load: Callable[[Batch], tuple[Context, NDArray[np.uint8]]],
        *,
        top_k: int,
        threads: int,
    ) -> Generator[tuple[Context, list[TopK]], None, None]:
        """Score each batch, in order, working a few batches ahead.

        `load` runs in one of the threads. It returns a batch's pixels, and a context that comes
        back with the predictions.
        """
        onnx = self._tries_onnx and self._onnx_engine(max(1, self.cores // threads))
        if not onnx:
            return self.run(
                batches, load, lambda engine, pixels: engine.top_k(pixels, top_k), threads
            )

        def score_batch(batch: Batch) -> tuple[Context, list[TopK]]:
            context, pixels = load(batch)
            return context, onnx.top_k(pixels, top_k)

        return _map_in_order(score_batch, batches, threads)

    def logits_and_embeddings(
        self, images: PackedImages
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The network's uncalibrated outputs, with a row for each image."""
        from pixkiln.model_zoo.model.engine import Engine  # Imports torch.

        results = self.map(Engine.logits_and_embeddings, images, np.arange(len(images)))
        logits, embeddings = zip(*results, strict=True)
        return np.concatenate(logits), np.concatenate(embeddings)

    def map(
        self,
        compute: "Callable[[Engine, NDArray[np.uint8]], Result]",
        images: PackedImages,
        indices: NDArray[np.int64],
    ) -> Iterator[Result]:
        """Run one of the engine's methods on the images at `indices`, batch by batch."""
        batches, threads = self.split(indices)
        results = self.run(batches, lambda batch: (None, images.take(batch)), compute, threads)
        return (result for _, result in results)

    def split(self, indices: NDArray[np.int64]) -> tuple[list[NDArray[np.int64]], int]:
        """Split indices into batches. Also returns the number of threads that suits them."""
        starts = range(0, len(indices), self.batch_size)
        batches = [indices[start : start + self.batch_size] for start in starts]
        return batches, max(1, min(self.cores, len(batches)))

    def run(
        self,
        batches: Iterable[Batch],
        load: Callable[[Batch], tuple[Context, NDArray[np.uint8]]],
        compute: "Callable[[Engine, NDArray[np.uint8]], Result]",
        threads: int,
    ) -> Generator[tuple[Context, Result], None, None]:
        """Like `score`, for any computation that torch does."""
        import torch  # torch is slow to import.

        idle_engines: SimpleQueue[Engine] = SimpleQueue()

        def score_batch(batch: Batch) -> tuple[Context, Result]:
            context, pixels = load(batch)
            engine = idle_engines.get()
            try:
                return context, compute(engine, pixels)
            except torch.OutOfMemoryError:
                _warn_of_full_gpu()
                engine = self.cpu_engine
                return context, compute(engine, pixels)
            finally:
                idle_engines.put(engine)

        keep_freed_memory(unlimited=False)
        torch_threads = torch.get_num_threads()
        share_cores = partial(torch.set_num_threads, max(1, torch_threads // threads))
        with self._engines() as engines:
            is_on_gpus = engines[0].device.type == "cuda"
            slots = _BATCHES_PER_GPU * len(engines) if is_on_gpus else threads
            for engine in islice(cycle(engines), slots):
                idle_engines.put(engine)
            try:
                yield from _map_in_order(score_batch, batches, threads, share_cores)
            finally:
                torch.set_num_threads(torch_threads)

    @contextmanager
    def keeping_gpus(self) -> Iterator[None]:
        """In this block, the model stays on its GPUs from one call to the next."""
        with ExitStack() as stack:
            if may_have_gpu():
                self._kept_engines += stack.enter_context(self._engines())
                stack.callback(self._kept_engines.clear)
            yield

    @contextmanager
    def _engines(self) -> "Iterator[list[Engine]]":
        """One copy of the model on each free GPU, or else one on the CPU."""
        import torch  # torch is slow to import.

        from pixkiln.model_zoo.model.engine import Engine  # Imports torch.

        if self._kept_engines:
            yield self._kept_engines
            return
        with reserved_gpus() as devices:
            on_gpus = []
            for device in devices:
                try:
                    on_gpus.append(Engine(self._folder, device))
                except torch.OutOfMemoryError:
                    _warn_of_full_gpu()
            try:
                yield on_gpus or [self.cpu_engine]
            finally:
                torch.cuda.empty_cache()  # A training job may be waiting for these GPUs.

    @cached_property
    def cpu_engine(self) -> "Engine":
        from pixkiln.model_zoo.model.engine import Engine  # Imports torch.

        return Engine(self._folder, "cpu")


def _warn_of_full_gpu() -> None:
    log.warning("A GPU has no memory left for scoring, so another device takes over.")


def _batch_size(card: ModelCard) -> int:
    area = card.preprocessing.size**2
    if may_have_gpu():
        images = min(_MAX_GPU_BATCH_SIZE, _GPU_BATCH_PIXELS // area)
    elif card.cascade:
        images = CASCADE_CPU_BATCH
    else:
        images = min(_MAX_CPU_BATCH_SIZE, _CPU_BATCH_PIXELS // area)
    return max(_MIN_BATCH_SIZE, images)


def _map_in_order(
    function: Callable[[Batch], Result],
    batches: Iterable[Batch],
    threads: int,
    start_thread: Callable[[], None] | None = None,
) -> Generator[Result, None, None]:
    """Unlike `Executor.map`, this reads only a few batches ahead."""
    pool = ThreadPoolExecutor(threads, initializer=start_thread)
    running: deque[Future[Result]] = deque()
    try:
        for batch in batches:
            running.append(pool.submit(function, batch))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
