"""Finding near-duplicates: resized copies, the shots of a burst, and the frames of a video.

Features that tolerate a shift give each image a few candidates, through random projection trees,
so no image is compared with all others. `matching` then confirms each pair on its pixels. Last,
the labels show whether the matches are really distinct photos of identical parts.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.images.packs import PackedImages
from pixkiln.tasks.data import matching
from pixkiln.tasks.data.matching import NO_WARP, Pictures, shrink
from pixkiln.tasks.data.splits import connected_groups
from pixkiln.tasks.runtime.progress import progress

SEARCH_VERSION = 2
"""Results are cached, so increase this whenever they could change."""

_BATCH_PIXELS = 2**19
_THUMBNAIL_SIDE = 16

_TREES = 5
_LEAF_SIZE = 256
_MAX_FEATURE_DISTANCE = 0.6
_CANDIDATES_IN_SMALL_DATASET = 20_000
_MAX_CANDIDATES_PER_IMAGE = 16
_CANDIDATES_IN_LATER_ROUNDS = 3
_MAX_ROUNDS = 12

_MIN_THUMBNAIL_CORRELATION = 0.9
_MAX_WARP = np.array([0.25, 0.25, 0.5])
"""How far an alignment may scale or turn a picture, and shift it. Its side is 2."""
_MAX_WARP_IN_PLACE = 0.04
_MIN_SIDE = 24
"""A smaller picture has too little grain to be recognised by, and can only be a copy."""
_SIDE = 64
_FINE_SIDE = 128
_MIN_GRAIN_BY_SIDE = ((32, 64), (0.7, 0.35))
"""In a small picture, less of the grain is particular to the scene."""

# How often matches join two classes, against how often random pairs do.
_CROSS_CLASS_FOR_A_CLOSER_LOOK = 0.03
_CROSS_CLASS_OF_IDENTICAL_PARTS = 0.3

_MIXED_SHARE_OF_IDENTICAL_PARTS = 0.15
_CLASS_SHARE_OF_IDENTICAL_PARTS = 0.75
_MIN_IDENTICAL_PARTS = 16

Numbers = NDArray[np.int64]
Pairs = NDArray[np.int64]
"""Two indices in each row."""
Flags = NDArray[np.bool_]
_MATCH = np.dtype([("pair", "i8", 2), ("is_copy", "?"), ("warp", "f4", (2, 3))])
Matches = NDArray[Any]
"""Records of `_MATCH`."""


class Found(NamedTuple):
    groups: Numbers
    """For each image, the index of the first in its group."""
    look_alikes: Flags
    """The images that were taken for identical parts, though they could be frames of one video."""


def find_near_duplicates(images: PackedImages, sides: Numbers) -> Found:
    """`sides` has the longer side of each original. The images' labels are only compared."""
    if len(images) < 2:
        return Found(np.arange(len(images)), np.zeros(len(images), bool))
    search = _Search(images, int(np.median(sides)))
    matches = search.find_matches()
    labels = images.labels
    first, second = matches["pair"].T
    is_resized = matches["is_copy"] & (sides[first] != sides[second])
    resized, matches = matches[is_resized], matches[~is_resized]

    shots = matches[~matches["is_copy"]]
    if (
        _joins_classes(shots, labels, _CROSS_CLASS_FOR_A_CLOSER_LOOK)
        or _look_alikes(matches, labels).any()
    ):
        matches = search.confirm_finely(matches)
    look_alikes = _look_alikes(matches, labels)

    # Parts in a fixture match in place, and those may differ in class while bursts do not.
    shots = matches[~matches["is_copy"]]
    is_in_place = np.abs(shots["warp"] - NO_WARP).max((1, 2)) <= _MAX_WARP_IN_PLACE
    in_place, shifted = shots[is_in_place], shots[~is_in_place]
    kept = [matches[matches["is_copy"]]]
    if not _joins_classes(in_place, labels, _CROSS_CLASS_OF_IDENTICAL_PARTS):
        kept.append(in_place)
    if search.has_fine_detail or not _joins_classes(
        shifted, labels, _CROSS_CLASS_OF_IDENTICAL_PARTS
    ):
        kept.append(shifted)
    pairs = np.concatenate(kept)["pair"]
    pairs = np.concatenate([pairs[~look_alikes[pairs[:, 0]]], resized["pair"]])
    return Found(connected_groups(len(images), pairs.tolist()), look_alikes)


def _joins_classes(matches: Matches, labels: Numbers, share: float) -> bool:
    """Whether more matches join two classes than a few wrong labels would explain."""
    first, second = labels[matches["pair"].T]
    by_chance = 1 - ((np.bincount(labels) / len(labels)) ** 2).sum()
    return bool((first != second).sum() >= max(2, share * by_chance * len(matches)))


