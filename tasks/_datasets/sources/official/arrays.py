"""Turning an array of images into archive members."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pixkiln.tasks._storage.archives import Member


def as_members(
    folder: str, stem: str, pixels: NDArray[np.uint8], labels: Sequence[int], classes: Sequence[str]
) -> Iterator[Member]:
    """Yield each image as `folder/class/stem-00000.ppm`. `pixels` is NHWC, or NHW for grayscale.

    A PPM file is a short header and the raw pixels, so it is lossless and needs no encoder.
    """
    if pixels.ndim == 3:
        pixels = pixels[..., None].repeat(3, axis=3)
    height, width = pixels.shape[1:3]
    header = f"P6 {width} {height} 255\n".encode()
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        class_name = classes[label]
        name = f"{folder}/{class_name.replace('/', '-')}/{stem}-{index:05}.ppm"
        yield Member(name, header + image.tobytes(), class_name)
