"""Classification metrics from three counts per class. Unlike ratios, counts add up over ranks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def count_per_class(
    labels: NDArray[Any],
    predictions: NDArray[Any],
    num_classes: int,
    repeats: NDArray[Any] | None = None,
) -> NDArray[np.int64]:
    """Three rows with one column per class: its support, its predictions and its true positives.

    `repeats` says how often each pair of a label and a prediction occurs, by default once.
    """
    if repeats is None:
        repeats = np.ones(len(labels))
    is_correct = labels == predictions
    support = np.bincount(labels, weights=repeats, minlength=num_classes)
    predicted = np.bincount(predictions, weights=repeats, minlength=num_classes)
    true_positives = np.bincount(labels, weights=repeats * is_correct, minlength=num_classes)
    return np.stack([support, predicted, true_positives]).astype(np.int64)


def per_class(counts: NDArray[Any]) -> dict[str, NDArray[np.float64]]:
    """Each class's precision, recall and F1. A ratio of zero to zero is taken as zero."""
    support, predicted, true_positives = counts
    return {
        "precision": true_positives / np.maximum(predicted, 1),
        "recall": true_positives / np.maximum(support, 1),
        "f1": 2 * true_positives / np.maximum(support + predicted, 1),
    }


def summarize(counts: NDArray[Any]) -> dict[str, float]:
    """Macro-F1 includes a class that has no images if it was predicted, so that mistake counts."""
    support, predicted, true_positives = counts
    scores = per_class(counts)
    return {
        "accuracy": float(true_positives.sum() / support.sum()),
        "macro_f1": float(scores["f1"][support + predicted > 0].mean()),
        "balanced_accuracy": float(scores["recall"][support > 0].mean()),
    }


def count_multi_label(
    labels: NDArray[np.bool_], predictions: NDArray[np.bool_], repeats: NDArray[Any] | None = None
) -> NDArray[np.int64]:
    """Like `count_per_class`, from two matrices with a row per image and a column per class."""
    if repeats is None:
        repeats = np.ones(len(labels))
    counts = [repeats @ matrix for matrix in (labels, predictions, labels & predictions)]
    return np.stack(counts).astype(np.int64)


def summarize_multi_label(
    labels: NDArray[np.bool_], predictions: NDArray[np.bool_], repeats: NDArray[Any] | None = None
) -> dict[str, float]:
    """Like `summarize`. Accuracy is the share of images with all of their labels right."""
    counts = count_multi_label(labels, predictions, repeats)
    support, predicted, _ = counts
    scores = per_class(counts)
    accuracy = float(np.average((labels == predictions).all(1), weights=repeats))
    # Where no image has a label, there is nothing to average over.
    f1 = scores["f1"][support + predicted > 0]
    recall = scores["recall"][support > 0]
    return {
        "accuracy": accuracy,
        "macro_f1": float(f1.mean()) if len(f1) else accuracy,
        "balanced_accuracy": float(recall.mean()) if len(recall) else accuracy,
    }
