"""The loss and the scores of training, for each kind of label in `labels.py`."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..job import LABEL_SETS_FILE, JobSpec
from .labels import MULTI_LABEL, SINGLE_LABEL, LabelKind, label_kind, summarize


class Objective:
    """One label per image: softmax and cross-entropy. `labels` are class indices."""

    def __init__(self, num_classes: int) -> None:
        self.num_classes = num_classes

    def targets(self, labels: Tensor) -> Tensor:
        """The labels as a model's held-out predictions store them."""
        return labels

    def losses(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        """Each image's loss. `logits` is N x classes, or N x classes x models."""
        if logits.ndim == 3:
            labels = labels[:, None].expand(-1, logits.shape[2])
        return functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)

    def summed_loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        return functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)

    def is_correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits.argmax(1) == labels

    def predicted_classes(self, logits: Tensor) -> list[int]:
        """From the logits of one image."""
        return [int(logits.argmax())]

    def counts(self, logits: Tensor, labels: Tensor) -> NDArray[np.int64]:
        """Each class's support, predictions and true positives."""
        predictions = logits.argmax(1)
        return SINGLE_LABEL.count(labels.cpu().numpy(), predictions.cpu().numpy(), self.num_classes)


class MultiLabelObjective(Objective):
    """A sigmoid and binary cross-entropy for each class. `labels` are rows of `label_sets`.

    An image counts as correct if all of its labels are.
    """

    def __init__(self, label_sets: Tensor) -> None:
        super().__init__(label_sets.shape[1])
        self._label_sets = label_sets

    def targets(self, labels: Tensor) -> Tensor:
        return self._label_sets[labels]

    def losses(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        targets = self.targets(labels).float()
        targets = targets * (1 - smoothing) + smoothing / self.num_classes
        if logits.ndim == 3:
            targets = targets[:, :, None].expand_as(logits)
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)

    def summed_loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        return self.losses(logits, labels, smoothing).sum()

    def is_correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ((logits > 0) == self.targets(labels)).all(1)

    def predicted_classes(self, logits: Tensor) -> list[int]:
        return (logits > 0).nonzero().flatten().tolist()

    def counts(self, logits: Tensor, labels: Tensor) -> NDArray[np.int64]:
        targets = self.targets(labels)
        predicted = logits > 0
        return torch.stack([targets, predicted, targets & predicted]).sum(1).cpu().numpy()


def make_objective(
    kind: LabelKind, label_sets: NDArray[np.bool_], device: torch.device
) -> Objective:
    """`label_sets` has a row for each value of `labels`, and a column for each class."""
    if kind is MULTI_LABEL:
        return MultiLabelObjective(torch.from_numpy(label_sets).to(device))
    return Objective(label_sets.shape[1])


def load_objective(folder: Path, job: JobSpec, device: torch.device) -> Objective:
    kind = label_kind(job.card)
    if kind is SINGLE_LABEL:  # Its job has no file of label sets.
        return Objective(len(job.card.classes))
    return make_objective(kind, np.load(folder / LABEL_SETS_FILE), device)


def score(objective: Objective, logits: Tensor, labels: Tensor) -> dict[str, float]:
    """The scores of logits that are all at hand."""
    accuracy = objective.is_correct(logits, labels).double().mean().item()
    loss = objective.losses(logits, labels).mean().item()
    return {**summarize(objective.counts(logits, labels), accuracy), "loss": loss}
