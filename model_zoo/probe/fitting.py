"""From the features of all images to a head, whose penalty cross-validation chooses."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..model.objective import Objective, score
from ..recipes import Recipe
from .features import Features, resident_on
from .regression import Regression
from .sampling import covering_sample, rarest_classes

_PENALTIES = (1.0, 0.2, 0.04, 0.008, 0.0016)
"""From strong to weak, so that each fit starts near its optimum."""
_TOLERANCE = 0.01
"""The weakest penalty within this fraction of the best loss wins: it finds rare classes better."""
_TEMPERATURES = tuple(2 ** (step / 4) for step in range(-20, 9))

_MAX_HELD_OUT_IMAGES = 20_000
_MAX_EMBEDDINGS = 5_000
_FITS_PER_SEARCH = 5
_STEPS_PER_FIT = 12
"""The passes that a fit of many classes usually takes. Only the display of progress uses these."""
_PROGRESS_SECONDS = 1.0


def fit_folds(
    regression: Regression, folds: Tensor, num_folds: int, balance: Tensor
) -> Iterator[tuple[float, Tensor, Tensor]]:
    """Yield each penalty, a model for each fold that leaves it out, and the held-out logits.

    `folds` has each image's fold, or -1 if it is never held out. `balance` has its weight.
    """
    is_trained_on = folds[:, None] != torch.arange(num_folds, device=folds.device)
    weights = regression.zero_weights(num_folds)
    for penalty in _PENALTIES:
        weights = regression.fit(weights, is_trained_on * balance[:, None], penalty)
        yield penalty, weights, regression.held_out_logits(weights, folds)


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
    """Weaken the penalty until the held-out loss rises."""
    num_folds = int(folds.max()) + 1
    if num_folds == 0:
        no_logits = torch.empty(0, objective.num_classes, device=labels.device)
        start = regression.zero_weights(1)
        return CrossValidation(penalty=_PENALTIES[2], loss=0, mean_weights=start, logits=no_logits)

    is_held_out = folds >= 0
    best_loss = math.inf
    for penalty, weights, logits in fit_folds(regression, folds, num_folds, balance):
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


@dataclass(frozen=True, kw_only=True)
class ProbeData:
    features: Features
    labels: Tensor
    rows: NDArray[np.void]
    """Each image's `PROBE_ROW`."""
    num_train: int
    """The images after the first `num_train` are the validation split."""
    embedding_width: int
    """The features start with this many values of the embedding. 0 if they do not hold it."""
    copies: Sequence[int] = ()
    """The images that repeat an earlier one. They are no further evidence for calibration."""
    class_token_width: int = 0
    """The features start with this many values of a transformer's last class token."""


@dataclass(frozen=True, kw_only=True)
class FittedProbe:
    """Checkpoints store these fields by name, so the names cannot change."""

    head: dict[str, Tensor]
    """Fitted on the training and the validation images."""
    penalty: float
    scores: dict[str, float] | None
    """The out-of-fold scores."""
    held_out: dict[str, Tensor]
    """The arrays of `HELD_OUT_FILE`."""
    train_head: dict[str, Tensor] | None
    """Fitted on the training images alone. Fine-tuning starts from it."""
    val_scores: dict[str, float] | None
    """The validation scores of `train_head`, which fine-tuning has to beat."""
    steps: int
    """The number of images whose features this job computed."""


class _Progress:
    """Counts the passes of each search's fits, and of the last fit. One that ends early jumps."""

    def __init__(self, searches: int, on_progress: Callable[[int, int], None]) -> None:
        self._searched_fits = searches * _FITS_PER_SEARCH
        self._on_progress = on_progress
        self._is_searching = True
        self._done = 0
        self._next_time = 0.0

    def end_searches(self) -> None:
        self._is_searching = False

    def report(self, search: int, fit: int, passes: int) -> None:
        fits = self._searched_fits
        if self._is_searching:
            fits = min(fits, search * _FITS_PER_SEARCH + fit)
        self._done = max(self._done, fits * _STEPS_PER_FIT + min(passes, _STEPS_PER_FIT))
        if time.monotonic() >= self._next_time:
            self._next_time = time.monotonic() + _PROGRESS_SECONDS
            self._on_progress(self._done, (self._searched_fits + 1) * _STEPS_PER_FIT)


