"""The scores that follow from a model's predictions on labelled images."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.card import Decision, ModelCard
from pixkiln.model_zoo.model.labels import MULTI_LABEL, label_kind, per_class, summarize
from pixkiln.tasks.evaluation.accept_bound import refutes

_CALIBRATION_BINS = 10


@dataclass(frozen=True, slots=True)
class ScoredImage:
    """For a multi-label model, `label` and `predicted` are sorted JSON lists of classes."""

    label: str
    predicted: str
    in_top5: bool
    confidence: float
    """The probability of the predicted class, or of the most probable of several."""
    decision: Decision | None = None
    multi_label: "MultiLabelDetails | None" = field(default=None, compare=False)
    group: int | None = field(default=None, compare=False)
    """Near-duplicates, and the images of one group, have the same number."""
    recall: "RecallDetails | None" = field(default=None, compare=False)
    """Only from a model with a target recall."""

    @property
    def most_probable(self) -> str:
        """What `predicted` would be without a target recall."""
        return self.recall.most_probable if self.recall else self.predicted

    @property
    def certainty(self) -> float:
        """The probability that the model gives to all of `predicted` being right."""
        return self.multi_label.certainty if self.multi_label else self.confidence

    @property
    def is_top_class_right(self) -> bool:
        if self.multi_label:
            return self.multi_label.top_class in MULTI_LABEL.classes_in(self.label)
        return self.label == self.predicted


class MultiLabelDetails(NamedTuple):
    top_class: str
    certainty: float
    probabilities: NDArray[np.float32]
    """In the order of the dataset's classes. A class that the model does not know has 0."""


class RecallDetails(NamedTuple):
    most_probable: str
    probabilities: dict[str, float]
    """Of the classes with a target recall."""


class RecallScores(TypedDict):
    """How a class with a target recall fares. A ratio is None if it has no image to count."""

    target: float
    threshold: float
    cases: int
    missed: int
    recall: float | None
    false_alarms: int
    false_alarm_rate: float | None
    """Their share of the images that lack the class."""
    is_refuted: bool
    """Whether the recall is below the target beyond chance."""


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A model's metrics, as fractions, on images that it was not trained on."""

    accuracy: float
    """For a multi-label model: the share of images with all of their labels right."""
    top5_accuracy: float
    macro_f1: float
    balanced_accuracy: float
    mean_confidence: float
    count: int
    left_out: int = 0
    """Images that were not scored because the model, or an ancestor, was trained on them."""
    per_class: dict[str, dict[str, float]]
    """`precision`, `recall`, `f1`, `count` and `predicted`, for each class that occurs.

    A multi-label model also has `average_precision`, and `most_confident`, which counts the images
    on which the class is the most probable one. `effective_count` and `effective_predicted` are to
    `count` and `predicted` what `Scores.effective_count` is to `Scores.count`.
    """
    calibration_error: float | None = None
    """The expected calibration error of the most probable class, over ten bins of equal width."""
    accepted_share: float | None = None
    """The share of images marked `accept`. None if the model makes no decisions."""
    accepted_accuracy: float | None = None
    """The accuracy on those images. None if there are none."""
    unknown_share: float | None = None
    mean_average_precision: float | None = None
    """Only a multi-label model has this."""
    near_duplicates: int = 0
    """Images that were not scored as near-duplicates of those that it was trained on."""
    accuracy_without_near_duplicates: float | None = None
    """The same as `accuracy` if there are such images, and otherwise None."""
    duplicates: int = 0
    """Files that were not scored because they repeat another file of the dataset."""
    untested_classes: tuple[str, ...] = ()
    """The model's classes that no scored image has. No score says how well they are recognized."""
    effective_count: float | None = None
    """The number of independent images that the scored ones are worth, with groups as the unit."""
    effective_accepted: float | None = None
    """The same for the images marked `accept`."""
    target_recall: dict[str, RecallScores] = field(default_factory=dict)
    """For each class that has one: the missed cases and the false alarms."""
    auroc: float | None = None
    """Only a defect detector has this and the next two, each if it has the images to count."""
    false_alarm_rate: float | None = None
    """The share of the good images that it calls anomalies."""
    miss_rate: float | None = None
    """The share of the anomalies that it calls good."""

    @property
    def is_of_detector(self) -> bool:
        return self.false_alarm_rate is not None or self.miss_rate is not None

    @property
    def headline_accuracy(self) -> float | None:
        """None for a detector: most images are good, so one that finds nothing would look right."""
        return None if self.is_of_detector else self.accuracy

    @property
    def multi_label(self) -> bool:
        return self.mean_average_precision is not None

    def as_dict(self) -> dict[str, Any]:
        """The scores alone, without the fields that a subclass adds."""
        return {field.name: getattr(self, field.name) for field in fields(Scores)}


class CalibrationBin(NamedTuple):
    mean_confidence: float
    accuracy: float
    images: int


def effective_size(group_sizes: Sequence[int]) -> float:
    """Kish's effective sample size, if all images of a group are right or wrong together.

    Groups of equal size count once each. Unequal ones count less, since the large ones decide.
    """
    return sum(group_sizes) ** 2 / max(1, sum(size**2 for size in group_sizes))


def _effective_count(images: Iterable[ScoredImage]) -> float:
    sizes = Counter(image.group for image in images)
    alone = sizes.pop(None, 0)
    return effective_size([1] * alone + list(sizes.values()))