def _look_alikes(matches: Matches, labels: Numbers) -> Flags:
    """The images in large groups that hold nearly all of a class, or that mix classes."""
    groups = connected_groups(len(labels), matches["pair"].tolist())
    sizes = np.bincount(groups, minlength=len(labels))
    cells, counts = np.unique(np.column_stack([groups, labels]), axis=0, return_counts=True)
    commonest = np.zeros_like(sizes)
    np.maximum.at(commonest, cells[:, 0], counts)
    is_suspect = commonest < (1 - _MIXED_SHARE_OF_IDENTICAL_PARTS) * sizes
    fills_class = counts > _CLASS_SHARE_OF_IDENTICAL_PARTS * np.bincount(labels)[cells[:, 1]]
    is_suspect[cells[fills_class, 0]] = True
    flags: Flags = (is_suspect & (sizes >= _MIN_IDENTICAL_PARTS))[groups]
    return flags


class _Search:
    def __init__(self, images: PackedImages, side: int) -> None:
        self._images = images
        self._detail_side = min(side, images.size)
        self.has_fine_detail = self._detail_side > _SIDE
        count = len(images)
        self._thumbnails = np.empty((count, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE), np.float16)
        features = []
        with progress("Looking for near-duplicates", count, "images") as report:
            for batch in _batches(np.arange(count), images.size):
                report(batch[0])
                planes = images.take(batch).transpose(0, 3, 1, 2).astype(np.float32, order="C")
                small = shrink(planes.reshape(-1, images.size, images.size), _THUMBNAIL_SIDE)
                colours = small.reshape(len(batch), 3, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
                thumbnails = matching.grey(colours.transpose(0, 2, 3, 1))
                features.append(_features(colours, thumbnails))
                self._thumbnails[batch] = shrink(thumbnails, _THUMBNAIL_SIDE, 0.9)
        self._features = np.concatenate(features)

    def find_matches(self) -> Matches:
        """In each round, the groups that have just grown look for more among the other images.

        An image's nearest few would not do, because a video's frames form many tight clusters.
        """
        count = len(self._images)
        rng = np.random.default_rng(0)
        groups = np.arange(count)
        trees = range(_TREES if count > _LEAF_SIZE else 1)
        leaves = [leaf for _ in trees for leaf in _leaves(self._features, np.arange(count), rng)]
        is_looking = np.ones(count, bool)
        each = min(max(_CANDIDATES_IN_SMALL_DATASET // count, 1), _MAX_CANDIDATES_PER_IMAGE)
        tried = np.zeros(0, np.int64)
        matches = np.zeros(0, _MATCH)
        for _ in range(_MAX_ROUNDS):
            pairs = _nearest(self._features, leaves, groups, is_looking, each)
            keys = np.setdiff1d(np.sort(pairs, axis=1) @ (count, 1), tried)
            tried = np.concatenate([tried, keys])
            new = self._confirm(np.column_stack(np.divmod(keys, count)))
            if not len(new):
                break
            matches = np.concatenate([matches, new])
            groups = connected_groups(count, matches["pair"].tolist())
            is_looking = np.isin(groups, groups[new["pair"]])
            each = _CANDIDATES_IN_LATER_ROUNDS
        return matches

    def _confirm(self, pairs: Pairs) -> Matches:
        matches = [np.zeros(0, _MATCH)]
        done = 0
        with progress("Confirming near-duplicates", len(pairs), "pairs") as report:
            for batch in _batches(pairs, 2 * _THUMBNAIL_SIDE):
                report(done)
                done += len(batch)
                likely = self._align_thumbnails(batch)
                matches += map(self._confirm_on_pixels, _batches(likely, self._images.size))
        return np.concatenate(matches)

    def _align_thumbnails(self, pairs: Pairs) -> Matches:
        """Those that are alike enough for their pixels to be read."""
        first, second = self._thumbnails[pairs.T].astype(np.float32)
        warps, correlation = matching.align(first, second, np.tile(NO_WARP, (len(pairs), 1, 1)), 5)
        likely = np.zeros(len(pairs), _MATCH)
        likely["pair"] = pairs
        likely["warp"] = warps
        is_near = (np.abs(warps - NO_WARP) <= _MAX_WARP).all((1, 2))
        return likely.compress(is_near & (correlation >= _MIN_THUMBNAIL_CORRELATION))

    def _confirm_on_pixels(self, likely: Matches) -> Matches:
        first, second = self._pictures(likely)
        is_still = np.abs(likely["warp"] - NO_WARP).max((1, 2)) <= 2 * _MAX_WARP_IN_PLACE
        if is_still.any():
            copies = matching.are_copies(first[is_still], second[is_still], self._detail_side)
            likely["is_copy"][is_still] = copies
        if self._detail_side < _MIN_SIDE:
            return likely.compress(likely["is_copy"])
        side = min(self._detail_side, _SIDE)
        if side > _SIDE // 2:
            halves = shrink(first, _SIDE // 2), shrink(second, _SIDE // 2)
            likely["warp"], _ = matching.align(*halves, likely["warp"], 2)
        return likely.compress(_share_grain(first, second, likely, side) | likely["is_copy"])

    def confirm_finely(self, matches: Matches) -> Matches:
        """Those that also match in finer detail, which noise and movement disturb more."""
        if not self.has_fine_detail:
            return matches
        side = min(self._detail_side, _FINE_SIDE)
        kept = [matches[:0]]
        with progress("Comparing look-alikes", len(matches), "pairs") as report:
            for number, batch in enumerate(_batches(matches, self._images.size)):
                report(number * len(batch))
                kept.append(batch[_share_grain(*self._pictures(batch), batch, side)])
        return np.concatenate(kept)

    def _pictures(self, matches: Matches) -> tuple[Pictures, Pictures]:
        first, second = (matching.grey(self._images.take(each)) for each in matches["pair"].T)
        return first, second


def _share_grain(first: Pictures, second: Pictures, matches: Matches, side: int) -> Flags:
    """Also refines the warps of `matches`."""
    first, second = shrink(first, side), shrink(second, side)
    matches["warp"], _ = matching.align(first, second, matches["warp"], 3)
    grain = matching.grain_correlation(first, second, matches["warp"])
    flags: Flags = grain >= np.interp(side, *_MIN_GRAIN_BY_SIDE)
    return flags


def _batches(items: NDArray[Any], side: int) -> Iterator[NDArray[Any]]:
    size = max(1, _BATCH_PIXELS // side**2)
    return (items[start : start + size] for start in range(0, len(items), size))


def _features(colours: NDArray[np.float32], thumbnails: Pictures) -> NDArray[np.float32]:
    """The colours and the edges of four directions, each blurred over a coarse grid."""
    # A dark border that one shot has and the next lacks would outweigh all else.
    colours, thumbnails = colours[..., 1:-1, 1:-1], thumbnails[..., 1:-1, 1:-1]
    count, side = thumbnails.shape[:2]
    brightness = thumbnails.mean((1, 2))[:, None] + 10
    layout = shrink(colours.reshape(-1, side, side), 4).reshape(count, -1)
    down, right = np.gradient(thumbnails, axis=(1, 2))
    slopes = np.stack([right, down, (right + down) / 2**0.5, (right - down) / 2**0.5], 1)
    edges = shrink(np.abs(slopes).reshape(-1, side, side), 3, 0.5).reshape(count, -1)
    pattern = np.hstack([layout - layout.mean(1, keepdims=True), 6 * edges]) / brightness
    pattern /= np.linalg.norm(pattern, axis=1, keepdims=True) + 0.1
    return np.hstack([pattern, 0.3 * np.log(brightness)])


def _nearest(
    features: NDArray[np.float32],
    leaves: Sequence[Numbers],
    groups: Numbers,
    is_looking: Flags,
    each: int,
) -> Pairs:
    """For every image that is looking, the `each` nearest images of other groups in its leaves."""
    best = np.full((len(features), each), np.inf, np.float32)
    others = np.zeros((len(features), each), np.int64)
    for leaf in leaves:
        rows = leaf[is_looking[leaf]]
        if not len(rows):
            continue
        vectors = features[leaf]
        squares = (vectors**2).sum(1) - 2 * features[rows] @ vectors.T
        squares[groups[rows, None] == groups[leaf]] = np.inf
        # A neighbour that an earlier leaf had must not fill two places.
        places = np.searchsorted(leaf, others[rows]).clip(max=len(leaf) - 1)
        squares = np.hstack([np.where(leaf[places] == others[rows], np.inf, best[rows]), squares])
        # argpartition takes many times as long as argmin.
        chosen = squares.argmin(1)[:, None] if each == 1 else squares.argpartition(each)[:, :each]
        best[rows] = np.take_along_axis(squares, chosen, 1)
        earlier = np.take_along_axis(others[rows], chosen.clip(max=each - 1), 1)
        others[rows] = np.where(chosen < each, earlier, leaf[(chosen - each).clip(min=0)])
    best += np.einsum("ij,ij->i", features, features)[:, None]
    images, ranks = np.nonzero(best <= _MAX_FEATURE_DISTANCE**2)
    return np.column_stack([images, others[images, ranks]])


def _leaves(
    features: NDArray[np.float32], indices: Numbers, rng: np.random.Generator
) -> Iterator[Numbers]:
    """Halve the images along the line between two of them, again and again. Leaves are sorted."""
    if len(indices) <= _LEAF_SIZE:
        yield np.sort(indices)
        return
    start, end = features[indices[rng.integers(len(indices), size=2)]]
    order = np.argsort(features[indices] @ (end - start))
    for half in np.array_split(indices[order], 2):
        yield from _leaves(features, half, rng)
