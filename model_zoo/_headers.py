"""Recognising an image's format by its content, and reading its header within the pixel limit."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from PIL import Image, ImageFile

from ._errors import ImageError, ImageLimitError, InputError

DEFAULT_MAX_PIXELS = 300_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF")
_COMMON_SIGNATURES = (b"\xff\xd8", b"\x89PNG", b"P6")
"""JPEG, PNG and PPM, which Pillow reads without loading all of its plugins."""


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


def read_header(content: bytes) -> ImageFile.ImageFile:
    """A Pillow image of which no pixels are decoded yet."""
    reason = "not an image (JPEG, PNG, WebP, TIFF, BMP, GIF, PPM, AVIF or HEIC)"
    # Image.open would refuse a 200-megapixel phone photo, and its limit is global to the process.
    for name, factory in _decoders_for(content):
        try:
            image: ImageFile.ImageFile = factory(io.BytesIO(content), "")
            return image
        except Exception as error:  # AVIF and HEIC share a signature, so try the next decoder.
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
