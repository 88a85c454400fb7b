"""The two kinds of labels: one class for each image, or any number of them.

A label has two forms. As text, in tables and reports, two labels compare with `==`. As a target,
it is one image's part of an array, from which the metrics follow.

The gate, reports and ONNX prediction use this file, so it must not import torch. The losses, which
have to, are in `objective.py`.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor


class Answers(NamedTuple):
    """What `LabelKind.decide` makes of the probabilities. `end_to_end.Outputs` has these fields."""

    label: "Tensor"
    applies: "Tensor"
    certainty: "Tensor"


class LabelKind(ABC):
    """What depends on how many classes can apply to an image. `label_kind` chooses one."""

    name: str
    has_class_thresholds: bool

    @abstractmethod
    def as_text(self, classes: Iterable[str]) -> str:
        """The label that stands for these classes, as the manifest has it."""

    @abstractmethod
    def classes_in(self, label: str) -> list[str]:
        """The inverse of `as_text`."""

    @abstractmethod
    def quoted(self, label: str) -> str:
        """The label inside a sentence."""

    @abstractmethod
    def targets(self, label_sets: Sequence[Sequence[int]], num_classes: int) -> NDArray[Any]:
        """A target for each set of class indices."""

    @abstractmethod
    def encode(self, labels: Sequence[str], class_index: Mapping[str, int]) -> NDArray[Any]:
        """A target for each label."""

    @abstractmethod
    def target_layout(self, num_classes: int) -> tuple[tuple[int, ...], int]:
        """The shape of one target, and the number that its values stay below."""

    @abstractmethod
    def count(
        self, targets: NDArray[Any], predicted: NDArray[Any], num_classes: int
    ) -> NDArray[np.int64]:
        """Three rows with a column per class: its support, its predictions and its true positives.

        Unlike ratios, counts add up over batches, ranks and groups of images.
        """

    @abstractmethod
    def guess_by_class(self, labels: Iterable[str], commonest: str) -> tuple[str, str]:
        """A constant answer, and a metric by class on which no way of guessing beats it."""

    @abstractmethod
    def probabilities(self, logits: "Tensor") -> "Tensor":
        """N x classes, like the logits."""

    @abstractmethod
    def decide(self, probabilities: "Tensor", class_thresholds: "Tensor") -> Answers:
        """`class_thresholds` are those of `ModelCard.class_thresholds`."""

    @abstractmethod
    def passing_score(
        self, probabilities: "Tensor", class_thresholds: "Tensor", index: int
    ) -> "Tensor":
        """The highest threshold for this class that gives it to each image, if the others stay."""

    @abstractmethod
    def predicted(self, answers: Answers) -> "Tensor":
        """The answers in the form of targets."""

    @abstractmethod
    def has_class(self, targets: "Tensor", index: int) -> "Tensor":
        """For each target."""

    def is_correct(self, answers: Answers, targets: "Tensor") -> "Tensor":
        """Whether the whole of each image's prediction is right."""
        return (self.predicted(answers) == targets).reshape(len(targets), -1).all(1)

    @abstractmethod
    def soft_targets(self, logits: "Tensor", targets: "Tensor", softening: float) -> "Tensor":
        """The probabilities to aim for, if each label is wrong with a chance of `softening`."""

    @abstractmethod
    def evidence(self, logits: "Tensor", index: int) -> "Tensor":
        """How strongly one image's logits speak for a class."""


class SingleLabel(LabelKind):
    """A label is the name of a class, and a target is its index. The classes share a softmax."""

    name = "single-label"
    has_class_thresholds = False

    def as_text(self, classes: Iterable[str]) -> str:
        (name,) = classes
        return name

    def classes_in(self, label: str) -> list[str]:
        return [label]

    def quoted(self, label: str) -> str:
        return f'"{label}"'

    def targets(self, label_sets: Sequence[Sequence[int]], num_classes: int) -> NDArray[Any]:
        return np.array([index for (index,) in label_sets], np.int64)

    def encode(self, labels: Sequence[str], class_index: Mapping[str, int]) -> NDArray[Any]:
        return np.array([class_index[label] for label in labels])

    def target_layout(self, num_classes: int) -> tuple[tuple[int, ...], int]:
        return (), num_classes

    def count(
        self, targets: NDArray[Any], predicted: NDArray[Any], num_classes: int
    ) -> NDArray[np.int64]:
        rows = (targets, predicted, targets[targets == predicted])
        return np.array([np.bincount(row, minlength=num_classes) for row in rows], np.int64)

    def guess_by_class(self, labels: Iterable[str], commonest: str) -> tuple[str, str]:
        return commonest, "balanced_accuracy"

    def probabilities(self, logits: "Tensor") -> "Tensor":
        return logits.softmax(1)

    def decide(self, probabilities: "Tensor", class_thresholds: "Tensor") -> Answers:
        """The class that passes its threshold by the largest factor, or else the most probable."""
        no_columns = probabilities[:, :0].bool()
        if not len(class_thresholds):
            return Answers(probabilities.argmax(1), no_columns, probabilities.amax(1))
        factors = probabilities / class_thresholds
        label = factors.where(factors >= 1, probabilities).argmax(1, keepdim=True)
        return Answers(label.flatten(), no_columns, probabilities.gather(1, label).flatten())

    def passing_score(
        self, probabilities: "Tensor", class_thresholds: "Tensor", index: int
    ) -> "Tensor":
        factors = probabilities / class_thresholds
        factors[:, index] = 1
        return probabilities[:, index] / factors.amax(1)

    def predicted(self, answers: Answers) -> "Tensor":
        return answers.label

    def has_class(self, targets: "Tensor", index: int) -> "Tensor":
        return targets == index

    def soft_targets(self, logits: "Tensor", targets: "Tensor", softening: float) -> "Tensor":
        others = logits.new_full(logits.shape, softening / max(1, logits.shape[1] - 1))
        return others.scatter_(1, targets[:, None].long(), 1 - softening)

    def evidence(self, logits: "Tensor", index: int) -> "Tensor":
        """Softmax ignores what raises all logits alike, so that is no evidence."""
        return logits[index] - logits.mean()


