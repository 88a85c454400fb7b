"""Keeping shots of one scene in one fold.

Otherwise a held-out image is judged by a model that was trained on nearly the same picture, and
cross-validation flatters.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from .features import Features

_MAX_DISTANCE = 0.4
"""Between two shots of one scene. This cosine distance is about 1 for unrelated images."""
_SHOTS_PER_LOOKALIKE = 4
"""A distance marks a scene only if it lies within a class this much more often than across two."""
_NEIGHBOURS = 4
_MAX_SCENE_IMAGES = 12
"""In a dense class, every image has a close neighbour. A chain of them is not one scene."""
_BLOCK_IMAGES = 512
"""A larger class is cut into blocks of similar images, and only those of a block are compared."""
_SAMPLE_IMAGES = 1024
_SKETCH_WIDTH = 16

Indices = NDArray[np.int64]


def folds_by_scene(
    features: Features, labels: Indices, rows: NDArray[np.void], on_block: Callable[[], None]
) -> NDArray[np.int8]:
    """The folds of `rows`, which are `PROBE_ROW`s, with each scene and its groups moved into one.

    Images that are in no scene stay where they are. `on_block` may raise to stop the work.
    """
    folds: NDArray[np.int8] = rows["fold"].copy()
    if folds.max() <= 0 and (np.diff(folds) >= 0).all():
        return folds  # Only the validation images are held out, since the backbone knows the rest.
    _, groups = np.unique(rows["group"], return_inverse=True)
    scenes = _join(_close_pairs(features, labels, on_block), groups, labels)
    moved = np.flatnonzero(np.bincount(scenes)[scenes] > np.bincount(groups)[groups])

    choices, places, sizes = np.unique(folds, return_inverse=True, return_counts=True)
    counts = np.zeros((labels.max() + 1, len(choices)))
    np.add.at(counts, (labels, places), 1)
    np.subtract.at(counts, (labels[moved], places[moved]), 1)
    for scene in sorted(_parts(moved, scenes), key=len, reverse=True):
        # The fold that lacks the most of this class gets it. Of equal ones, one that had a shot.
        own = counts[np.bincount(labels[scene]).argmax()]
        fullness = (own + len(scene) / 2) / np.round(sizes / sizes.min())
        fullness[places[scene[0]]] -= 1e-3
        if np.count_nonzero(own) == 1 and len(choices) > 1:
            fullness[own.argmax()] = np.inf  # A class that is all in one fold cannot be learned.
        place = fullness.argmin()
        np.add.at(counts, (labels[scene], place), 1)
        folds[scene] = choices[place]
    # A fold that is left without an image would have no score.
    return folds if np.array_equal(np.unique(folds), choices) else rows["fold"]


def _parts(images: Indices, keys: Indices) -> list[Indices]:
    """`images`, split by their entry in `keys`."""
    ordered = images[np.argsort(keys[images], kind="stable")]
    return np.split(ordered, np.flatnonzero(np.diff(keys[ordered])) + 1) if len(images) else []


def _close_pairs(features: Features, labels: Indices, on_block: Callable[[], None]) -> Indices:
    """Pairs of images of one class that may show one scene, the closest first."""
    # Images are in the order of their digests, so every n-th one is a random sample.
    sampled = np.arange(0, len(labels), -(-len(labels) // _SAMPLE_IMAGES))
    sample = features.take(sampled).float()
    mean, std = sample.mean(0), sample.std(0, correction=0)
    scale = 1 / std.clamp(min=max(1e-6, 0.05 * std.median().item()))

    def directions(images: Indices) -> Tensor:
        on_block()
        return functional.normalize((features.take(images).float() - mean) * scale, dim=1)

    def distances_among(images: Indices) -> Tensor:
        vectors = directions(images)
        return 1 - vectors @ vectors.T

    limit = _scene_distance(distances_among(sampled), labels[sampled])
    pairs, distances = [], []
    for of_class in _parts(np.arange(len(labels)), labels):
        if len(of_class) < 2:
            continue
        for block in _blocks(of_class, directions, features.width):
            apart = distances_among(block)
            nearest = apart.fill_diagonal_(torch.inf).topk(
                min(_NEIGHBOURS, len(block) - 1), largest=False
            )
            neighbours = block[nearest.indices.numpy()]
            pairs.append(np.column_stack([block.repeat(neighbours.shape[1]), neighbours.ravel()]))
            distances.append(nearest.values.numpy().ravel())
    if not pairs:
        return np.zeros((0, 2), np.int64)
    # Rounded, so that the last bits of a feature, which depend on the hardware, rarely matter.
    distance = np.concatenate(distances).round(3)
    close = np.flatnonzero(distance < limit)
    return np.concatenate(pairs)[close[np.argsort(distance[close], kind="stable")]]


def _scene_distance(apart: Tensor, labels: Indices) -> float:
    """Where all images look alike, as parts on a production line do, a scene must be closer."""
    apart = apart.clamp(min=0).fill_diagonal_(torch.inf)
    is_same_class = torch.from_numpy(labels[:, None] == labels)
    candidates = torch.linspace(0, _MAX_DISTANCE, 21)
    shots, lookalikes = (
        (apart.masked_fill(~is_pair, torch.inf).amin(1)[:, None] < candidates).sum(0)
        for is_pair in (is_same_class, ~is_same_class)
    )
    return candidates[shots >= _SHOTS_PER_LOOKALIKE * lookalikes].max().item()


def _blocks(
    images: Indices, directions: Callable[[Indices], Tensor], width: int
) -> Iterator[Indices]:
    """The leaves of a k-d tree over random projections of the features."""
    if len(images) <= _BLOCK_IMAGES:
        yield images
        return
    axes = torch.randn(width, _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    chunks = np.array_split(images, -(-len(images) // _BLOCK_IMAGES))
    sketches = torch.cat([directions(chunk) @ axes for chunk in chunks]).numpy()
    pending = [np.arange(len(images))]
    while pending:
        part = pending.pop()
        if len(part) <= _BLOCK_IMAGES:
            yield images[np.sort(part)]
        else:
            widest = sketches[part, sketches[part].var(0).argmax()]
            pending += np.array_split(part[np.argsort(widest, kind="stable")], 2)


def _join(pairs: Indices, groups: Indices, labels: Indices) -> Indices:
    """A number for each image's scene. Joining groups never makes one of over half of a class."""
    parents = list(range(groups.max() + 1))
    sizes = np.bincount(groups).tolist()
    limits = np.minimum(np.bincount(labels) // 2, _MAX_SCENE_IMAGES)[labels[pairs[:, 0]]]

    def root(group: int) -> int:
        while parents[group] != group:
            group = parents[group]
        return group

    for pair, limit in zip(groups[pairs].tolist(), limits.tolist(), strict=True):
        first, second = sorted(map(root, pair))
        if first != second and sizes[first] + sizes[second] <= limit:
            parents[second] = first
            sizes[first] += sizes[second]
    return np.array([root(group) for group in range(len(parents))])[groups]
