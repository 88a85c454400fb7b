"""Decoding in a helper process: small images hold the GIL, and a hostile one can crash a codec."""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from typing import IO, cast

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._images import ImageError, ImageLimitError, read_pixels
from pixkiln.tasks._storage.files import StoredFile, UnreadableFileError, read_file

Encoded = StoredFile | bytes
Fault = tuple[str, str]
"""A row's status and error."""


def decode(image: Encoded, size: int) -> bytes | Fault:
    try:
        return read_pixels(image if isinstance(image, bytes) else read_file(image), size).tobytes()
    except (UnreadableFileError, ImageLimitError) as error:
        return "retry", str(error)
    except ImageError as error:
        return "error", str(error)


class Decoder:
    """One helper. It ends when its input closes, and so also when this process is killed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self._size)],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def decode(self, images: list[Encoded]) -> list[bytes | Fault]:
        to, back = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            pickle.dump(images, to)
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


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            batch = pickle.load(sys.stdin.buffer)
            pickle.dump([decode(image, int(sys.argv[1])) for image in batch], sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # Nothing is left to flush, or nobody to flush it to.
