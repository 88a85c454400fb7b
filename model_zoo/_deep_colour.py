"""16-bit colour in PNG and PPM files, of which Pillow by itself keeps only 8 bits."""

from typing import Any

import numpy as np

from ._headers import read_header
from ._samples import Samples

_LOW_BYTE_MODES = {
    "RGB;16B": ("RGB;16L", [0, 1, 2]),
    "RGBA;16B": ("RGBA;16L", [0, 1, 2, 3]),
    "LA;16B": ("RGBA", [1, 1, 1, 3]),
}
"""For each raw mode with which Pillow reads a PNG's high bytes: one that gives the low bytes, and
the channels in which they arrive."""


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
