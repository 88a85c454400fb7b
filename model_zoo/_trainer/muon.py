"""Muon: momentum whose update is made roughly orthogonal, for convolution filters."""

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Three Newton-Schulz steps, which push every singular value toward one."""
    tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if tall else matrix
    wide = wide / (wide.norm() + 1e-7)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(3):
        gram = wide @ wide.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.addmm(wide, polynomial, wide, beta=linear)
    return wide.T if tall else wide


class Muon(torch.optim.Optimizer):
    def __init__(self, filters: list[Tensor], *, lr: float, momentum: float = 0.6) -> None:
        super().__init__(filters, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for bank in group["params"]:
                if bank.grad is None:
                    continue
                if "velocity" not in self.state[bank]:
                    self.state[bank]["velocity"] = torch.zeros_like(bank)
                velocity = self.state[bank]["velocity"].mul_(group["momentum"]).add_(bank.grad)
                nesterov = bank.grad.add(velocity, alpha=group["momentum"])
                update = orthogonalise(nesterov.reshape(len(bank), -1)).reshape(bank.shape)
                bank.mul_(len(bank) ** 0.5 / bank.norm().clamp(min=1e-12))
                bank.add_(update, alpha=-group["lr"])
