"""The folds of a probe's cross-validation. All images of a group are in one fold."""

import math

import numpy as np
from numpy.typing import NDArray

NOT_HELD_OUT = -1
_FOLDS = 5
_MIN_GROUPS_FOR_ONE_FOLD = 5_000
"""From here on, one fold is enough to choose and calibrate by, at a fifth of the cost."""
_MAX_FOLD_IMAGES = 20_000


def assign_folds(
    labels: NDArray[np.int32], groups: NDArray[np.int64], seed: int
) -> NDArray[np.int8]:
    """Each image's fold, or `NOT_HELD_OUT`."""
    _, sizes = np.unique(groups, return_counts=True)
    if len(sizes) < 2:
        return np.full(len(labels), NOT_HELD_OUT, np.int8)
    num_parts = max(_FOLDS, math.ceil(len(labels) / _MAX_FOLD_IMAGES))
    parts = deal_groups(labels, groups, num_parts, seed)
    # Kish's effective number. With a few large groups, one fold could miss whole classes.
    effective_groups = len(labels) ** 2 / (sizes**2).sum()
    num_folds = 1 if effective_groups >= _MIN_GROUPS_FOR_ONE_FOLD else _FOLDS
    parts[parts >= num_folds] = NOT_HELD_OUT
    return parts.astype(np.int8)


def deal_groups(
    labels: NDArray[np.integer], groups: NDArray[np.int64], num_parts: int, seed: int
) -> NDArray[np.int64]:
    """Each image's part. The groups of each class are dealt out to the parts in turn."""
    _, first_images, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    num_groups = len(first_images)
    shuffled = np.random.default_rng(seed).permutation(num_groups)
    by_class = shuffled[np.argsort(labels[first_images[shuffled]], kind="stable")]
    parts = np.empty(num_groups, np.int64)
    parts[by_class] = np.arange(num_groups) % num_parts
    return parts[group_indices]
