"""Choosing the head's penalty by its out-of-fold loss."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..objective import Objective
from .regression import Regression

_PENALTIES = (1.0, 0.2, 0.04, 0.008, 0.0016)
"""From strong to weak, so that each fit starts near its optimum."""
_TOLERANCE = 0.01
"""The weakest penalty within this fraction of the best loss wins: it finds rare classes better."""
_TEMPERATURES = tuple(2 ** (step / 4) for step in range(-20, 9))


@dataclass(frozen=True, kw_only=True)
class CrossValidation:
    penalty: float
    loss: float
    mean_weights: Tensor
    """The mean of the folds' models. A fit on all images starts from it."""
    logits: Tensor
    """For each image that is in a fold, the logits of the model that left that fold out."""


def cross_validate(
    regression: Regression, objective: Objective, labels: Tensor, folds: Tensor, balance: Tensor
) -> CrossValidation:
    """`folds` has each image's fold, or -1 if it is never held out. `balance` has its weight."""
    num_folds = int(folds.max()) + 1
    if num_folds == 0:
        no_logits = torch.empty(0, objective.num_classes, device=labels.device)
        start = regression.zero_weights(1)
        return CrossValidation(penalty=_PENALTIES[2], loss=0, mean_weights=start, logits=no_logits)

    is_held_out = folds >= 0
    is_trained_on = folds[:, None] != torch.arange(num_folds, device=folds.device)
    weights = regression.zero_weights(num_folds)
    best_loss = math.inf
    for penalty in _PENALTIES:
        weights = regression.fit(weights, is_trained_on * balance[:, None], penalty)
        logits = regression.held_out_logits(weights, folds)
        loss = _calibrated_loss(objective, logits, labels[is_held_out], balance[is_held_out])
        if loss > best_loss * (1 + _TOLERANCE):
            break
        best_loss = min(loss, best_loss)
        mean_weights = weights.mean(2, keepdim=True)
        best = CrossValidation(penalty=penalty, loss=loss, mean_weights=mean_weights, logits=logits)
    return best


def _calibrated_loss(
    objective: Objective, logits: Tensor, labels: Tensor, balance: Tensor
) -> float:
    """The loss at the best temperature. The model is calibrated later, so only this loss counts."""
    losses = [objective.losses(logits / temperature, labels) for temperature in _TEMPERATURES]
    return min((each * balance).sum().item() for each in losses)
