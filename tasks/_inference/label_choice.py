"""Choosing the images that are most worth labelling: uncertain ones that differ from each other.

Uncertainty alone would fill the list with many views of one hard case.
"""

import heapq
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo._sketches import sketches_from_text
from pixkiln.tasks._inference.rows import Row

_MAX_TO_LABEL = 100
_MAX_CANDIDATES = 1000
_UNKNOWN_UNCERTAINTY = 0.5
"""A model can be confident about an image that is unlike all of its training images."""
_MIN_DISTANCE = 1e-6
"""So that uncertainty still decides among images whose sketches are equal."""


def most_uncertain(rows: Iterable[Row]) -> list[Row]:
    """The candidates for `choose_to_label`."""
    return heapq.nlargest(_MAX_CANDIDATES, rows, key=_uncertainty)


def choose_to_label(candidates: Sequence[Row]) -> list[Row]:
    uncertainties = np.array([_uncertainty(row) for row in candidates])
    sketches = sketches_from_text(row.sketch for row in candidates)
    return [candidates[index] for index in rank(uncertainties, sketches, _MAX_TO_LABEL)]


def rank(
    uncertainties: NDArray[np.float64], sketches: NDArray[np.float32], count: int
) -> list[int]:
    """Each next image has the largest product of uncertainty and distance from those before it.

    So the start of the list is a good choice too, for somebody who labels only a part.
    """
    chosen: list[int] = []
    distances = np.ones(len(sketches))
    for _ in range(min(count, len(sketches))):
        worth = uncertainties * np.maximum(distances, _MIN_DISTANCE)
        worth[chosen] = -1
        best = int(worth.argmax())
        from_best = np.linalg.norm(sketches - sketches[best], axis=1)
        distances = np.minimum(distances, from_best) if chosen else from_best
        chosen.append(best)
    return chosen


def _uncertainty(row: Row) -> float:
    uncertainty = 1 - (row.certainty or 0.0)
    return max(uncertainty, _UNKNOWN_UNCERTAINTY) if row.decision == "unknown" else uncertainty
