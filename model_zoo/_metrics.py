"""Scores from three counts per class. Counts add up over ranks; ratios would not."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def count_per_class(
    labels: NDArray[Any], guesses: NDArray[Any], classes: int, times: NDArray[Any] | None = None
) -> NDArray[np.int64]:
    """Three rows: per class, the images that it has, that were given it, and that were both.

    `times` says how often each pair of label and guess occurs.
    """
    times = np.ones(len(labels)) if times is None else times
    rows = (labels, times), (guesses, times), (labels, times * (labels == guesses))
    return np.stack([np.bincount(of, by, classes) for of, by in rows]).astype(np.int64)


def per_class(counts: NDArray[Any]) -> dict[str, NDArray[np.float64]]:
    actual, guessed, right = counts
    return {
        "precision": right / np.maximum(guessed, 1),
        "recall": right / np.maximum(actual, 1),
        "f1": 2 * right / np.maximum(actual + guessed, 1),
    }


def summarise(counts: NDArray[Any]) -> dict[str, float]:
    """Macro-F1 covers each class that has images or was guessed, so a stray guess costs."""
    actual, guessed, right = counts
    figures = per_class(counts)
    return {
        "accuracy": float(right.sum() / actual.sum()),
        "macro_f1": float(figures["f1"][actual + guessed > 0].mean()),
        "balanced_accuracy": float(figures["recall"][actual > 0].mean()),
    }
