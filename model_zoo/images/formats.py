"""Recognising an image's format, and reading the files that Pillow refuses or misreads.

Their tags are read with Pillow, and their samples with tifffile, which is optional on a node.
"""

import io
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageFile, PngImagePlugin
from PIL import TiffImagePlugin as tiff

from ..errors import ImageError, ImageLimitError, InputError
from .samples import Samples

DEFAULT_MAX_PIXELS = 300_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF")
_COMMON_SIGNATURES = (b"\xff\xd8", b"\x89PNG", b"P6")
"""JPEG, PNG and PPM, which Pillow reads without loading all of its plugins."""

_MAX_PNG_METADATA_MB = 64
# Pillow allows that much text in all, but only 1 MB in one chunk, which an editor's history or a
# colour profile can exceed. The limit is global to the process, so it is never lowered.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MAX_PNG_METADATA_MB * 2**20)

_LOW_BYTE_MODES = {
    "RGB;16B": ("RGB;16L", [0, 1, 2]),
    "RGBA;16B": ("RGBA;16L", [0, 1, 2, 3]),
    "LA;16B": ("RGBA", [1, 1, 1, 3]),
}
"""For each raw mode with which Pillow reads a PNG's high bytes: one that gives the low bytes, and
the channels in which they arrive."""

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2
_UNSIGNED = 1
_PLANAR = 2
_SUBFILE_TYPE_TAG = 254
_OVERVIEW_OR_MASK = 0b101
_ORIENTATION_TAG = 274
_GDAL_NO_DATA_TAG = 42113
_MAX_SAMPLES_PER_PIXEL = 4
"""An image of more bands must have fewer pixels than the limit, so that its memory is no more."""


def looks_like_image(first_bytes: bytes) -> bool:
    # The signatures of BMP and PPM are so short that plain text can start with them.
    return any(name not in ("BMP", "PPM") for name, _ in _decoders_for(first_bytes))


def max_pixels() -> int:
    """The limit on one image. A bad value raises no ImageError, since no image is at fault."""
    text = os.environ.get("PIXKILN_MAX_PIXELS", "").strip()
    if not text:
        return DEFAULT_MAX_PIXELS
    with suppress(ValueError):
        limit = float(text)
        if 1 <= limit < math.inf:
            return int(limit)
    raise InputError(
        f'PIXKILN_MAX_PIXELS is "{text}". Set it to a number of pixels, such as 1e9, or unset it.'
    )


def check_size(size: tuple[int, int]) -> None:
    width, height = size
    limit = max_pixels()
    if width * height > limit:
        raise ImageLimitError(
            f"{width}x{height} is over the limit of {limit:,} pixels (PIXKILN_MAX_PIXELS)"
        )


def check_metadata_limit(error: Exception) -> None:
    """Pillow has no error class for this, and gives the name of its limit."""
    if "MAX_TEXT_" in str(error):
        raise ImageError(
            f"its metadata is over the limit of {_MAX_PNG_METADATA_MB} MB; save it without metadata"
        ) from None


def read_header(content: bytes) -> ImageFile.ImageFile:
    """A Pillow image of which no pixels are decoded yet."""
    reason = "not an image (JPEG, PNG, WebP, TIFF, BMP, GIF, PPM, AVIF or HEIC)"
    # Image.open would refuse a 200-megapixel phone photo, and its limit is global to the process.
    for name, factory in _decoders_for(content):
        try:
            image: ImageFile.ImageFile = factory(io.BytesIO(content), "")
            return image
        except Exception as error:  # AVIF and HEIC share a signature, so try the next decoder.
            check_metadata_limit(error)
            reason = f"damaged {name} header ({error})"
    if content[4:8] == b"ftyp" and "HEIF" not in Image.OPEN:
        reason = "reading HEIC needs the pillow-heif package"
    raise ImageError(reason)


def _decoders_for(content: bytes) -> Iterator[tuple[str, Any]]:
    """The name and Pillow's decoder of each supported format whose signature `content` has."""
    Image.preinit()
    if not content.startswith(_COMMON_SIGNATURES):
        _load_rare_decoders()
    if len(content) < 8:
        return
    for name in _FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        # `accepts` returns a message for a format that this build of Pillow cannot decode.
        if accepts and accepts(content[:16]) is True:
            yield name, factory


@cache
def _load_rare_decoders() -> None:
    Image.init()
    with suppress(ImportError):
        import pillow_heif  # It is optional on a node.

        pillow_heif.register_heif_opener()


def is_deep_colour(image: Any) -> bool:
    """`image` is a Pillow image that is not loaded yet, or None."""
    if not image or not image.tile:
        return False
    tile = image.tile[0]
    if image.format == "PPM":  # With a lower maximum in its header, Pillow scales it correctly.
        return bool(tile.codec_name == "ppm" and tile.args == ("RGB", 65535))
    return bool(image.format == "PNG" and tile.args in _LOW_BYTE_MODES)


def read_samples(content: bytes) -> Samples:
    image = read_header(content)
    tile = image.tile[0]
    if image.format == "PPM":
        values = np.frombuffer(content, ">u2", 3 * image.width * image.height, tile.offset)
        return Samples(values.reshape(image.height, image.width, 3))

    low_mode, channels = _LOW_BYTE_MODES[str(tile.args)]
    low_image = read_header(content)
    low_image.tile = [tile._replace(args=low_mode)]
    bands = np.asarray(image, np.uint16) << 8 | np.asarray(low_image)[..., channels]
    return Samples(bands[..., :3], alpha=bands[..., 3] if image.mode == "RGBA" else None)


