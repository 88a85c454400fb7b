"""Choosing the training images that stand for all of them in the test for unknown images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def rarest_classes(labels: NDArray[np.integer], targets: NDArray[Any]) -> NDArray[np.int64]:
    """For each label, the one of its classes that is rarest among the images' `labels`.

    `targets` has each label's class, or its row of 0 and 1. Having no class counts as one more.
    """
    if targets.ndim == 1:
        return targets.astype(np.int64)
    sets, classes = targets.nonzero()
    images = np.bincount(labels, minlength=len(targets))
    by_size = np.argsort(np.bincount(classes, images[sets], targets.shape[1]), kind="stable")
    return np.where(targets.any(1), by_size[targets[:, by_size].argmax(1)], len(by_size))


def covering_sample(labels: NDArray[np.integer], limit: int) -> NDArray[np.int64]:
    """The indices of at most `limit` images, always the same ones.

    A uniform sample would miss a rare class, whose images would then be unknown. So every other
    index is drawn from the classes in turn, the rarest first. Any first part of the result is such
    a sample too.
    """
    shuffled = np.random.default_rng(0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sorted_labels = labels[by_class]
    rank_in_class = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    in_turn = by_class[np.lexsort((np.bincount(labels)[sorted_labels], rank_in_class))]

    alternating = np.column_stack([in_turn, shuffled]).ravel()
    _, first_positions = np.unique(alternating, return_index=True)
    return alternating[np.sort(first_positions)[:limit]]
