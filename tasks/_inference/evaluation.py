"""A model's predictions on held-out images, and the scores that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo._card import ModelCard, read_card, read_seen
from pixkiln.model_zoo._errors import InputError
from pixkiln.model_zoo._metrics import count_per_class, per_class, summarize
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets.prepared import Dataset, load_images
from pixkiln.tasks._inference.scorer import Scorer
from pixkiln.tasks._system.cores import cores
from pixkiln.tasks._system.progress import progress

TEST_SPLIT = ("test",)


@dataclass(frozen=True, slots=True)
class ScoredImage:
    label: str
    predicted: str
    in_top5: bool
    confidence: float


Predictions = dict[bytes, ScoredImage]
"""By the image's digest."""


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A model's metrics, as fractions, on images that it was not trained on."""

    accuracy: float
    top5_accuracy: float
    macro_f1: float
    balanced_accuracy: float
    mean_confidence: float
    count: int
    left_out: int
    """Images that were not scored because the model, or an ancestor, was trained on them."""
    per_class: dict[str, dict[str, float]]
    """`precision`, `recall`, `f1`, `count` and `predicted`, for each class that occurs."""


class Evaluation(Scores):
    """Scores, with the predictions behind them for the promotion gate and the report.

    The additions are slots and not fields, so `asdict` and `vars` give the scores alone.
    """

    __slots__ = ("inputs", "predictions")
    inputs: tuple[ModelCard, Path, tuple[str, ...]]
    """The model, the dataset's folder and the splits that were scored."""
    predictions: Predictions


def evaluate_model(
    model: Path, data: Dataset, splits: tuple[str, ...], limits: Limits
) -> Evaluation:
    predictions = predict_unseen(model, data, splits, limits)
    listed = sum(data.counts[split] for split in splits)
    scores = compute_scores(list(predictions.values()), data.classes, listed)
    evaluation = Evaluation(**vars(scores))
    evaluation.inputs = (read_card(model), data.folder, splits)
    evaluation.predictions = predictions
    return evaluation


def predictions_behind(scores: Scores, model: Path, data: Dataset, limits: Limits) -> Predictions:
    """The model's predictions on the test split: those that came with `scores`, if they fit.

    A user's own flow may hand on scores of other images, and the model is then run again.
    """
    wanted = (read_card(model), data.folder, TEST_SPLIT)
    if isinstance(scores, Evaluation) and getattr(scores, "inputs", None) == wanted:
        return scores.predictions
    return predict_unseen(model, data, TEST_SPLIT, limits)


def predict_unseen(
    model: Path, data: Dataset, splits: tuple[str, ...], limits: Limits
) -> Predictions:
    """Predict the images that the model was not trained on, with its own preprocessing."""
    scorer = Scorer(model)
    seen = read_seen(model)
    images, digests = load_images(data, splits, scorer.card.preprocessing, limits)
    unseen = np.flatnonzero([digest not in seen for digest in digests])
    starts = range(0, len(unseen), scorer.batch_size)
    batches = [unseen[start : start + scorer.batch_size] for start in starts]
    threads = max(1, min(cores(), len(batches)))

    def load(indices: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        return indices, images.take(indices)

    predictions = {}
    with progress("Scoring", len(unseen), "images") as report:
        for indices, results in scorer.score(batches, load, top_k=5, threads=threads):
            for index, top5 in zip(indices, results, strict=True):
                label = data.classes[images.labels[index]]
                names = [scorer.card.classes[number] for number in top5.class_indices]
                predictions[digests[index]] = ScoredImage(
                    label=label,
                    predicted=names[0],
                    in_top5=label in names,
                    confidence=top5.confidences[0],
                )
            report(len(predictions))
    return predictions


def compute_scores(images: Sequence[ScoredImage], classes: Sequence[str], listed: int) -> Scores:
    """`listed` counts the images that were asked for, including those that were left out."""
    if not images:
        raise InputError(f"The model was trained on all {listed} images that could test it.")
    # The model may predict a class that the dataset does not have.
    other_classes = sorted({image.predicted for image in images} - set(classes))
    names = [*classes, *other_classes]
    class_index = {name: index for index, name in enumerate(names)}
    labels = np.array([class_index[image.label] for image in images])
    predicted = np.array([class_index[image.predicted] for image in images])
    counts = count_per_class(labels, predicted, len(names))
    return Scores(
        **summarize(counts),
        top5_accuracy=sum(image.in_top5 for image in images) / len(images),
        mean_confidence=sum(image.confidence for image in images) / len(images),
        count=len(images),
        left_out=listed - len(images),
        per_class=_per_class_rows(counts, names),
    )


def _per_class_rows(counts: NDArray[np.int64], names: list[str]) -> dict[str, dict[str, float]]:
    metrics = per_class(counts)
    labelled, predicted, _ = counts
    rows = {}
    for index, name in enumerate(names):
        if labelled[index] or predicted[index]:
            row = {metric: float(values[index]) for metric, values in metrics.items()}
            rows[name] = row | {"count": int(labelled[index]), "predicted": int(predicted[index])}
    return rows
