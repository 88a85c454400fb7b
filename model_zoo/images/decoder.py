"""The image decoder. Training, evaluation, prediction and the served model all use this one.

A model records the version of the decoder that it was trained with, and is always given that one.
Version 1 leaves every file to Pillow. Version 2 adds value ranges, and reads the TIFF files that
Pillow gets wrong.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntFlag
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from ..card import DECODER_VERSION, Preprocessing, ValueRange
from ..errors import ImageError, ImageLimitError, InputError
from . import formats
from .formats import SIGNATURES as TIFF_SIGNATURES
from .formats import TiffPage, check_size, looks_like_image, max_pixels, read_header
from .samples import Samples, no_meaning_error

# The callers of the decoder get these from here too.
__all__ = ["ImageError", "ImageLimitError", "looks_like_image", "max_pixels"]

ImageInput = str | os.PathLike[str] | bytes | Image.Image

_METADATA_WITH_ORIENTATION = ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif")
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Traits(IntFlag):
    """What an image's header says about how it is decoded."""

    DEEP = 1
    """Its samples are signed, floats or longer than 8 bits, so a value range applies to them."""
    TIFF = 2
    MORE_PAGES = 4
    UNUSED_BANDS = 8


def read_image(
    path_or_bytes: str | os.PathLike[str] | bytes, *, value_range: ValueRange | None = None
) -> Image.Image:
    """Decode an image, by its content, to upright 8-bit RGB. Raises ValueError with the reason.

    Transparency is composited on white, and an animation gives its first frame. In an image deeper
    than 8 bits, the two ends of `value_range` become black and white. Without it, 16-bit samples
    keep their high byte.
    """
    if value_range and not value_range[0] < value_range[1]:
        raise InputError(f"value_range is {value_range}, but its lower end must come first.")
    return OpenedImage(path_or_bytes).to_rgb(value_range)


