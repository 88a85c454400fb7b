"""Dynamic batching: the items that have queued up while all threads were busy form the next batch.

There is no timer, so an idle server adds no delay. Only the event loop touches the queues.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_Waiting = tuple[Any, asyncio.Future[Any]]


@dataclass(frozen=True)
class Work(Generic[Item, Result]):
    """A function from a batch of items to their results."""

    function: Callable[[list[Item]], Sequence[Result]]
    batch_size: int
    spreads: bool
    """Whether the items are shared out among the idle threads. Otherwise a batch costs little more
    than one item, so a second batch starts only if it is full."""


class Batcher:
    """Runs functions on batches, in a pool of threads. Different functions take turns."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self._threads = threads
        self._running: list[Work[Any, Any]] = []
        self._queues: dict[Work[Any, Any], deque[_Waiting]] = {}

    async def map(self, work: Work[Item, Result], items: list[Item]) -> list[Result]:
        """The result for each item. If this is cancelled, the items that still wait are dropped."""
        loop = asyncio.get_running_loop()
        futures: list[asyncio.Future[Result]] = [loop.create_future() for _ in items]
        self._queues.setdefault(work, deque()).extend(zip(items, futures, strict=True))
        loop.call_soon(self._start_batches)  # After the other requests that are ready to run.
        return await asyncio.gather(*futures)

    def close(self) -> None:
        self._pool.shutdown()

    def _start_batches(self) -> None:
        loop = asyncio.get_running_loop()
        while (idle := self._threads - len(self._running)) and (work := self._next_work()):
            queue = self._queues.pop(work)
            share = math.ceil(len(queue) / idle) if work.spreads else len(queue)
            taken = [queue.popleft() for _ in range(min(share, work.batch_size))]
            if queue:
                self._queues[work] = queue
            batch = [(item, future) for item, future in taken if not future.done()]
            if batch:
                self._running.append(work)
                items = [item for item, _ in batch]
                running = loop.run_in_executor(self._pool, work.function, items)
                running.add_done_callback(partial(self._finish, work, batch))

    def _next_work(self) -> Work[Any, Any] | None:
        for work, queue in self._queues.items():
            if work.spreads or work not in self._running or len(queue) >= work.batch_size:
                return work
        return None

    def _finish(
        self, work: Work[Any, Any], batch: list[_Waiting], running: asyncio.Future[Sequence[Any]]
    ) -> None:
        self._running.remove(work)
        error = running.exception()
        for position, (_, future) in enumerate(batch):
            if future.done():
                continue
            if error:
                future.set_exception(error)
            else:
                future.set_result(running.result()[position])
        self._start_batches()
