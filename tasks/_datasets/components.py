"""Joining items into groups, given the pairs that belong together."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def connected_groups(count: int, pairs: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    """For each of `count` items, the lowest item that a chain of pairs leads to."""
    if not pairs:
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph  # Slow to import.

    first, second = np.transpose(pairs)
    graph = coo_array((np.ones(len(pairs), bool), (first, second)), shape=(count, count))
    _, components = csgraph.connected_components(graph, directed=False)
    _, lowest_items = np.unique(components, return_index=True)
    groups: NDArray[np.int64] = lowest_items[components]
    return groups
