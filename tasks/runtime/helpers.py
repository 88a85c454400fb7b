"""Helper processes that apply a function to batches of items, and whose crash costs only one item.

Threads would not be enough to decode images: small ones hold the GIL, and a damaged or malicious
file can crash a codec. Each helper runs `serve`, and exchanges pickles over its stdin and stdout.
"""

import atexit
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import IO, Any, Generic, TypeVar, cast

from pixkiln.model_zoo.errors import PixkilnError

Item = TypeVar("Item")
Result = TypeVar("Result")
_BROKEN_PIPE = (OSError, EOFError, pickle.UnpicklingError)

_spares: list["_Process"] = []
"""A helper takes longer to start than a small dataset takes to decode, so one is kept."""


@dataclass(frozen=True)
class Crash:
    """The result for an item that ended its helper."""

    exit_code: int
    """A negative code is a signal's number."""

    @property
    def text(self) -> str:
        if self.exit_code < 0:
            return f"the decoder died of signal {-self.exit_code}"
        return f"the decoder ended with status {self.exit_code}"


class _Process:
    """It exits when its stdin closes, so it never outlives this process."""

    def __init__(self) -> None:
        self._origin = _origin()
        program = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-c", program, *filter(None, sys.path)],
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    @property
    def is_usable(self) -> bool:
        return self._origin == _origin() and self._popen.poll() is None

    def send(self, message: object) -> None:
        requests = cast(IO[bytes], self._popen.stdin)
        pickle.dump(message, requests)
        requests.flush()

    def receive(self) -> Any:
        return pickle.load(cast(IO[bytes], self._popen.stdout))

    def close(self) -> int:
        """Stop the process, and return its exit code."""
        if self._origin[0] == os.getpid():  # A forked child may hold the stdin open.
            with suppress(OSError, ValueError):
                self.send(None)
        with suppress(OSError), self._popen:
            pass  # Leaving the block closes the pipes.
        return self._popen.wait()


def _origin() -> tuple[object, ...]:
    """What a helper inherits when it starts, as far as that changes its results."""
    return os.getpid(), *sys.path, *map(os.environ.get, ("PYTHONPATH", "PIXKILN_MAX_PIXELS"))


class _Helper(Generic[Item, Result]):
    def __init__(self, function: Callable[[Item], Result]) -> None:
        self._function = function
        self._start()

    def map(self, items: Sequence[Item]) -> list[Result | Crash]:
        """After a crash the items are tried one by one, so that only the one at fault is lost."""
        results = self._attempt(items)
        if not isinstance(results, Crash):
            return list(results)
        # A single item is tried again too: the helper may have been killed for lack of memory.
        attempts = (self._attempt([item]) for item in items)
        return [each if isinstance(each, Crash) else each[0] for each in attempts]

    def release(self) -> None:
        if self._is_ready and not _spares:
            _spares.append(self._process)
        else:
            self._process.close()

    def _start(self) -> None:
        """This does not wait, so the helper imports the function while the caller goes on."""
        self._process = _spare_or_new_process()
        self._is_ready = False
        with suppress(OSError):  # The first attempt finds that it has ended.
            self._process.send(self._function)

    def _attempt(self, items: Sequence[Item]) -> list[Result] | Crash:
        try:
            if not self._is_ready:
                self._process.receive()
                self._is_ready = True
            self._process.send(list(items))
            reply: list[Result] | Exception = self._process.receive()
        except _BROKEN_PIPE:
            crash = Crash(self._process.close())
            was_ready = self._is_ready
            self._start()
            if not was_ready:
                raise PixkilnError(
                    f"No image can be read: {crash.text} as it started. Its error is on stderr."
                ) from None
            return crash
        if isinstance(reply, Exception):
            raise reply
        return reply


def _spare_or_new_process() -> _Process:
    with suppress(IndexError):
        spare = _spares.pop()
        if spare.is_usable:
            return spare
        spare.close()
    return _Process()


@atexit.register
def _close_spares() -> None:
    while _spares:
        _spares.pop().close()


@contextmanager
def helper_pool(
    function: Callable[[Item], Result], processes: int
) -> Iterator[Callable[[Sequence[Item]], list[Result | Crash]]]:
    """Yield a function that maps a batch in an idle helper. Any thread may call it.

    `function` is pickled, and each helper imports its module. What it raises is raised here.
    """
    idle_helpers: SimpleQueue[_Helper[Item, Result]] = SimpleQueue()

    def map_batch(items: Sequence[Item]) -> list[Result | Crash]:
        helper = idle_helpers.get()
        try:
            return helper.map(items)
        finally:
            idle_helpers.put(helper)

    with ExitStack() as stack:
        for _ in range(processes):
            helper = _Helper(function)
            stack.callback(helper.release)
            idle_helpers.put(helper)
        yield map_batch


def serve() -> None:
    """A helper's main loop. A request is the function to apply, a list of items, or None to end."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a codec prints must not end up among the replies.
    function: Any = None
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while (request := pickle.load(sys.stdin.buffer)) is not None:
            reply: object = None
            if callable(request):
                function = request
            else:
                try:
                    reply = [function(item) for item in request]
                except Exception as error:
                    reply = error
            pickle.dump(reply, replies)
            replies.flush()
    os._exit(0)  # A normal exit would flush the replies, which have no reader by now.