class TiffPage:
    """The first page of a TIFF file. Only its tags are read, until `read_samples` is called."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._tags = tags = _read_tags(content)
        self.size = int(tags[tiff.IMAGEWIDTH]), int(tags[tiff.IMAGELENGTH])
        self.orientation = self._first(_ORIENTATION_TAG, 1)
        self._bits = self._first(tiff.BITSPERSAMPLE, 1)
        self._bands = self._first(tiff.SAMPLESPERPIXEL, 1)
        self._photometric = self._first(tiff.PHOTOMETRIC_INTERPRETATION, _BLACK_IS_ZERO)
        self._extra = self._first(tiff.EXTRASAMPLES, 0)
        self._is_unsigned = self._first(tiff.SAMPLEFORMAT, _UNSIGNED) == _UNSIGNED

        # Pillow is left to read palettes, CMYK, YCbCr and samples smaller than a byte.
        self._is_plain = self._photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
        self._is_plain &= self._bits >= 8
        self.is_deep = self._is_plain and (self._bits > 8 or not self._is_unsigned)
        has_alpha = self._extra in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA)
        # GDAL saves several bands as "grey, with extra samples".
        is_colour = self._photometric == _RGB or (self._bands >= 3 and not has_alpha)
        self._colour_bands = 3 if is_colour else 1
        self._has_alpha = has_alpha and self._bands > self._colour_bands
        self.has_unused_bands = self._is_plain and self._bands > self._colour_bands + has_alpha

    @property
    def has_more_pages(self) -> bool:
        """A smaller copy of the image, or its mask, is not another page."""
        with suppress(Exception):  # The first page can be used even if the next is damaged.
            if self._tags.next:
                next_tags = _read_tags(self._content, self._tags.next)
                return not next_tags.get(_SUBFILE_TYPE_TAG, 0) & _OVERVIEW_OR_MASK
        return False

    @property
    def needs_tifffile(self) -> bool:
        if not self._is_plain:
            return False
        is_grey = self._photometric == _BLACK_IS_ZERO and self._bands == 1 + self._has_alpha
        is_rgb = self._photometric == _RGB and self._bands == 3 + self._has_alpha
        if self.is_deep:
            is_usual = is_grey and self._bands == 1 and self._bits == 16 and self._is_unsigned
            is_usual &= _GDAL_NO_DATA_TAG not in self._tags
        else:
            is_usual = is_grey or is_rgb or self._bands == 1
        return (
            not is_usual
            or self._first(tiff.PLANAR_CONFIGURATION, 1) == _PLANAR
            or self._first(tiff.COMPRESSION, 1) not in tiff.COMPRESSION_INFO
            or self._content.startswith(b"MM\0+")
        )

    def unsupported(self) -> ImageError:
        return ImageError(
            f"this kind of TIFF is not supported: {self._bands} band(s) of {self._bits} bits, "
            f"with photometric interpretation {self._photometric}"
        )

    def read_samples(self, max_pixels: int) -> Samples:
        bands = self._read_bands(_MAX_SAMPLES_PER_PIXEL * max_pixels)
        if bands.dtype.kind not in "uif" or bands.shape[2] != self._bands or not bands.size:
            raise self.unsupported()
        colour = bands[..., : self._colour_bands]
        no_data = self._no_data() if self.is_deep else None
        if self._photometric == _WHITE_IS_ZERO:
            white = self._white(colour.dtype.kind)
            colour = white - colour
            no_data = None if no_data is None else white - no_data
        return Samples(
            colour,
            alpha=bands[..., self._colour_bands] if self._has_alpha else None,
            is_premultiplied=self._extra == _PREMULTIPLIED_ALPHA,
            bits=min(self._bits, 16),
            no_data=no_data,
        )

    def _read_bands(self, max_samples: int) -> Any:
        """Height x width x bands."""
        try:
            import tifffile
        except ImportError:
            raise ImageError("this TIFF needs the packages tifffile and imagecodecs") from None
        with tifffile.TiffFile(io.BytesIO(self._content)) as file:
            page = file.pages.first
            if max(page.size, np.prod(page.chunks, dtype=float)) > max_samples:
                raise ImageLimitError(
                    f"its {self._bands} band(s) are over the limit of {max_samples:,} samples "
                    "(four times PIXKILN_MAX_PIXELS)"
                )
            pieces = zip(page.dataoffsets, page.databytecounts, strict=True)
            if any(offset + length > len(self._content) for offset, length in pieces):
                raise EOFError("the file ends within its pixels")
            # The axes are: planar bands, depth, height, width, interleaved bands.
            first_slice = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        return np.moveaxis(first_slice, 0, 2).reshape(*first_slice.shape[1:3], -1)

    def _white(self, kind: str) -> int:
        """The value from which a white-is-zero sample is subtracted."""
        return {"f": 1, "i": -1, "u": int(2**self._bits - 1)}[kind]

    def _no_data(self) -> float | None:
        with suppress(KeyError, ValueError, TypeError):
            return float(self._tags[_GDAL_NO_DATA_TAG])
        return None

    def _first(self, tag: int, default: int) -> int:
        """A tag may have one value, or one for each band."""
        value = self._tags.get(tag, default)
        return int(value[0] if isinstance(value, tuple) else value)


def _read_tags(content: bytes, offset: int | None = None) -> tiff.ImageFileDirectory_v2:
    # Pillow recognises BigTIFF only by its little-endian signature.
    header = b"II+\0" + content[4:16] if b"+" in content[2:4] else content[:8]
    tags = tiff.ImageFileDirectory_v2(header, prefix=content[:2])
    stream = io.BytesIO(content)
    stream.seek(offset or tags.next)
    tags.load(stream)
    return tags
