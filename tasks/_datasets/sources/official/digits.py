"""The 8x8 handwritten digits that come with scikit-learn."""

from collections.abc import Iterator

import numpy as np

from pixkiln.tasks._datasets.sources.official.arrays import as_members
from pixkiln.tasks._storage.archives import Member

_MAX_VALUE = 16


def digit_images() -> Iterator[Member]:
    from sklearn.datasets import load_digits  # Imports scikit-learn.

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / _MAX_VALUE)).astype(np.uint8)
    yield from as_members("digits", "digit", pixels, digits.target.tolist(), "0123456789")
