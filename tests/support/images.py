"""Small pictures made on the spot, and the real data where it is at hand."""

import io
import os
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

REAL_DATA = Path(os.environ.get("PIXKILN_TEST_DATA") or Path(__file__).parents[3] / "shared/data")
_COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def encode(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def picture(seed, colour="red", side=16):
    """Noise around a colour, different for each seed."""
    centre = _COLOURS.get(colour, (128, 128, 128))
    noise = np.random.default_rng([seed, *colour.encode()]).normal(centre, 25, (side, side, 3))
    return encode(Image.fromarray(noise.clip(0, 255).astype(np.uint8)))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def colours(classes=("red", "blue"), each=30, prefix="", first=0, side=16):
    numbers = range(first, first + each)
    return {f"{prefix}{c}/{n}.png": picture(n, c, side) for c in classes for n in numbers}


@cache
def digits():
    """scikit-learn's digits, as pairs of a class and a PNG file."""
    from sklearn.datasets import load_digits

    data = load_digits()
    pictures = (Image.fromarray((pixels * 15).astype(np.uint8)) for pixels in data.images)
    return [(str(label), encode(p)) for label, p in zip(data.target, pictures, strict=True)]
