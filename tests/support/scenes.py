"""Generated pictures that are smooth like photos, so that they survive resizing and JPEG."""

import io

import numpy as np
from PIL import Image

from tests.support.images import encode

_TINTS = {"red": (70, 0, 0), "green": (0, 70, 0), "blue": (0, 0, 70)}


def scene(seed, colour=None, side=96):
    """A PNG file of random blobs, with a tint. Each seed and colour gives a different one."""
    rng = np.random.default_rng([seed, *(colour or "").encode()])
    blobs = rng.integers(20, 180, (8, 8, 1)) + _TINTS.get(colour, (0, 0, 0))
    image = Image.fromarray(blobs.astype(np.uint8))
    return encode(image.resize((side, side), Image.Resampling.BICUBIC))


def smaller_copy(content, scale=0.6, quality=70):
    image = Image.open(io.BytesIO(content)).convert("RGB")
    size = (round(image.width * scale), round(image.height * scale))
    return encode(image.resize(size), "JPEG", quality=quality)


def landscape(seed, colour=None, size=(96, 96)):
    """Like `scene`, with the grain of a photo, as an array of any width and height."""
    rng = np.random.default_rng([seed, *(colour or "").encode()])
    pixels = np.full((*size[::-1], 3), 90.0) + _TINTS.get(colour, (0, 0, 0))
    for blob_side, contrast in ((24, 25), (8, 12), (3, 6)):
        blobs = rng.normal(0, contrast, (size[1] // blob_side, size[0] // blob_side))
        layer = Image.fromarray(blobs.astype(np.float32)).resize(size, Image.Resampling.BICUBIC)
        pixels += np.asarray(layer)[..., None]
    return pixels


def as_jpeg(pixels):
    return encode(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), "JPEG", quality=90)


def shot(pixels, rng):
    """One frame of a burst: a random 94% of the picture, up to 5% brighter or darker."""
    height, width = (round(0.94 * side) for side in pixels.shape[:2])
    top, left = rng.integers(0, (len(pixels) - height + 1, pixels.shape[1] - width + 1))
    return as_jpeg(pixels[top : top + height, left : left + width] * rng.uniform(0.95, 1.05))
