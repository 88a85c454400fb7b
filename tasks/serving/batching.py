"""Dynamic batching: the items that have queued up while all threads were busy form the next batch.

There is no timer, so an idle server adds no delay. Only the event loop touches the queues.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_Function = Callable[[list[Any]], Sequence[Any]]
_Waiting = tuple[Any, asyncio.Future[Any]]


class Batcher:
    """Runs functions on batches, in a pool of threads. Different functions take turns."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self._idle_threads = threads
        self._queues: dict[tuple[_Function, int], deque[_Waiting]] = {}

    async def map(
        self, function: Callable[[list[Item]], Sequence[Result]], items: list[Item], batch_size: int
    ) -> list[Result]:
        """The result for each item. If this is cancelled, the items that still wait are dropped."""
        loop = asyncio.get_running_loop()
        futures = [loop.create_future() for _ in items]
        queue = self._queues.setdefault((function, batch_size), deque())
        queue.extend(zip(items, futures, strict=True))
        loop.call_soon(self._start_batches)  # After the other requests that are ready to run.
        return await asyncio.gather(*futures)

    def close(self) -> None:
        self._pool.shutdown()

    def _start_batches(self) -> None:
        while self._idle_threads and self._queues:
            function, batch_size = key = next(iter(self._queues))
            queue = self._queues.pop(key)
            share = min(batch_size, math.ceil(len(queue) / self._idle_threads))
            taken = [queue.popleft() for _ in range(share)]
            if queue:
                self._queues[key] = queue
            batch = [(item, future) for item, future in taken if not future.done()]
            if batch:
                self._idle_threads -= 1
                items = [item for item, _ in batch]
                running = asyncio.get_running_loop().run_in_executor(self._pool, function, items)
                running.add_done_callback(partial(self._finish, batch))

    def _finish(self, batch: list[_Waiting], running: asyncio.Future[Sequence[Any]]) -> None:
        self._idle_threads += 1
        error = running.exception()
        for position, (_, future) in enumerate(batch):
            if future.done():
                continue
            if error:
                future.set_exception(error)
            else:
                future.set_result(running.result()[position])
        self._start_batches()
