"""From one file to its pixels. Each helper imports this module, so it must stay quick to import."""

import hashlib

from pixkiln.model_zoo.card import Preprocessing
from pixkiln.model_zoo.images.decoder import ImageError, ImageLimitError, read_pixels
from pixkiln.tasks.prediction.rows import Decoded, SkipReason
from pixkiln.tasks.storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks.storage.store import describe_file, read_file

EncodedImage = StoredFile | bytes
"""An image file that is still to be read, or its content."""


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
