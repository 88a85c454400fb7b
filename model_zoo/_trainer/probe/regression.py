"""Logistic regression with an L2 penalty, by L-BFGS, on features that are read in chunks.

Several models, such as those of all folds, are fitted together, in one pass over the features.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._errors import PixkilnError
from ..objective import Objective
from .features import Features

_CHUNK_IMAGES = 2048
MAX_RESIDENT_BYTES = 2**31
"""Up to this size, the features stay on the device. Otherwise each pass reads them from disk."""
_MIN_STD_OF_MEDIAN = 0.05
"""A feature that hardly varies is not scaled up further, since it is mostly rounding error."""
_SAMPLE_IMAGES = 4096
_PRECONDITIONED_AXES = 128
_TYPICAL_CURVATURE = 0.03
"""A rough mean of p(1 - p) at the optimum. It affects only how fast the fit converges."""
_BIAS_FEATURE = 0.3
_MAX_ITERATIONS = 40
_HISTORY = 7


@dataclass(frozen=True)
class LinearHead:
    """A head for the features as the backbone gives them."""

    weight: Tensor
    bias: Tensor


class Regression:
    """Weights are (width + 1) x classes x models, for standardized features and a constant one.

    `on_chunk` is called before each chunk of the features. It may raise to stop the fit.
    The first `emphasized` features are scaled up until they have half of the total variance.
    """

    def __init__(
        self,
        features: Features,
        labels: Tensor,
        objective: Objective,
        on_chunk: Callable[[], None],
        emphasized: int = 0,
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
        self._resident: list[Tensor] | None = None
        if 4 * len(features) * features.width <= MAX_RESIDENT_BYTES:
            self._resident = [self._standardized(part) for part in self._parts]
        self._axes, self._variances = self._principal_axes()

    def zero_weights(self, num_models: int) -> Tensor:
        shape = (self._features.width + 1, self._objective.num_classes, num_models)
        return torch.zeros(shape, device=self._device)

    def fit(self, start: Tensor, image_weights: Tensor, penalty: float) -> Tensor:
        """`image_weights` is images x models. An image of weight 0 is left out of that model."""
        # Features are strongly correlated. Shrinking the steps along their principal axes lets
        # L-BFGS converge in tens of iterations, where it would take hundreds.
        shrink = (1 + _TYPICAL_CURVATURE * self._variances / penalty).rsqrt()

        def precondition(values: Tensor) -> Tensor:
            flat = values.flatten(1)
            change = self._axes @ ((shrink - 1)[:, None] * (self._axes.T @ flat))
            return (flat + change).view_as(values) / math.sqrt(penalty)

        offset = torch.zeros_like(start, requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [offset], max_iter=_MAX_ITERATIONS, history_size=_HISTORY, line_search_fn="strong_wolfe"
        )

        def closure() -> float:
            weights = start + precondition(offset.detach())
            loss, gradient = self._loss_and_gradient(weights, image_weights, penalty)
            offset.grad = precondition(gradient)
            return loss

        optimizer.step(closure)
        return start + precondition(offset.detach())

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
        """Fold the standardization into one model's weights, which are (width + 1) x classes."""
        weight = weights[:-1].double() * self._scale.double()[:, None]
        bias = weights[-1] * _BIAS_FEATURE - self._mean.double() @ weight
        return LinearHead(weight.T.float().cpu(), bias.float().cpu())

    def _loss_and_gradient(
        self, weights: Tensor, image_weights: Tensor, penalty: float
    ) -> tuple[float, Tensor]:
        loss = penalty / 2 * weights.square().sum().item()
        gradient = penalty * weights
        for part, chunk in self._chunks():
            logits = torch.tensordot(chunk, weights, 1).requires_grad_()
            losses = self._objective.losses(logits, self._labels[part])
            chunk_loss = (losses * image_weights[part]).sum()
            (logit_gradient,) = torch.autograd.grad(chunk_loss, logits)
            gradient += torch.tensordot(chunk.T, logit_gradient, 1)
            loss += chunk_loss.item()
        return loss, gradient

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
        return axes, singular_values.square() * stride