def read_pixels(source: ImageInput, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """The whole image, resized to `size` x `size` x 3 whatever its aspect ratio."""
    return OpenedImage(source, preprocessing.decoder_version).pixels(preprocessing)


def longer_side(content: bytes) -> int:
    """The image's longer side in pixels. Only the header is decoded."""
    return OpenedImage(content).side


class OpenedImage:
    """An image of which only the header has been read and checked."""

    def __init__(self, source: ImageInput, decoder_version: int = DECODER_VERSION) -> None:
        self._content = _content_of(source, decoder_version)
        self._tiff: TiffPage | None = None
        self._image: Image.Image | None = None
        """Pillow's image, unless the file is a TIFF that Pillow would get wrong."""
        self._samples: Samples | None = None
        if self._content.startswith(TIFF_SIGNATURES):
            with suppress(Exception):  # Pillow then says what is wrong with the header.
                self._tiff = TiffPage(self._content)

        if self._tiff and self._tiff.needs_tifffile and decoder_version > 1:
            size = self._tiff.size
        elif isinstance(source, Image.Image) and not self._content:
            self._image = source
            size = source.size
        else:
            self._image = self._read_header()
            size = self._image.size
        if self._content:
            check_size(size)
        self.side = max(size)
        self._is_deep_colour = bool(self._content) and formats.is_deep_colour(self._image)
        self.traits = self._find_traits()

    def pixels(self, preprocessing: Preprocessing) -> NDArray[np.uint8]:
        return np.asarray(self.resized(preprocessing))

    def resized(self, preprocessing: Preprocessing) -> Image.Image:
        size = (preprocessing.size, preprocessing.size)
        if self._content and self._image and self._image.format in ("JPEG", "MPO"):
            self._image.draft(None, size)  # A JPEG decodes faster at a reduced size.
        image = self.to_rgb(preprocessing.value_range)
        if image.size == size:
            return image
        return image.resize(size, Image.Resampling.BILINEAR, reducing_gap=3.0)

    def to_rgb(self, value_range: ValueRange | None) -> Image.Image:
        """Load the pixels, convert them to RGB, and apply the EXIF orientation."""
        if Traits.DEEP not in self.traits:
            value_range = None
        if value_range or not self._image:
            image = self.samples().to_image(value_range)
        else:
            image = self._load(self._image)
        transpose = _TRANSPOSE_BY_ORIENTATION.get(self._orientation())
        image = _to_rgb(image)
        if transpose is not None:
            image = image.transpose(transpose)
            for key in _METADATA_WITH_ORIENTATION:
                image.info.pop(key, None)  # Otherwise, decoding the result would rotate it again.
        return image

    def samples(self) -> Samples:
        """The values of a deep image, or of a TIFF that Pillow would get wrong."""
        if self._samples is None:
            with _reporting_damage():
                self._samples = self._read_samples()
        return self._samples

    def _read_samples(self) -> Samples:
        if not self._image:
            assert self._tiff
            return self._tiff.read_samples(max_pixels())
        if self._is_deep_colour:
            return formats.read_samples(self._content)
        return Samples(np.atleast_3d(np.asarray(self._load(self._image))))

    def _read_header(self) -> ImageFile.ImageFile:
        if not self._content:
            raise ImageError("empty file")
        try:
            return read_header(self._content)
        except ImageError as error:
            if self._tiff and "unknown pixel mode" in str(error):
                raise self._tiff.unsupported() from None
            raise

    def _load(self, image: Image.Image) -> Image.Image:
        with _reporting_damage():
            if self._tiff and getattr(image, "tile", None):
                # Pillow applies its own, lower pixel limit to a TIFF whose memory it must allocate.
                image.im = Image.new(image.mode, self._tiff.size).im
            image.load()
        return image

    def _find_traits(self) -> Traits:
        if self._tiff:
            traits = Traits.TIFF
            traits |= Traits.DEEP * self._tiff.is_deep
            traits |= Traits.MORE_PAGES * self._tiff.has_more_pages
            return traits | Traits.UNUSED_BANDS * self._tiff.has_unused_bands
        is_deep = self._is_deep_colour or (self._image and _is_deep_grey(self._image))
        return Traits.DEEP if is_deep else Traits(0)

    def _orientation(self) -> int:
        """Call this after loading: Pillow turns a TIFF upright itself, and then drops the tag."""
        if self._image:
            with suppress(Exception):  # The pixels can be used even if the metadata is damaged.
                return int(self._image.getexif().get(_EXIF_ORIENTATION_TAG, 1))
        elif self._tiff:
            return self._tiff.orientation
        return 1


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except (MemoryError, InputError):
        raise
    except Exception as error:  # Decoders raise many types of exception for a damaged file.
        formats.check_metadata_limit(error)
        raise ImageError(f"damaged or cut short ({error})") from None


def _content_of(source: ImageInput, decoder_version: int) -> bytes:
    """The file's bytes. Empty for a Pillow image that is to be used as it is."""
    if isinstance(source, bytes):
        return source
    if not isinstance(source, Image.Image):
        try:
            return Path(source).read_bytes()
        except OSError as error:
            raise ImageError(f"cannot read {os.fspath(source)}: {error.strerror}") from None
    # Loading would lose a deep image's low bytes. Until then, its file can still be read.
    stream = getattr(source, "fp", None)
    if decoder_version == 1 or source.format not in ("PNG", "PPM", "TIFF"):
        return b""
    if not stream or not getattr(source, "tile", None) or source.tell() > 0:
        return b""
    with _reporting_damage():
        stream.seek(0)
        return bytes(stream.read())


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _to_rgb(image: Image.Image) -> Image.Image:
    if _is_deep_grey(image):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    try:
        return image if image.mode == "RGB" else image.convert("RGB")
    except ValueError:
        raise ImageError(f"colour mode {image.mode} is not supported") from None


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Convert a greyscale image of 16-bit integers, or of floats from 0 to 1, without a range."""
    samples = np.asarray(image)
    is_float = image.mode == "F"
    max_value = 1 if is_float else 65535
    is_in_range = samples.min() >= 0 and samples.max() <= max_value  # False if there is a NaN.
    if not is_in_range:
        raise no_meaning_error(max_value)
    scaled = np.rint(samples * 255) if is_float else samples >> 8
    return Image.fromarray(scaled.astype(np.uint8))
