"""The loss and the scores of training, for one label per image or for several."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..job import LABEL_SETS_FILE, JobSpec
from .labels import count_per_class, per_class, summarize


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

    def counts(self, logits: Tensor, labels: Tensor) -> NDArray[np.int64]:
        """Each class's support, predictions and true positives."""
        predictions = logits.argmax(1)
        return count_per_class(labels.cpu().numpy(), predictions.cpu().numpy(), self.num_classes)

    def scores(self, counts: NDArray[np.int64], accuracy: float) -> dict[str, float]:
        return {**summarize(counts), "accuracy": accuracy}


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

    def counts(self, logits: Tensor, labels: Tensor) -> NDArray[np.int64]:
        targets = self.targets(labels)
        predicted = logits > 0
        return torch.stack([targets, predicted, targets & predicted]).sum(1).cpu().numpy()

    def scores(self, counts: NDArray[np.int64], accuracy: float) -> dict[str, float]:
        """With only negatives to go by, each average is the accuracy."""
        support, predicted, _ = counts
        by_class = per_class(counts)
        f1 = by_class["f1"][support + predicted > 0]
        recall = by_class["recall"][support > 0]
        return {
            "accuracy": accuracy,
            "macro_f1": float(f1.mean()) if len(f1) else accuracy,
            "balanced_accuracy": float(recall.mean()) if len(recall) else accuracy,
        }


def load_objective(folder: Path, job: JobSpec, device: torch.device) -> Objective:
    if not job.card.multi_label:
        return Objective(len(job.card.classes))
    label_sets = torch.from_numpy(np.load(folder / LABEL_SETS_FILE))
    return MultiLabelObjective(label_sets.to(device))


def score(objective: Objective, logits: Tensor, labels: Tensor) -> dict[str, float]:
    """The scores of logits that are all at hand."""
    accuracy = objective.is_correct(logits, labels).double().mean().item()
    loss = objective.losses(logits, labels).mean().item()
    return {**objective.scores(objective.counts(logits, labels), accuracy), "loss": loss}
