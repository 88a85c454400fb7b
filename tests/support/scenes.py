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
