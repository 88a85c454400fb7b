"""Fashion-MNIST, which is published as four gzipped IDX files."""

import gzip
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._datasets.sources.official.arrays import as_members
from pixkiln.tasks._storage.archives import Member

FASHION_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def fashion_images(paths: Sequence[Path]) -> Iterator[Member]:
    """`paths` are the four files, in the order of `FASHION_FILES`."""
    train_images, train_labels, test_images, test_labels = paths
    yield from _read_split("train", train_images, train_labels)
    yield from _read_split("test", test_images, test_labels)


def _read_split(split: str, images: Path, labels: Path) -> Iterator[Member]:
    return as_members(split, split, _read_idx(images), _read_idx(labels).tolist(), _CLASSES)


def _read_idx(path: Path) -> NDArray[np.uint8]:
    """An IDX file has a 4-byte header, a big-endian size for each dimension, and the values."""
    try:
        content = gzip.decompress(path.read_bytes())
        dimensions = content[3]
        shape = struct.unpack_from(f">{dimensions}I", content, 4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is not a gzipped IDX file ({error}).") from None
