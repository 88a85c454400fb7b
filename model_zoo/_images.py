"""The image decoder. Training, evaluation, prediction and the served model all use this one."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from ._card import Preprocessing
from ._errors import InputError

ImageInput = str | os.PathLike[str] | bytes | Image.Image

DEFAULT_MAX_PIXELS = 300_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF")
_COMMON_SIGNATURES = (b"\xff\xd8", b"\x89PNG", b"P6")
"""JPEG, PNG and PPM, which Pillow reads without loading all of its plugins."""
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


class ImageError(InputError):
    """The file is damaged, or is not an image in a format that pixkiln reads."""


class ImageLimitError(ImageError):
    """The image is larger than a limit, which the user can raise."""


def read_image(path_or_bytes: str | os.PathLike[str] | bytes) -> Image.Image:
    """Decode an image, by its content, to upright 8-bit RGB. Raises ValueError with the reason.

    Transparency is composited on white, 16-bit samples keep their high byte, and an animation
    gives its first frame.
    """
    return _decode(_open(path_or_bytes))


def read_pixels(source: ImageInput, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """The whole image, resized to `size` x `size` x 3 whatever its aspect ratio."""
    return read_pixels_and_side(source, preprocessing)[0]


def read_pixels_and_side(
    source: ImageInput, preprocessing: Preprocessing
) -> tuple[NDArray[np.uint8], int]:
    """The result of `read_pixels`, and the longer side of the original image."""
    size = (preprocessing.size, preprocessing.size)
    image = source if isinstance(source, Image.Image) else _open(source)
    original_side = max(image.size)
    is_callers_image = image is source
    if not is_callers_image and image.format in ("JPEG", "MPO"):
        image.draft(None, size)  # A JPEG decodes faster at a reduced size.
    resized = _decode(image).resize(size, Image.Resampling.BILINEAR, reducing_gap=3.0)
    return np.asarray(resized), original_side


def longer_side(content: bytes) -> int:
    """The image's longer side in pixels. Only the header is decoded."""
    return max(_open(content).size)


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


def _decode(image: Image.Image) -> Image.Image:
    """Load the pixels, convert them to RGB, and apply the EXIF orientation."""
    try:
        image.load()
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise many types of exception for a damaged file.
        raise ImageError(f"damaged or cut short ({error})") from None
    transpose = _TRANSPOSE_BY_ORIENTATION.get(_orientation(image))
    image = _to_rgb(image)
    if transpose is not None:
        image = image.transpose(transpose)
        for key in _METADATA_WITH_ORIENTATION:
            image.info.pop(key, None)  # Otherwise, decoding the result would rotate it again.
    return image


def _read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ImageError(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def _open(source: str | os.PathLike[str] | bytes) -> ImageFile.ImageFile:
    """Read the header, and check the image's size. No pixels are decoded yet."""
    content = source if isinstance(source, bytes) else _read_file(source)
    if not content:
        raise ImageError("empty file")
    image = _read_header(content)
    limit = max_pixels()
    if image.width * image.height > limit:
        raise ImageLimitError(
            f"{image.width}x{image.height} is over the limit of {limit:,} pixels "
            "(PIXKILN_MAX_PIXELS)"
        )
    return image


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


def _read_header(content: bytes) -> ImageFile.ImageFile:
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


@cache
def _load_rare_decoders() -> None:
    Image.init()
    with suppress(ImportError):
        import pillow_heif  # It is optional on a node.

        pillow_heif.register_heif_opener()


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(_EXIF_ORIENTATION_TAG, 1))
    except Exception:  # The pixels can be used even if the metadata is damaged.
        return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    try:
        return image if image.mode == "RGB" else image.convert("RGB")
    except ValueError:
        raise ImageError(f"colour mode {image.mode} is not supported") from None


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Convert a greyscale image of 16-bit integers, or of floats from 0 to 1."""
    samples = np.asarray(image)
    is_float = image.mode == "F"
    max_value = 1 if is_float else 65535
    is_in_range = samples.min() >= 0 and samples.max() <= max_value  # False if there is a NaN.
    if not is_in_range:
        raise ImageError(f"samples outside 0 to {max_value} have no 8-bit meaning")
    scaled = np.rint(samples * 255) if is_float else samples >> 8
    return Image.fromarray(scaled.astype(np.uint8))
