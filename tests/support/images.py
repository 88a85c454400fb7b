"""Small generated images, and the path of the real test data."""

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
    """A PNG file of noise around a colour. Each seed gives a different one."""
    centre = _COLOURS.get(colour, (128, 128, 128))
    rng = np.random.default_rng([seed, *colour.encode()])
    noise = rng.normal(centre, 25, (side, side, 3))
    return encode(Image.fromarray(noise.clip(0, 255).astype(np.uint8)))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def colours(classes=("red", "blue"), each=30, prefix="", first=0, side=16):
    """A dataset with a folder for each colour, as file contents by name."""
    files = {}
    for colour in classes:
        for number in range(first, first + each):
            files[f"{prefix}{colour}/{number}.png"] = picture(number, colour, side)
    return files


def deep_images(each=12, prefix="", first=0):
    """Like `colours`, from a 10-bit camera that saves 16-bit files. The values are 100 to 900."""
    files = {}
    for name, lowest in (("dark", 100), ("bright", 700)):
        for number in range(first, first + each):
            rng = np.random.default_rng([number, lowest])
            samples = rng.integers(lowest, lowest + 201, (16, 16), np.uint16)
            files[f"{prefix}{name}/{number}.png"] = encode(Image.fromarray(samples))
    return files


@cache
def digits():
    """scikit-learn's digits, as pairs of a class and a PNG file."""
    from sklearn.datasets import load_digits  # Imports scikit-learn.

    data = load_digits()
    files = (encode(Image.fromarray((pixels * 15).astype(np.uint8))) for pixels in data.images)
    return [(str(label), file) for label, file in zip(data.target, files, strict=True)]
