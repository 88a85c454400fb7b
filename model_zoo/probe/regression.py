"""Logistic regression with an L2 penalty, by L-BFGS, on features that are read in chunks.

Several models, such as those of all folds, are fitted together, in one pass over the features.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import PixkilnError
from ..model.objective import Objective
from .features import Features

_CHUNK_IMAGES = 2048
MAX_RESIDENT_BYTES = 2**31
"""Up to this size, the standardized features are kept. Otherwise each pass computes them."""
_MIN_STD_OF_MEDIAN = 0.05
"""A feature that hardly varies is not scaled up further, since it is mostly rounding error."""
_SAMPLE_IMAGES = 4096
_PRECONDITIONED_AXES = 128
_TYPICAL_CURVATURE = 0.03
"""A rough mean of p(1 - p) at the optimum. It affects only how fast the fit converges."""
_BIAS_FEATURE = 0.3
_MAX_ITERATIONS = 40
_HISTORY = 7

_MANY_CLASSES = 32
"""Above this, passes are slow, and the typical curvature is far too high."""
_CURVATURE_KEPT = 0.3
"""The share of the curvature at a fit's start that is left at its optimum."""
_FIRST_STEP = 0.1
_TOLERANCE = 1e-3
"""A fit of many classes ends when it could lower its loss by about this fraction at most."""
_NEGLIGIBLE = 1e-20
_BASIS_PAYS_AFTER_PASSES = 100


class _ConvergedError(Exception):
    pass


class _Evaluation(NamedTuple):
    loss: float
    gradient: Tensor
    curvature: float
    """The mean of p(1 - p). It is measured only for many classes."""


@dataclass(frozen=True)
class LinearHead:
    """A head for the features as the backbone gives them."""

    weight: Tensor
    bias: Tensor