def fit_probe(
    data: ProbeData,
    objective: Objective,
    recipe: Recipe,
    on_chunk: Callable[[], None],
    on_progress: Callable[[int, int], None] = lambda _done, _total: None,
) -> FittedProbe:
    """`on_progress` gets the steps done and their total, about once a second."""
    labels = data.labels
    torch.manual_seed(recipe.seed)
    folds = torch.from_numpy(data.rows["fold"].astype(np.int64)).to(labels.device)
    balance = class_balance(labels) if recipe.balance else torch.ones_like(labels).float()

    # The class token knows what an object is, and the other features know its texture. With few
    # images of objects, they would drown it out. So cross-validation decides how much it counts.
    candidates = []
    features = resident_on(labels.device, data.features)
    emphases = dict.fromkeys((data.class_token_width, 0))
    progress = _Progress(len(emphases), on_progress)
    for search, emphasized in enumerate(emphases):
        on_pass = partial(progress.report, search)
        regression = Regression(features, labels, objective, on_chunk, emphasized, on_pass)
        validated = cross_validate(regression, objective, labels, folds, balance)
        candidates.append((validated, regression))
    chosen, regression = min(candidates, key=lambda candidate: candidate[0].loss)
    progress.end_searches()
    weights = regression.fit(chosen.mean_weights, balance[:, None], chosen.penalty)
    held_out_labels = labels[folds >= 0]

    train_head = None
    val_scores = None
    is_val = torch.arange(len(labels), device=labels.device) >= data.num_train
    if not recipe.head_only and is_val.any():
        # From zero, since a start from `weights` would leave a trace of the validation labels.
        start = regression.zero_weights(1)
        train_weights = regression.fit(start, (balance * ~is_val)[:, None], chosen.penalty)
        val_logits = regression.held_out_logits(train_weights, is_val.long() - 1)
        train_head = vars(regression.head(train_weights[..., 0]))
        val_scores = score(objective, val_logits, labels[is_val])

    return FittedProbe(
        head=vars(regression.head(weights[..., 0])),
        penalty=chosen.penalty,
        scores=score(objective, chosen.logits, held_out_labels) if len(chosen.logits) else None,
        held_out=held_out_arrays(data, objective, chosen.logits, held_out_labels),
        train_head=train_head,
        val_scores=val_scores,
        steps=len(data.features.new),
    )


def class_balance(labels: Tensor) -> Tensor:
    """A weight for each image, with a mean of one, that gives every class the same sum."""
    inverse_counts = 1 / labels.bincount()[labels]
    return inverse_counts / inverse_counts.mean()


def held_out_arrays(
    data: ProbeData, objective: Objective, logits: Tensor, held_out_labels: Tensor
) -> dict[str, Tensor]:
    """Images are in the order of their digests, so every n-th one is a random sample."""
    is_copy = np.isin(np.flatnonzero(data.rows["fold"] >= 0), data.copies)
    distinct = np.flatnonzero(~is_copy)
    scored = distinct[:: max(1, math.ceil(len(distinct) / _MAX_HELD_OUT_IMAGES))]
    labels = data.labels.cpu().numpy()
    targets = objective.targets(torch.arange(int(labels.max()) + 1, device=data.labels.device))
    classes = rarest_classes(labels, targets.cpu().numpy())[labels]
    embedded = covering_sample(classes, _MAX_EMBEDDINGS)
    return {
        "logits": logits.cpu()[scored],
        "labels": objective.targets(held_out_labels).cpu().long()[scored],
        "images": torch.from_numpy(np.flatnonzero(data.rows["fold"] >= 0)[scored]),
        "embeddings": data.features.take(embedded)[:, : data.embedding_width].clone(),
        "groups": torch.from_numpy(data.rows["group"][embedded]),
        "embedded_classes": torch.from_numpy(classes[embedded]),
    }
