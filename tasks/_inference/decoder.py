"""Decoding in a helper process: small images hold the GIL, and a hostile one can crash a codec."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import IO, cast

from pixkiln.model_zoo._card import Preprocessing
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._images import ImageError, ImageLimitError, read_pixels
from pixkiln.tasks._storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks._storage.store import read_file

Encoded = StoredFile | bytes
Fault = tuple[str, str]
"""A row's status and error."""


def decode(image: Encoded, preprocessing: Preprocessing) -> bytes | Fault:
    try:
        return read_pixels(
            image if isinstance(image, bytes) else read_file(image), preprocessing
        ).tobytes()
    except (UnreadableFileError, ImageLimitError) as error:
        return "retry", str(error)
    except ImageError as error:
        return "error", str(error)


class Decoder:
    """One helper. It ends when its input closes, and so also when this process is killed."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def decode(self, images: list[Encoded]) -> list[bytes | Fault]:
        to, back = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            pickle.dump((images, self._preprocessing), to)
            to.flush()
            return list(pickle.load(back))
        if (status := self.close()) >= 0:
            raise PixkilnError(f"A decoder ended with status {status}. Its error is on stderr.")
        self._start()
        if len(images) == 1:
            return [("retry", f"the decoder died of signal {-status}")]
        return [result for image in images for result in self.decode([image])]

    def close(self) -> int:
        with suppress(OSError), self._process:
            pass  # Leaving closes the pipes.
        return self._process.wait()


@contextmanager
def decoder_pool(
    preprocessing: Preprocessing, processes: int
) -> Iterator[Callable[[list[Encoded]], list[bytes | Fault]]]:
    """Yield a function that decodes a batch in an idle helper. Any thread may call it."""
    idle: SimpleQueue[Decoder] = SimpleQueue()

    def decode_batch(images: list[Encoded]) -> list[bytes | Fault]:
        decoder = idle.get()
        try:
            return decoder.decode(images)
        finally:
            idle.put(decoder)

    with ExitStack() as stack:
        for _ in range(processes):
            decoder = Decoder(preprocessing)
            stack.callback(decoder.close)
            idle.put(decoder)
        yield decode_batch


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            batch, preprocessing = pickle.load(sys.stdin.buffer)
            pickle.dump([decode(image, preprocessing) for image in batch], sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # Nothing is left to flush, or nobody to flush it to.
