"""Running a model on held-out images, for its scores, the promotion gate and the report."""

from collections import deque
from collections.abc import Iterable, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.card import EVEN_ODDS, ModelCard, read_card, read_seen
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.model.labels import label_kind
from pixkiln.model_zoo.model.top_k import TopK
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data.leakage import near_duplicates_of
from pixkiln.tasks.data.manifest import MANIFEST_FILE, read_manifest
from pixkiln.tasks.data.prepared import (
    Dataset,
    label_sets,
    load_images,
    split_digests,
    split_groups,
    used_entries,
)
from pixkiln.tasks.evaluation.cached_scoring import can_score_from_cache, score_from_cache
from pixkiln.tasks.evaluation.detection import with_detection_scores
from pixkiln.tasks.evaluation.scorer import Scorer
from pixkiln.tasks.evaluation.scores import (
    MultiLabelDetails,
    RecallDetails,
    ScoredImage,
    Scores,
    compute_scores,
    recall_scores,
)
from pixkiln.tasks.runtime.progress import progress
from pixkiln.tasks.runtime.text import write_csv

TEST_SPLIT = ("test",)

Predictions = dict[bytes, ScoredImage]
"""By the image's digest."""
_Inputs = tuple[ModelCard, Path, tuple[str, ...]]

_kept: deque[tuple[_Inputs, Predictions]] = deque(maxlen=1)
"""Calibration's check runs the model on the test split just before the step that scores it."""


class ModelRun:
    """No dataclass, because Prefect would walk through every prediction at each step."""

    def __init__(self, inputs: _Inputs, predictions: Predictions) -> None:
        self.inputs = inputs
        """The model, the dataset's folder and the splits that were scored."""
        self.predictions = predictions


@dataclass(frozen=True, kw_only=True)
class Evaluation(Scores):
    """Scores, with the predictions behind them for the promotion gate and the report."""

    run: ModelRun = field(compare=False, repr=False)


class LeftOut(NamedTuple):
    """The files of some splits that no score counts."""

    trained_on: int
    near_duplicates: int
    """Those of the images that were trained on."""
    duplicates: int
    """Files that repeat another one of these splits."""


def evaluate_model(
    model: Path, data: Dataset, splits: tuple[str, ...], limits: Limits
) -> Evaluation:
    card = read_card(model)
    inputs = (card, data.folder, splits)
    kept = [predictions for key, predictions in list(_kept) if key == inputs]
    _kept.clear()
    predictions = kept[0] if kept else predict_unseen(model, data, splits, limits)
    left_out = count_left_out(read_seen(model), data, splits)
    if not predictions:
        raise InputError(
            f"No image is left to test the model: it was trained on {left_out.trained_on:,} of "
            f"them, and {left_out.near_duplicates:,} are near-duplicates of its training images. "
            "Give a dataset with new images."
        )
    scores = compute_scores(list(predictions.values()), data.classes)
    if card.normal_class:
        scores = with_detection_scores(scores, list(predictions.values()))
    tested = {name for name, row in scores.per_class.items() if row["count"]}
    scores = replace(
        scores,
        left_out=left_out.trained_on,
        near_duplicates=left_out.near_duplicates,
        accuracy_without_near_duplicates=scores.accuracy if left_out.near_duplicates else None,
        duplicates=left_out.duplicates,
        untested_classes=tuple(name for name in card.classes if name not in tested),
        target_recall=recall_scores(scores, card),
    )
    return Evaluation(**scores.as_dict(), run=ModelRun(inputs, predictions))


def keep_for_scoring(model: Path, data: Dataset, predictions: Predictions) -> None:
    """If the next `evaluate_model` is of this model on the test split, it uses `predictions`."""
    _kept.append(((read_card(model), data.folder, TEST_SPLIT), predictions))


def current_scores(scores: Scores, model: Path, data: Dataset, limits: Limits) -> Scores:
    """`scores`, unless a user's own flow has calibrated the model after it took them."""
    if not isinstance(scores, Evaluation):
        return scores
    scored, folder, splits = scores.run.inputs
    card = read_card(model)
    is_same_test = (scored.weights_sha256, folder) == (card.weights_sha256, data.folder)
    if is_same_test and scored.calibration != card.calibration:
        return evaluate_model(model, data, splits, limits)
    return scores


def count_left_out(seen: Set[bytes], data: Dataset, splits: tuple[str, ...]) -> LeftOut:
    listed = split_digests(data, *splits)
    distinct = set(listed)
    files = len(listed)
    if data.counts["ignored"]:  # In a held-out split, the manifest ignores the copies.
        entries = read_manifest(data.folder / MANIFEST_FILE)
        files = len(
            {
                (entry.digest, entry.file.location, entry.file.name)
                for entry in entries
                if entry.digest in distinct and entry.split in splits and entry.status != "skipped"
            }
        )
    return LeftOut(
        trained_on=len(distinct & seen),
        near_duplicates=len(distinct & near_duplicates_of(seen, data)),
        duplicates=files - len(distinct),
    )


