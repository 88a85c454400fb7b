"""Whether a dataset's images could as well be mirrored or turned, as cells can and letters cannot.

Each image looks for its nearest neighbour among the others of its class, and among their mirrored
or turned copies. If the class has no usual orientation, a copy is nearer half of the time.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.prepared import Dataset

_SPLITS = ("train", "val")
_SAMPLE_IMAGES = 1000
_SIDE = 16
_MIN_MIRRORED_SHARE = 0.35
_MIN_TURNED_SHARE = 0.4


class Symmetry(NamedTuple):
    mirror: bool
    turn: bool


def find_symmetry(data: Dataset) -> Symmetry:
    images = prepared.split_images(data, *_SPLITS)
    # Images are in the order of their digests, so the first ones are a random sample.
    chosen = np.arange(min(len(images), _SAMPLE_IMAGES))
    small = np.stack([_thumbnail(images.take(np.array([index]))[0]) for index in chosen])
    labels, groups = images.labels[chosen], prepared.split_groups(data, *_SPLITS)[chosen]
    is_pair = (labels[:, None] == labels) & (groups[:, None] != groups)

    def nearest(others: NDArray[np.float32]) -> NDArray[np.float32]:
        similarities = small.reshape(len(small), -1) @ others.reshape(len(small), -1).T
        best: NDArray[np.float32] = np.where(is_pair, similarities, -1).max(1)[is_pair.any(1)]
        return best

    def share_nearer(copies: NDArray[np.float32]) -> float:
        """A tie counts half. Without any pair there is no evidence."""
        signs = np.sign((nearest(copies) - nearest(small)).round(4))
        return float((signs + 1).sum() / 2 / max(1, len(signs)))

    mirror = share_nearer(small[:, :, ::-1]) >= _MIN_MIRRORED_SHARE
    turn = mirror and share_nearer(np.rot90(small, axes=(1, 2))) >= _MIN_TURNED_SHARE
    return Symmetry(mirror, turn)


def _thumbnail(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Without its mean colour, and with a length of 1."""
    resized = Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    values: NDArray[np.float32] = np.array(resized, np.float32)
    values -= values.mean((0, 1))
    values /= max(float(np.linalg.norm(values)), 1e-6)
    return values
