"""Finding resized and recompressed copies of an image, by its pixels.

Locality-sensitive hashing of tiny thumbnails gives each image a few candidates, so the time grows
with the number of images, and not with its square. Larger thumbnails then confirm each pair.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pixkiln.model_zoo._packs import PackedImages
from pixkiln.tasks._datasets.components import connected_groups
from pixkiln.tasks._system.progress import progress

VERSION = 1
"""Results are cached, so increase this whenever they could change."""

_SIGNATURE_SIDE = 4
_HASH_TABLES = 8
_HASH_BITS = 32
_NEIGHBOURS_IN_TABLE = 3
_CANDIDATES_PER_IMAGE = 3
_CHUNK_BYTES = 2**24

# These are in grey levels from 0 to 255, as a root mean square.
_MAX_SIGNATURE_DISTANCE = 5.0
_MAX_BRIGHTNESS_CHANGE = 12.0
_TOLERANCE = 1.5
_MIN_DETAIL = 1.0

_TOLERANCE_OF_CONTRAST = 0.06
"""Resizing disturbs an image of high contrast more than `_TOLERANCE` allows."""
_MAX_PEAK_IN_TOLERANCES = 6
"""A larger difference in one place is content, such as a defect on two otherwise equal parts."""
_MIN_DETAIL_CORRELATION = 0.4
_MIN_COARSE_SIDE = 8
_MAX_COARSE_SIDE = 16
_FINE_PER_COARSE = 4

Pairs = NDArray[np.int64]
"""Two indices in each row."""


def near_duplicate_groups(images: PackedImages, side: int) -> NDArray[np.int64]:
    """For each image, the index of the first in its group. `side` is the originals' size."""
    if len(images) < 2:
        return np.arange(len(images))
    pairs = _candidates(_signatures(images))
    coarse_side = min(side, images.size) // _FINE_PER_COARSE
    coarse_side = min(max(coarse_side, _MIN_COARSE_SIDE), _MAX_COARSE_SIDE)
    confirmed = []
    with progress("Confirming near-duplicates", len(pairs), "pairs") as report:
        for done, pair in enumerate(pairs):
            report(done)
            first, second = (Image.fromarray(image).convert("L") for image in images.take(pair))
            if _are_copies(first, second, coarse_side):
                confirmed.append(pair)
    return connected_groups(len(images), confirmed)


def _signatures(images: PackedImages) -> NDArray[np.float32]:
    """Each image's mean colours on a small grid, less its mean brightness."""
    size = images.size
    edges = np.arange(_SIGNATURE_SIDE + 1) * size // _SIGNATURE_SIDE
    cell_of_column = np.searchsorted(edges, np.arange(size), side="right") - 1
    column_means = np.eye(_SIGNATURE_SIDE)[cell_of_column] / np.diff(edges)
    averaging = np.kron(column_means, np.eye(3)).astype(np.float32)

    chunk_images = max(1, _CHUNK_BYTES // (3 * size**2))
    parts = []
    with progress("Looking for near-duplicates", len(images), "images") as report:
        for start in range(0, len(images), chunk_images):
            report(start)
            pixels = images.take(np.arange(start, min(start + chunk_images, len(images))))
            rows = pixels.reshape(len(pixels), size, -1)
            bands = [rows[:, top:end].mean(1, dtype=np.float32) for top, end in pairwise(edges)]
            parts.append(np.hstack([band @ averaging for band in bands]))
    signatures: NDArray[np.float32] = np.concatenate(parts)
    signatures -= signatures.mean(1, keepdims=True)
    return signatures


def _candidates(signatures: NDArray[np.float32]) -> Pairs:
    """Each image's nearest few among its neighbours in the tables, which are sorted by hash."""
    rng = np.random.default_rng(0)
    # In a dataset of similar images, all would otherwise get the same hash.
    centred = signatures - signatures.mean(0)
    max_square = _MAX_SIGNATURE_DISTANCE**2 * signatures.shape[1]
    found = []
    squares = []
    for _ in range(_HASH_TABLES):
        planes = rng.standard_normal((signatures.shape[1], _HASH_BITS), np.float32)
        hashes = np.packbits(centred @ planes > 0, axis=1).view(">u4").ravel()
        order = np.argsort(hashes, kind="stable")
        in_order = centred[order]
        for step in range(1, _NEIGHBOURS_IN_TABLE + 1):
            differences = in_order[step:] - in_order[:-step]
            square = np.einsum("ij,ij->i", differences, differences)
            near = np.flatnonzero(square <= max_square)
            found.append(np.stack([order[near], order[near + step]], axis=1))
            squares.append(square[near])
    return _nearest_for_each_image(np.concatenate(found), np.concatenate(squares), len(signatures))


def _nearest_for_each_image(pairs: Pairs, distances: NDArray[np.float32], count: int) -> Pairs:
    both_ways = np.concatenate([pairs, pairs[:, ::-1]])
    keys, positions = np.unique(both_ways @ (count, 1), return_index=True)
    order = np.lexsort((np.tile(distances, 2)[positions], keys // count))
    images, others = np.divmod(keys[order], count)
    ranks = np.arange(len(images)) - np.searchsorted(images, images)
    nearest = np.stack([images, others], axis=1)[ranks < _CANDIDATES_PER_IMAGE]
    return np.unique(np.sort(nearest, axis=1), axis=0)


def _are_copies(first: Image.Image, second: Image.Image, coarse_side: int) -> bool:
    coarse = [_thumbnail(image, coarse_side) for image in (first, second)]
    difference = coarse[0] - coarse[1]
    brightness_change = difference.mean()
    tolerance = max(_TOLERANCE, _TOLERANCE_OF_CONTRAST * coarse[0].std())
    if abs(brightness_change) > _MAX_BRIGHTNESS_CHANGE or difference.std() > tolerance:
        return False
    if np.abs(difference - brightness_change).max() > _MAX_PEAK_IN_TOLERANCES * tolerance:
        return False

    # Two patches of one fabric are alike from afar, but their grain differs.
    details = [_detail(image, coarse_side) for image in (first, second)]
    strengths = [detail.std() for detail in details]
    if min(strengths) < _MIN_DETAIL:
        return bool(max(strengths) < 2 * _MIN_DETAIL)
    correlation = (details[0] * details[1]).mean() / (strengths[0] * strengths[1])
    return bool(correlation >= _MIN_DETAIL_CORRELATION)


def _thumbnail(image: Image.Image, side: int) -> NDArray[np.float32]:
    return np.asarray(image.resize((side, side), Image.Resampling.BOX), np.float32)


def _detail(image: Image.Image, coarse_side: int) -> NDArray[np.float32]:
    """What a finer thumbnail shows, and the coarse one does not."""
    fine = _thumbnail(image, _FINE_PER_COARSE * coarse_side)
    cells = fine.reshape(coarse_side, _FINE_PER_COARSE, coarse_side, _FINE_PER_COARSE)
    detail: NDArray[np.float32] = cells - cells.mean((1, 3), keepdims=True)
    return detail