def predictions_in(scores: Scores) -> Predictions:
    """The predictions that came with `scores`. Plain `Scores` have none."""
    return scores.run.predictions if isinstance(scores, Evaluation) else {}


def predictions_behind(scores: Scores, model: Path, data: Dataset, limits: Limits) -> Predictions:
    """The model's predictions on the test split: those that came with `scores`, if they fit.

    A user's own flow may hand on scores of other images, and the model is then run again.
    """
    wanted = (read_card(model), data.folder, TEST_SPLIT)
    if isinstance(scores, Evaluation) and scores.run.inputs == wanted:
        return scores.run.predictions
    return predict_unseen(model, data, TEST_SPLIT, limits)


def predict_unseen(
    model: Path,
    data: Dataset,
    splits: tuple[str, ...],
    limits: Limits,
    left_out: Set[bytes] = frozenset(),
) -> Predictions:
    """Predict the images that the model was not trained on, with its own preprocessing.

    `left_out` has the digests of more images to skip. Near-duplicates of both are skipped too,
    so there may be no prediction at all.
    """
    scorer = Scorer(model)
    card = scorer.card
    if label_kind(card) is not label_kind(data):
        raise InputError(
            f"The model is {label_kind(card).name}, but {data.title} is {label_kind(data).name}."
        )
    seen = read_seen(model) | left_out
    seen |= near_duplicates_of(seen, data)
    images, digests = load_images(data, splits, card.preprocessing, limits)
    unseen = np.flatnonzero([digest not in seen for digest in digests])
    if not len(unseen):
        return {}
    groups = split_groups(data, *splits).tolist()
    group_of = dict(zip(split_digests(data, *splits), groups, strict=True))
    scored_image = _ScoredImages(card, data)
    top_k = scored_image.top_k

    def load(indices: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        return indices, images.take(indices)

    scored: Iterable[tuple[NDArray[np.int64], list[TopK]]]
    if can_score_from_cache(card, len(unseen)):
        scored = score_from_cache(scorer, images, digests, unseen, top_k)
    else:
        batches, threads = scorer.split(unseen)
        scored = scorer.score(batches, load, top_k=top_k, threads=threads)
    predictions = {}
    with progress("Scoring", len(unseen), "images") as report:
        for indices, results in scored:
            for index, result in zip(indices, results, strict=True):
                digest = digests[index]
                predictions[digest] = scored_image(images.labels[index], result, group_of[digest])
            report(len(predictions))
    return {digests[index]: predictions[digests[index]] for index in unseen}


class _ScoredImages:
    """Joins an image's label, as the dataset numbers it, with the model's prediction."""

    def __init__(self, card: ModelCard, data: Dataset) -> None:
        self._kind = label_kind(card)
        self._model_classes = card.classes
        self._data_classes = data.classes
        self._label_sets = [{data.classes[index] for index in row} for row in label_sets(data)]
        self._has_details = card.multi_label
        self._target_classes = list(card.target_recall)
        self.top_k = len(card.classes) if self._has_details or self._target_classes else 5

    def __call__(self, label_number: int, result: TopK, group: int) -> ScoredImage:
        labels = self._label_sets[label_number]
        names = [self._model_classes[index] for index in result.class_indices]
        predicted = [self._model_classes[index] for index in result.label_indices]
        return ScoredImage(
            label=self._kind.as_text(labels),
            predicted=self._kind.as_text(predicted),
            in_top5=labels.issubset(names[:5]),
            confidence=result.confidences[0],
            decision=result.decision,
            multi_label=self._details(names, result) if self._has_details else None,
            group=group,
            recall=self._recall_details(names, predicted, result) if self._target_classes else None,
        )

    def _recall_details(
        self, names: list[str], predicted: list[str], result: TopK
    ) -> RecallDetails:
        by_name = dict(zip(names, result.confidences, strict=True))
        of_targets = {name: by_name[name] for name in self._target_classes}
        if self._has_details:
            most_probable = [name for name in predicted if of_targets.get(name, 1) >= EVEN_ODDS]
        else:
            most_probable = [max(by_name, key=by_name.__getitem__)]
        return RecallDetails(self._kind.as_text(most_probable), of_targets)

    def _details(self, names: list[str], result: TopK) -> MultiLabelDetails:
        by_name = dict(zip(names, result.confidences, strict=True))
        probabilities = np.array([by_name.get(name, 0) for name in self._data_classes], np.float32)
        return MultiLabelDetails(names[0], result.certainty, probabilities)


def write_scored_rows(path: Path, data: Dataset, predictions: Predictions) -> None:
    """The rows are in the manifest's order. Copies of an image count once, as in the scores."""
    remaining = dict(predictions)
    rows = []
    for entry in used_entries(data):
        image = remaining.pop(entry.digest, None)
        if image:
            is_correct = int(image.label == image.predicted)
            prediction = (image.predicted, round(image.confidence, 6), image.decision)
            rows.append((entry.file.name, image.label, *prediction, is_correct))
    write_csv(path, ("path", "label", "predicted", "confidence", "decision", "correct"), rows)
