"""The one decoder. Training, evaluation, prediction and the served model all read through it."""

import io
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
_ORIENTATION_TAG = 0x0112
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageError(InputError):
    """These bytes are not a whole image that pixkiln reads."""


class ImageLimitError(ImageError):
    """The image is larger than a limit that can be raised."""


def read_image(path_or_bytes: str | os.PathLike[str] | bytes) -> Image.Image:
    """Decode an image, by its content, to upright 8-bit RGB. Raises ValueError with the reason.

    Transparency is composited on white, 16-bit samples keep their high byte, and an animation
    gives its first frame.
    """
    return _decode(_open(path_or_bytes))


def read_pixels(source: ImageInput, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """The whole image, squeezed to `size` x `size` x 3."""
    return read_pixels_and_side(source, preprocessing)[0]


def read_pixels_and_side(
    source: ImageInput, preprocessing: Preprocessing
) -> tuple[NDArray[np.uint8], int]:
    size = preprocessing.size
    image = source if isinstance(source, Image.Image) else _open(source)
    side = max(image.size)
    if image is not source and image.format in ("JPEG", "MPO"):
        image.draft(None, (size, size))  # The JPEG decoder can skip detail by itself.
    small = _decode(image).resize((size, size), Image.Resampling.BILINEAR, reducing_gap=3.0)
    return np.asarray(small), side


def longer_side(content: bytes) -> int:
    """Read from the header alone."""
    return max(_open(content).size)


def looks_like_image(first_bytes: bytes) -> bool:
    # The signatures of BMP and PPM are so short that plain text can start with them.
    return any(name not in ("BMP", "PPM") for name, _ in _decoders_for(first_bytes))


def _decode(image: Image.Image) -> Image.Image:
    try:
        image.load()
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise many kinds on damaged files.
        raise ImageError(f"damaged or cut short ({error})") from None
    turn = _TO_UPRIGHT.get(_orientation(image))
    image = _to_rgb(image)
    if turn is not None:
        image = image.transpose(turn)
        for stale in ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"):
            image.info.pop(stale, None)  # Else a second reading would turn it again.
    return image


def _read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ImageError(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def _open(source: str | os.PathLike[str] | bytes) -> ImageFile.ImageFile:
    content = source if isinstance(source, bytes) else _read_file(source)
    if not content:
        raise ImageError("empty file")
    image = _identify(content)
    limit = int(os.environ.get("PIXKILN_MAX_PIXELS", DEFAULT_MAX_PIXELS))
    if image.width * image.height > limit:
        raise ImageLimitError(
            f"{image.width}x{image.height} is over the limit of {limit:,} pixels "
            "(PIXKILN_MAX_PIXELS)"
        )
    return image


def _decoders_for(content: bytes) -> Iterator[tuple[str, Any]]:
    Image.preinit()
    if not content.startswith((b"\xff\xd8", b"\x89PNG", b"P6")):
        _load_rare_decoders()
    for name in _FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        if len(content) >= 8 and accepts and accepts(content[:16]) is True:
            yield name, factory


def _identify(content: bytes) -> ImageFile.ImageFile:
    reason = "not an image (JPEG, PNG, WebP, TIFF, BMP, GIF, PPM, AVIF or HEIC)"
    # Image.open would refuse a 200-megapixel phone photo, by a limit that is global to the process.
    for name, factory in _decoders_for(content):
        try:
            image: ImageFile.ImageFile = factory(io.BytesIO(content), "")
            return image
        except Exception as error:  # AVIF and HEIC share a signature, so try the next.
            reason = f"damaged {name} header ({error})"
    if content[4:8] == b"ftyp" and "HEIF" not in Image.OPEN:
        reason = "reading HEIC needs the pillow-heif package"
    raise ImageError(reason)


@cache
def _load_rare_decoders() -> None:
    Image.init()
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:  # Broken metadata does not spoil the pixels.
        return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        samples = np.asarray(image)
        top = 1 if image.mode == "F" else 65535
        if not (samples.min() >= 0 and samples.max() <= top):
            raise ImageError(f"samples outside 0 to {top} have no 8-bit meaning")
        scaled = np.rint(samples * 255) if image.mode == "F" else samples >> 8
        image = Image.fromarray(scaled.astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    try:
        return image if image.mode == "RGB" else image.convert("RGB")
    except ValueError:
        raise ImageError(f"colour mode {image.mode} is not supported") from None