class Regression:
    """Weights are (width + 1) x classes x models, for standardized features and a constant one.

    With fewer images than features, their first dimension may be a basis of the images instead.

    `on_chunk` is called before each chunk of the features. It may raise to stop the fit.
    `on_pass` is called before each pass of a fit, with the numbers of both, counted from 0.
    The first `emphasized` features are scaled up until they have half of the total variance.
    """

    def __init__(
        self,
        features: Features,
        labels: Tensor,
        objective: Objective,
        on_chunk: Callable[[], None],
        emphasized: int = 0,
        on_pass: Callable[[int, int], None] = lambda _fit, _pass: None,
    ) -> None:
        self._features = features
        self._labels = labels
        self._objective = objective
        self._on_chunk = on_chunk
        self._device = labels.device
        starts = range(0, len(features), _CHUNK_IMAGES)
        self._parts = [slice(start, start + _CHUNK_IMAGES) for start in starts]
        self._mean, self._scale = self._statistics()
        if emphasized:
            for half in (self._scale[:emphasized], self._scale[emphasized:]):
                half *= math.sqrt(features.width / 2 / len(half))
        self._has_many_classes = objective.num_classes > _MANY_CLASSES
        self._basis: Tensor | None = None
        self._resident: list[Tensor] | None = None
        fits_in_memory = 4 * len(features) * features.width <= MAX_RESIDENT_BYTES
        if fits_in_memory and self._basis_pays():
            # The best weights lie in the span of the images, which has far fewer dimensions.
            self._basis, coordinates = torch.linalg.qr(self._standardized(slice(None)).T)
            self._resident = list(coordinates.T.contiguous().split(_CHUNK_IMAGES))
        elif fits_in_memory:
            self._resident = [self._standardized(part) for part in self._parts]
        self._axes, self._variances = self._principal_axes()
        self._on_pass = on_pass
        self._fits = self._passes = 0

    def zero_weights(self, num_models: int) -> Tensor:
        shape = (len(self._axes), self._objective.num_classes, num_models)
        return torch.zeros(shape, device=self._device)

    def fit(self, start: Tensor, image_weights: Tensor, penalty: float) -> Tensor:
        """`image_weights` is images x models. An image of weight 0 is left out of that model."""
        self._fits += 1
        self._passes = 0
        if self._has_many_classes:
            return self._fit_many_classes(start, image_weights, penalty)
        precondition = self._preconditioner(_TYPICAL_CURVATURE, penalty)
        offset = torch.zeros_like(start, requires_grad=True)

        def closure() -> float:
            weights = start + precondition(offset.detach())
            loss, gradient, _ = self._evaluate(weights, image_weights, penalty)
            offset.grad = precondition(gradient)
            return loss

        _optimizer(offset).step(closure)
        return start + precondition(offset.detach())

    def _fit_many_classes(self, start: Tensor, image_weights: Tensor, penalty: float) -> Tensor:
        """A pass takes long here, so the fit needs few, and ends once little is left to gain."""
        first = self._evaluate(start, image_weights, penalty)
        # Most of the probabilities are nearly zero, so the curvature is far below the typical one.
        curvature = min(_TYPICAL_CURVATURE, _CURVATURE_KEPT * first.curvature)
        precondition = self._preconditioner(curvature, penalty)
        # L-BFGS scales its first step to a sum of one, and needs several passes to lengthen it.
        unit = _FIRST_STEP * precondition(first.gradient).abs().sum().item()
        offset = torch.zeros_like(start, requires_grad=True)
        best_loss, best = first.loss, start

        def closure() -> float:
            nonlocal best_loss, best
            loss, gradient, _ = first
            if offset.any():
                weights = start + unit * precondition(offset.detach())
                loss, gradient, _ = self._evaluate(weights, image_weights, penalty)
                if loss < best_loss:
                    best_loss, best = loss, weights
            gradient = precondition(gradient)
            if gradient.square().sum() / 2 <= _TOLERANCE * loss:
                raise _ConvergedError
            offset.grad = unit * gradient
            return loss

        with suppress(_ConvergedError):
            _optimizer(offset).step(closure)
        return best

    def _preconditioner(self, curvature: float, penalty: float) -> Callable[[Tensor], Tensor]:
        # Features are strongly correlated. Shrinking the steps along their principal axes lets
        # L-BFGS converge in tens of iterations, where it would take hundreds.
        shrink = (1 + curvature * self._variances / penalty).rsqrt()

        def precondition(values: Tensor) -> Tensor:
            flat = values.flatten(1)
            change = self._axes @ ((shrink - 1)[:, None] * (self._axes.T @ flat))
            return (flat + change).view_as(values) / math.sqrt(penalty)

        return precondition

    def held_out_logits(self, weights: Tensor, models: Tensor) -> Tensor:
        """The logits of each image whose entry in `models` is not -1, from that model."""
        logits = []
        for part, chunk in self._chunks():
            is_held_out = models[part] >= 0
            of_all_models = torch.tensordot(chunk[is_held_out], weights, 1)
            rows = torch.arange(len(of_all_models), device=self._device)
            logits.append(of_all_models[rows, :, models[part][is_held_out]])
        return torch.cat(logits)

    def head(self, weights: Tensor) -> LinearHead:
        """Fold the standardization into one model's weights, which have no third dimension."""
        if self._basis is not None:
            weights = self._basis @ weights
        weight = weights[:-1].double() * self._scale.double()[:, None]
        bias = weights[-1] * _BIAS_FEATURE - self._mean.double() @ weight
        return LinearHead(weight.T.float().cpu(), bias.float().cpu())

    def _evaluate(self, weights: Tensor, image_weights: Tensor, penalty: float) -> _Evaluation:
        self._on_pass(self._fits - 1, self._passes)
        self._passes += 1
        loss = penalty / 2 * weights.square().sum().item()
        gradient = penalty * weights
        curvature = torch.zeros((), device=self._device)
        for part, chunk in self._chunks():
            labels, chunk_weights = self._labels[part], image_weights[part]
            if self._has_many_classes and not (is_used := chunk_weights.any(1)).all():
                chunk, labels, chunk_weights = (
                    chunk[is_used],
                    labels[is_used],
                    chunk_weights[is_used],
                )
            logits = torch.tensordot(chunk, weights, 1).requires_grad_()
            chunk_loss = (self._objective.losses(logits, labels) * chunk_weights).sum()
            (logit_gradient,) = torch.autograd.grad(chunk_loss, logits)
            if self._has_many_classes:
                # Many processors take a hundred times as long to multiply a denormal number.
                logit_gradient = torch.nn.functional.hardshrink(logit_gradient, _NEGLIGIBLE)
                errors = logit_gradient.abs()  # The image's weight times either p or 1 - p.
                image_weight = chunk_weights[:, None].clamp(min=_NEGLIGIBLE)
                curvature += (errors * (1 - errors / image_weight)).sum()
            gradient += torch.tensordot(chunk.T, logit_gradient, 1)
            loss += chunk_loss.item()
        num_logits = len(self._labels) * weights[0].numel()
        return _Evaluation(loss, gradient, curvature.item() / num_logits)

    def _basis_pays(self) -> bool:
        images, width = len(self._features), self._features.width
        # A pass with few classes is no cheaper: it fits all folds at once, and waits for memory.
        saved_per_pass = (width - images) * max(self._objective.num_classes, _MANY_CLASSES)
        return images * width <= _BASIS_PAYS_AFTER_PASSES * saved_per_pass

    def _chunks(self) -> Iterator[tuple[slice, Tensor]]:
        for number, part in enumerate(self._parts):
            self._on_chunk()
            yield part, self._resident[number] if self._resident else self._standardized(part)

    def _standardized(self, part: slice) -> Tensor:
        """Rows of about unit length, so that a penalty means the same for any width."""
        rows = (self._features.take(part).to(self._device).float() - self._mean) * self._scale
        return torch.nn.functional.pad(rows, (0, 1), value=_BIAS_FEATURE)

    def _statistics(self) -> tuple[Tensor, Tensor]:
        sums = torch.zeros(2, self._features.width, dtype=torch.float64, device=self._device)
        for part in self._parts:
            self._on_chunk()
            rows = self._features.take(part).to(self._device).double()
            sums += torch.stack([rows.sum(0), rows.square().sum(0)])
        if not sums.isfinite().all():
            raise PixkilnError("The backbone's features are not finite. Set precision to fp32.")
        mean, mean_square = sums / len(self._features)
        std = (mean_square - mean.square()).clamp(min=0).sqrt()
        varying = std[std > 0]
        min_std = _MIN_STD_OF_MEDIAN * varying.median().item() if len(varying) else 1.0
        scale = 1 / (std.clamp(min=min_std) * math.sqrt(self._features.width))
        return mean.float(), scale.float()

    def _principal_axes(self) -> tuple[Tensor, Tensor]:
        """The main axes, as columns, and the sum of squares of all images along each."""
        stride = math.ceil(len(self._features) / _SAMPLE_IMAGES)
        sample = self._standardized(slice(None, None, stride))
        rank = min(_PRECONDITIONED_AXES, *sample.shape)
        _, singular_values, axes = torch.svd_lowrank(sample, rank)
        if self._basis is not None:
            axes = self._basis.T @ axes
        return axes, singular_values.square() * stride


class _Lbfgs(torch.optim.LBFGS):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """torch's own imports its compiler, which takes as long as a small dataset's fit."""
        self.param_groups.append(self.defaults | param_group)


def _optimizer(offset: Tensor) -> torch.optim.LBFGS:
    return _Lbfgs(
        [offset], max_iter=_MAX_ITERATIONS, history_size=_HISTORY, line_search_fn="strong_wolfe"
    )
