"""Choosing the training images that stand for all of them in the test for unknown images."""

import numpy as np
from numpy.typing import NDArray


def covering_sample(labels: NDArray[np.integer], limit: int) -> NDArray[np.int64]:
    """The indices of at most `limit` images, always the same ones.

    A uniform sample would miss a rare class, whose images would then be unknown. So every other
    index is drawn from the classes in turn. Any first part of the result is such a sample too.
    """
    shuffled = np.random.default_rng(0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sorted_labels = labels[by_class]
    rank_in_class = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    in_turn = by_class[np.argsort(rank_in_class, kind="stable")]

    alternating = np.column_stack([in_turn, shuffled]).ravel()
    _, first_positions = np.unique(alternating, return_index=True)
    return alternating[np.sort(first_positions)[:limit]]
