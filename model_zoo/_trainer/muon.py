"""The Muon optimizer for convolution filters: momentum with a roughly orthogonalized update.

It does not inherit from torch.optim.Optimizer, because creating one imports torch's compiler,
which takes as long as a whole run of these recipes on a GPU. It has the part of that interface
that the trainer uses.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .context import supports_bfloat16

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 3
_VELOCITY_KEY = "velocity"


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push every singular value of each matrix in a batch toward one, by Newton-Schulz steps."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / (wide.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if wide.is_cuda and supports_bfloat16(wide.device):
        wide = wide.bfloat16()
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = wide @ wide.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.baddbmm(wide, polynomial, wide, beta=linear)
    result = wide.mT if is_tall else wide
    return result.to(matrices.dtype)


class Muon:
    """A parameter group without `use_muon` gets SGD with Nesterov momentum and weight decay."""

    # torch's loss scaler then leaves unscaling to `step`, and need not wait for the GPU to learn
    # whether the gradients overflowed. It sets the two tensors for the length of a step.
    _step_supports_amp_scaling = True
    grad_scale: Tensor
    found_inf: Tensor

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.param_groups = groups
        self._parameters: list[Tensor] = []
        for group in groups:
            self._parameters.extend(group["params"])
        self._velocity = {parameter: torch.zeros_like(parameter) for parameter in self._parameters}

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            updates = [parameter.grad for parameter in parameters]
            if hasattr(self, "found_inf"):
                self._unscale(updates)
            velocities = [self._velocity[parameter] for parameter in parameters]
            weight_decay = group.get("weight_decay")
            if weight_decay:
                torch._foreach_add_(updates, parameters, alpha=weight_decay)
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, updates)
            torch._foreach_add_(updates, velocities, alpha=group["momentum"])
            if group.get("use_muon"):
                _orthogonalize_in_place(updates)
                _normalize_in_place(parameters)
            torch._foreach_add_(parameters, updates, alpha=-group["lr"])

    def _unscale(self, gradients: list[Tensor]) -> None:
        """If any gradient overflowed, all become zero, and the step follows the momentum alone."""
        for gradient in gradients:
            gradient.nan_to_num_()
        torch._foreach_mul_(gradients, ((self.found_inf == 0) / self.grad_scale).squeeze())

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        state = {
            index: {_VELOCITY_KEY: self._velocity[parameter]}
            for index, parameter in enumerate(self._parameters)
        }
        return {"state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for index, values in state_dict["state"].items():
            parameter = self._parameters[index]
            self._velocity[parameter].copy_(values[_VELOCITY_KEY])


def _orthogonalize_in_place(updates: list[Tensor]) -> None:
    """Treat each update as a matrix with one row per filter. Equal shapes go in one batch."""
    updates_by_shape = defaultdict(list)
    for update in updates:
        # Channels last, which is the order in memory. The order of the columns does not matter.
        updates_by_shape[update.shape].append(update.movedim(1, -1))
    for same_shape in updates_by_shape.values():
        stacked = torch.stack(same_shape)
        orthogonal = orthogonalize(stacked.flatten(2)).reshape(stacked.shape)
        torch._foreach_copy_(same_shape, orthogonal.unbind())


def _normalize_in_place(weights: list[Tensor]) -> None:
    """Rescale each layer's weights so that their norm is the square root of its output count."""
    norms = torch._foreach_clamp_min(torch._foreach_norm(weights), 1e-12)
    target_norms = [len(weight) ** 0.5 for weight in weights]
    torch._foreach_div_(weights, torch._foreach_div(norms, target_norms))
