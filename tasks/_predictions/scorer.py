"""From a stream of files to a stream of rows, on every core and GPU.

A lane fetches a batch, has its decoder turn it into pixels, and runs the network on one thread.
Lanes drift apart, so decoding overlaps the network, and no thread spins waiting for another.
"""

import json
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, cycle, islice
from queue import SimpleQueue
from typing import TYPE_CHECKING, cast

import numpy as np

from pixkiln.model_zoo._allocator import keep_freed_memory
from pixkiln.model_zoo._card import read_card
from pixkiln.tasks._cores import cores
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._predictions.decoder import Decoder, Encoded, Fault, decode
from pixkiln.tasks._predictions.fetching import Batch, batches, download, is_remote
from pixkiln.tasks._predictions.rows import Row, Status, identity, readable
from pixkiln.tasks._settings import Limits
from pixkiln.tasks._storage.files import StoredFile

if TYPE_CHECKING:
    from pixkiln.model_zoo import Classifier

Decode = Callable[[list[Encoded]], list[bytes | Fault]]
_DOWNLOADS = 32


class Scorer:
    def __init__(self, model: ResolvedModel, top_k: int, limits: Limits, run: str = "") -> None:
        self._model, self._top_k, self._limits, self._run = model, top_k, limits, run
        card = read_card(model.folder)
        self._size, self._classes = card.preprocessing.size, card.classes
        self._quoted = [json.dumps(name, ensure_ascii=False) for name in card.classes]
        self._classifiers: list[Classifier] = []

    def score(self, files: Iterable[StoredFile]) -> Generator[Row, None, None]:
        """One row for each file, in order. It reads a few batches ahead."""
        waiting = batches(files, max(8, min(256, 2**19 // self._size**2)), self._limits)
        if not (first := list(islice(waiting, 2))):
            return
        with ThreadPoolExecutor(_DOWNLOADS) as downloads:
            if len(first) == 1 and len(first[0]) == 1:  # Not worth a helper's start.
                here: Decode = lambda images: [decode(i, self._size) for i in images]  # noqa: E731
                yield from self._rows(first[0], downloads, here, self._load()[0])
                return
            # A lane that waits for a bucket leaves its core to another.
            count = cores() * (2 if any(is_remote(item) for _, item in first[0]) else 1)
            with self._lanes(count if first[1:] else 1, downloads) as start:
                running: deque[Future[list[Row]]] = deque()
                for batch in chain(first, waiting):
                    running.append(start(batch))
                    if len(running) > 2 * count:
                        yield from running.popleft().result()
                while running:
                    yield from running.popleft().result()

    def _load(self) -> "list[Classifier]":
        import torch

        from pixkiln.model_zoo import Classifier

        if not self._classifiers:
            keep_freed_memory(all_of_it=False)
            devices = [f"cuda:{n}" for n in range(torch.cuda.device_count())] or ["cpu"]
            self._classifiers = [Classifier.load(self._model.folder, device=d) for d in devices]
        return self._classifiers

    @contextmanager
    def _lanes(
        self, count: int, downloads: ThreadPoolExecutor
    ) -> Iterator[Callable[[Batch], Future[list[Row]]]]:
        free: SimpleQueue[tuple[Decode, Classifier]] = SimpleQueue()

        def work(batch: Batch) -> list[Row]:
            lane = free.get()
            try:
                return self._rows(batch, downloads, *lane)
            finally:
                free.put(lane)

        with ExitStack() as stack:
            decoders = [Decoder(self._size) for _ in range(count)]  # They start while torch loads.
            for decoder in decoders:
                stack.callback(decoder.close)
            for decoder, classifier in zip(decoders, cycle(self._load())):
                free.put((decoder.decode, classifier))
            import torch

            stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
            share = partial(torch.set_num_threads, max(1, threads // count))
            pool = ThreadPoolExecutor(count, initializer=share)
            stack.callback(pool.shutdown, cancel_futures=True)
            yield lambda batch: pool.submit(work, batch)

    def _rows(
        self, batch: Batch, downloads: ThreadPoolExecutor, decoder: Decode, classifier: "Classifier"
    ) -> list[Row]:
        items = [item for _, item in batch]
        if any(map(is_remote, items)):
            items = list(downloads.map(download, items))
        decoded = iter(decoder([item for item in items if not isinstance(item, tuple)]))
        results = [item if isinstance(item, tuple) else next(decoded) for item in items]
        pixels = bytearray().join(result for result in results if isinstance(result, bytes))
        images = np.frombuffer(pixels, np.uint8).reshape(-1, self._size, self._size, 3)
        answers = zip(*classifier._ranked(images, self._top_k), strict=True) if pixels else iter(())
        version, rows = self._model.version, []
        for (file, _), result in zip(batch, results, strict=True):
            path, stamp = identity(file)
            origin = stamp, self._model.key, self._run
            if isinstance(result, tuple):
                status, error = cast(Status, result[0]), readable(result[1])
                rows.append(Row(path, None, None, None, version, status, error, *origin))
                continue
            numbers, shares = next(answers)
            top = ", ".join(
                f'{{"label": {self._quoted[number]}, "confidence": {share:.6f}}}'
                for number, share in zip(numbers, shares, strict=True)
            )
            best = self._classes[numbers[0]], round(shares[0], 6)
            rows.append(Row(path, *best, f"[{top}]", version, "ok", None, *origin))
        return rows
