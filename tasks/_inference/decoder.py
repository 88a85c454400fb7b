"""Reading, hashing and decoding images, in helper processes."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pixkiln.model_zoo._card import Preprocessing
from pixkiln.model_zoo._images import ImageError, ImageLimitError, read_pixels
from pixkiln.tasks._inference.status import Decoded, SkipReason
from pixkiln.tasks._storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks._storage.store import describe_file, read_file
from pixkiln.tasks._system.helpers import Crash, helper_pool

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


@contextmanager
def decoder_pool(preprocessing: Preprocessing, processes: int) -> Iterator[DecodeBatch]:
    """Yield a function that decodes a batch in an idle helper. Any thread may call it."""
    with helper_pool(partial(decode, preprocessing=preprocessing), processes) as map_batch:
        yield lambda images: [
            Decoded(SkipReason("retry", result.text)) if isinstance(result, Crash) else result
            for result in map_batch(images)
        ]
