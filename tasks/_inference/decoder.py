"""Decoding images in helper processes.

Threads would not be enough: decoding small images holds the GIL, and a malicious file can crash a
codec. Each helper runs this module as a script, and exchanges pickles over its stdin and stdout.
"""

import hashlib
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
from pixkiln.tasks._inference.status import Decoded, SkipReason
from pixkiln.tasks._storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks._storage.store import describe_file, read_file

EncodedImage = StoredFile | bytes
"""An image file that is still to be read, or its content."""

DecodeBatch = Callable[[list[EncodedImage]], list[Decoded]]


def read_content(image: EncodedImage) -> bytes:
    """Raises `UnreadableFileError`, also if a file has grown: a part has the wrong digest."""
    if isinstance(image, bytes):
        return image
    content = read_file(image)
    if describe_file(image.location, "").size > len(content):
        raise UnreadableFileError("changed since it was listed")
    return content


def decode(image: EncodedImage, preprocessing: Preprocessing) -> Decoded:
    try:
        content = read_content(image)
    except UnreadableFileError as error:
        return Decoded(SkipReason("retry", str(error)))
    sha256 = hashlib.sha256(content).hexdigest()
    try:
        return Decoded(read_pixels(content, preprocessing).tobytes(), sha256)
    except ImageLimitError as error:
        return Decoded(SkipReason("retry", str(error)), sha256)
    except ImageError as error:
        return Decoded(SkipReason("error", str(error)), sha256)


class DecoderProcess:
    """One helper process. It exits when its stdin closes, so it never outlives this process."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self._start()

    def decode(self, images: list[EncodedImage]) -> list[Decoded]:
        """Decode a batch. A helper that is killed by a signal is restarted."""
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            return self._request(images)

        exit_code = self.close()
        if exit_code >= 0:
            raise PixkilnError(f"A decoder ended with status {exit_code}. Its error is on stderr.")
        self._start()
        if len(images) == 1:
            return [Decoded(SkipReason("retry", f"the decoder died of signal {-exit_code}"))]
        # Decode the images one by one, so that only the one that crashes the helper is lost.
        results = []
        for image in images:
            results += self.decode([image])
        return results

    def close(self) -> int:
        """Stop the helper, and return its exit code. A negative code is a signal's number."""
        with suppress(OSError), self._process:
            pass  # Leaving the block closes the pipes.
        return self._process.wait()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def _request(self, images: list[EncodedImage]) -> list[Decoded]:
        requests = cast(IO[bytes], self._process.stdin)
        replies = cast(IO[bytes], self._process.stdout)
        pickle.dump((images, self._preprocessing), requests)
        requests.flush()
        return list(pickle.load(replies))


@contextmanager
def decoder_pool(preprocessing: Preprocessing, processes: int) -> Iterator[DecodeBatch]:
    """Yield a function that decodes a batch in an idle helper. Any thread may call it."""
    idle_decoders: SimpleQueue[DecoderProcess] = SimpleQueue()

    def decode_batch(images: list[EncodedImage]) -> list[Decoded]:
        decoder = idle_decoders.get()
        try:
            return decoder.decode(images)
        finally:
            idle_decoders.put(decoder)

    with ExitStack() as stack:
        for _ in range(processes):
            decoder = DecoderProcess(preprocessing)
            stack.callback(decoder.close)
            idle_decoders.put(decoder)
        yield decode_batch


def _serve_requests() -> None:
    """The helper's main loop. It ends when the main process closes a pipe."""
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            images, preprocessing = pickle.load(sys.stdin.buffer)
            results = [decode(image, preprocessing) for image in images]
            pickle.dump(results, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve_requests()
    # A normal exit would flush stdout, which is either empty by now or has no reader.
    os._exit(0)
