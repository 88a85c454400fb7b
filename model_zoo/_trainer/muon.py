"""Muon, for convolution filters: momentum whose update is made roughly orthogonal.

It is no torch.optim.Optimizer, since making one imports torch's compiler, which takes as long as a
whole run of these recipes on a GPU. It has the part of that interface which the trainer uses.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_VELOCITY = "velocity"


def orthogonalise(matrices: Tensor) -> Tensor:
    """Three Newton-Schulz steps, which push every singular value of each matrix toward one."""
    tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if tall else matrices
    wide = wide / (wide.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if wide.is_cuda and torch.cuda.get_device_capability(wide.device)[0] >= 8:
        wide = wide.bfloat16()
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(3):
        gram = wide @ wide.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.baddbmm(wide, polynomial, wide, beta=linear)
    return (wide.mT if tall else wide).to(matrices.dtype)


class Muon:
    """A group that is not marked `filters` gets plain Nesterov momentum, with weight decay."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.param_groups = groups
        self._parameters: list[Tensor] = [p for group in groups for p in group["params"]]
        self._velocity = {parameter: torch.zeros_like(parameter) for parameter in self._parameters}

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            if not (parameters := [p for p in group["params"] if p.grad is not None]):
                continue
            updates, velocity = (
                [p.grad for p in parameters],
                [self._velocity[p] for p in parameters],
            )
            if decay := group.get("weight_decay"):
                torch._foreach_add_(updates, parameters, alpha=decay)
            torch._foreach_mul_(velocity, group["momentum"])
            torch._foreach_add_(velocity, updates)
            torch._foreach_add_(updates, velocity, alpha=group["momentum"])
            if group.get("filters"):
                _reshape_updates(parameters, updates)
            torch._foreach_add_(parameters, updates, alpha=-group["lr"])

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": {n: {_VELOCITY: self._velocity[p]} for n, p in enumerate(self._parameters)}
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        for number, values in stored["state"].items():
            self._velocity[self._parameters[number]].copy_(values[_VELOCITY])


def _reshape_updates(banks: list[Tensor], updates: list[Tensor]) -> None:
    """In place. Each bank is also rescaled, to a norm of the root of its outputs."""
    alike = defaultdict(list)
    for update in updates:
        # Channels last, as the values lie in memory. The order of columns does not matter.
        alike[update.shape].append(update.movedim(1, -1))
    for same in alike.values():
        stacked = torch.stack(same)
        torch._foreach_copy_(
            same, orthogonalise(stacked.flatten(2)).reshape(stacked.shape).unbind()
        )
    norms = torch._foreach_clamp_min(torch._foreach_norm(banks), 1e-12)
    torch._foreach_div_(banks, torch._foreach_div(norms, [len(bank) ** 0.5 for bank in banks]))