class MultiLabel(LabelKind):
    """A label is a sorted JSON list, and a target a row of booleans. Each class has a sigmoid."""

    name = "multi-label"
    has_class_thresholds = True

    def as_text(self, classes: Iterable[str]) -> str:
        return json.dumps(sorted(classes), ensure_ascii=False)

    def classes_in(self, label: str) -> list[str]:
        return list(json.loads(label))

    def quoted(self, label: str) -> str:
        return label

    def targets(self, label_sets: Sequence[Sequence[int]], num_classes: int) -> NDArray[Any]:
        matrix = np.zeros((len(label_sets), num_classes), bool)
        for row, indices in zip(matrix, label_sets, strict=True):
            row[list(indices)] = True
        return matrix

    def encode(self, labels: Sequence[str], class_index: Mapping[str, int]) -> NDArray[Any]:
        label_sets = [[class_index[name] for name in self.classes_in(label)] for label in labels]
        return self.targets(label_sets, len(class_index))

    def target_layout(self, num_classes: int) -> tuple[tuple[int, ...], int]:
        return (num_classes,), 2

    def count(
        self, targets: NDArray[Any], predicted: NDArray[Any], num_classes: int
    ) -> NDArray[np.int64]:
        matrices = (targets, predicted, targets & predicted)
        return np.array([matrix.sum(0) for matrix in matrices], np.int64)

    def guess_by_class(self, labels: Iterable[str], commonest: str) -> tuple[str, str]:
        every_class = {name for label in labels for name in self.classes_in(label)}
        return self.as_text(every_class), "macro_f1"

    def probabilities(self, logits: "Tensor") -> "Tensor":
        return logits.sigmoid()

    def decide(self, probabilities: "Tensor", class_thresholds: "Tensor") -> Answers:
        applies = probabilities >= class_thresholds
        certainty = probabilities.where(applies, 1 - probabilities).prod(1)
        return Answers(probabilities.argmax(1), applies, certainty)

    def passing_score(
        self, probabilities: "Tensor", class_thresholds: "Tensor", index: int
    ) -> "Tensor":
        return probabilities[:, index]

    def predicted(self, answers: Answers) -> "Tensor":
        return answers.applies

    def has_class(self, targets: "Tensor", index: int) -> "Tensor":
        return targets[:, index].bool()

    def soft_targets(self, logits: "Tensor", targets: "Tensor", softening: float) -> "Tensor":
        return logits.new_full(logits.shape, softening).masked_fill_(targets.bool(), 1 - softening)

    def evidence(self, logits: "Tensor", index: int) -> "Tensor":
        return logits[index]


SINGLE_LABEL = SingleLabel()
MULTI_LABEL = MultiLabel()


class _Labelled(Protocol):
    @property
    def multi_label(self) -> object: ...


def label_kind(source: _Labelled) -> LabelKind:
    """The kind of a model's card or a dataset, or of an image or scores that came from one."""
    return MULTI_LABEL if source.multi_label else SINGLE_LABEL


def per_class(counts: NDArray[Any]) -> dict[str, NDArray[np.float64]]:
    """Each class's precision, recall and F1. A ratio of zero to zero is taken as zero."""
    support, predicted, true_positives = counts
    return {
        "precision": true_positives / np.maximum(predicted, 1),
        "recall": true_positives / np.maximum(support, 1),
        "f1": 2 * true_positives / np.maximum(support + predicted, 1),
    }


def summarize(counts: NDArray[Any], accuracy: float) -> dict[str, float]:
    """The metrics of `LabelKind.count`. `accuracy` is the share of images that are wholly right.

    Macro-F1 includes a class that has no images if it was predicted, so that mistake counts. Where
    no image has a label, there is no class to average over, and the accuracy stands in.
    """
    support, predicted, _ = counts
    scores = per_class(counts)
    f1 = scores["f1"][support + predicted > 0]
    recall = scores["recall"][support > 0]
    return {
        "accuracy": accuracy,
        "macro_f1": float(f1.mean()) if len(f1) else accuracy,
        "balanced_accuracy": float(recall.mean()) if len(recall) else accuracy,
    }