def compute_scores(
    images: Sequence[ScoredImage], classes: Sequence[str], listed: int = 0
) -> Scores:
    """There must be an image. `listed` also counts those that the model was trained on."""
    bins = calibration_bins(images)
    total_gap = sum(abs(confidence - accuracy) * count for confidence, accuracy, count in bins)
    return Scores(
        **_class_scores(images, classes),
        **_decision_scores(images),
        top5_accuracy=sum(image.in_top5 for image in images) / len(images),
        mean_confidence=sum(image.confidence for image in images) / len(images),
        calibration_error=total_gap / len(images),
        count=len(images),
        left_out=max(0, listed - len(images)),
        effective_count=_effective_count(images),
    )


def _class_scores(images: Sequence[ScoredImage], classes: Sequence[str]) -> dict[str, Any]:
    kind = label_kind(images[0])
    details = [image.multi_label for image in images if image.multi_label]
    # The model may predict a class that the dataset does not have.
    answered = {name for image in images for name in kind.classes_in(image.predicted)}
    answered |= {detail.top_class for detail in details}
    names = [*classes, *sorted(answered - set(classes))]
    class_index = {name: index for index, name in enumerate(names)}
    targets = kind.encode([image.label for image in images], class_index)
    predicted = kind.encode([image.predicted for image in images], class_index)
    counts = kind.count(targets, predicted, len(names))
    rows = _per_class_rows(counts, names, images)
    accuracy = sum(image.label == image.predicted for image in images) / len(images)
    scores = summarize(counts, accuracy)
    if details:
        scores["mean_average_precision"] = _add_ranking_scores(rows, targets, details)
    occurring = {
        name: row
        for name, row in rows.items()
        if row["count"] or row["predicted"] or row.get("most_confident")
    }
    return {**scores, "per_class": occurring}


def _add_ranking_scores(
    rows: dict[str, dict[str, float]],
    targets: NDArray[np.bool_],
    details: Sequence[MultiLabelDetails],
) -> float:
    """Give each row what only a multi-label model has. Returns the mean average precision."""
    from sklearn.metrics import average_precision_score  # Slow to import.

    top_counts = Counter(detail.top_class for detail in details)
    probabilities = np.stack([detail.probabilities for detail in details])
    for index, (name, row) in enumerate(rows.items()):
        row |= {"average_precision": 0.0, "most_confident": top_counts[name]}
        if row["count"]:
            precision = average_precision_score(targets[:, index], probabilities[:, index])
            row["average_precision"] = float(precision)
    precisions = [row["average_precision"] for row in rows.values() if row["count"]]
    return sum(precisions) / max(1, len(precisions))


def _per_class_rows(
    counts: NDArray[np.int64], names: list[str], images: Sequence[ScoredImage]
) -> dict[str, dict[str, float]]:
    kind = label_kind(images[0])
    labelled_as = defaultdict(list)
    predicted_as = defaultdict(list)
    for image in images:
        for name in kind.classes_in(image.label):
            labelled_as[name].append(image)
        for name in kind.classes_in(image.predicted):
            predicted_as[name].append(image)

    metrics = per_class(counts)
    labelled, predicted, _ = counts
    rows = {}
    for index, name in enumerate(names):
        rows[name] = {metric: float(values[index]) for metric, values in metrics.items()} | {
            "count": int(labelled[index]),
            "predicted": int(predicted[index]),
            "effective_count": _effective_count(labelled_as[name]),
            "effective_predicted": _effective_count(predicted_as[name]),
        }
    return rows


def _decision_scores(images: Sequence[ScoredImage]) -> dict[str, Any]:
    if images[0].decision is None:
        return {}
    accepted = [image for image in images if image.decision == "accept"]
    right = sum(image.label == image.predicted for image in accepted)
    return {
        "accepted_share": len(accepted) / len(images),
        "accepted_accuracy": right / len(accepted) if accepted else None,
        "effective_accepted": _effective_count(accepted),
        "unknown_share": sum(image.decision == "unknown" for image in images) / len(images),
    }


def calibration_bins(images: Sequence[ScoredImage]) -> list[CalibrationBin]:
    """Group the images by confidence into bins of equal width. Empty bins are left out."""
    confidences = np.array([image.confidence for image in images])
    is_correct = np.array([image.is_top_class_right for image in images])
    bin_indices = np.minimum(confidences * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    bins = []
    for index in np.unique(bin_indices):
        in_bin = bin_indices == index
        bins.append(
            CalibrationBin(
                mean_confidence=float(confidences[in_bin].mean()),
                accuracy=float(is_correct[in_bin].mean()),
                images=int(in_bin.sum()),
            )
        )
    return bins


def recall_scores(scores: Scores, card: ModelCard) -> dict[str, RecallScores]:
    found = {}
    for target in card.recall_targets:
        row = scores.per_class.get(target.label, defaultdict(float))
        cases = int(row["count"])
        hits = round(row["recall"] * cases)
        false_alarms = int(row["predicted"]) - hits
        others = scores.count - cases
        found[target.label] = RecallScores(
            target=target.recall,
            threshold=target.threshold,
            cases=cases,
            missed=cases - hits,
            recall=hits / cases if cases else None,
            false_alarms=false_alarms,
            false_alarm_rate=false_alarms / others if others else None,
            is_refuted=cases > 0 and refutes(hits / cases, row["effective_count"], target.recall),
        )
    return found


def refute_promise(scores: Scores, card: ModelCard) -> bool:
    """Whether the accepted images fall short of the model's target accuracy beyond chance."""
    if card.calibration is None or scores.accepted_accuracy is None:
        return False
    count = scores.effective_accepted or 0
    return refutes(scores.accepted_accuracy, count, card.calibration.target_accuracy)
