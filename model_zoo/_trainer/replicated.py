"""DDP: each rank has the whole network and optimizer. The other strategies build on this one.

All of them save whole tensors in one layout, so a job may resume under another strategy, or on
another number of ranks.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from inspect import signature
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._job import JobSpec
from .optimizers import Optimizer, build_optimizers
from .ranks import Ranks

Weights = dict[str, Tensor]
OptimizerState = dict[int, dict[str, Any]]
"""By the parameter's position in its optimizer."""
_RENAMED = "forward_sync_buffers" in signature(DistributedDataParallel).parameters
_SYNC_BUFFERS = "forward_sync_buffers" if _RENAMED else "broadcast_buffers"


@dataclass(frozen=True, kw_only=True)
class Terms:
    job: JobSpec
    ranks: Ranks
    dtype: torch.dtype
    passes: int

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.ranks.device.type, self.dtype, self.dtype != torch.float32)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Replicated:
    """Every method is a collective: all ranks call it, or none."""

    def __init__(self, network: nn.Module, terms: Terms) -> None:
        self._network, self._terms = network, terms
        self._module = self._wrap()
        self._run: Callable[[Tensor], Tensor] = self._module
        self.optimizers = build_optimizers(
            network, terms.job.recipe, fused=terms.job.strategy == "ddp"
        )
        self.scaler = torch.amp.GradScaler(
            terms.ranks.device.type, enabled=terms.dtype == torch.float16
        )

    def _wrap(self) -> nn.Module:
        ranks = self._terms.ranks
        if ranks.count == 1:
            return self._network
        options: dict[str, Any] = {_SYNC_BUFFERS: False}
        return DistributedDataParallel(
            self._network,
            gradient_as_bucket_view=True,
            # This stops DDP from laying out its buckets anew after a first step. A new layout
            # changes the order of the sums, and a resumed job would differ in its last bits.
            # It costs a second exchange, which two ranks are spared: their sum has no order.
            find_unused_parameters=ranks.device.type == "cpu" and ranks.count > 2,
            **options,
        )

    def compile(self) -> None:
        """The steps only. Where that fails, as without a C compiler, they go on as they were."""
        import_module("torch._dynamo").config.suppress_errors = True
        self._run = torch.compile(self._module, dynamic=False)

    def forward(self, inputs: Tensor, *, last: bool) -> Tensor:
        """`last` says whether this is the step's last pass."""
        ddp = self._module
        quiet = ddp.no_sync() if isinstance(ddp, DistributedDataParallel) and not last else None
        with quiet or nullcontext(), self._terms.autocast():
            return self._run(inputs)

    def backward(self, loss: Tensor) -> None:
        """Gradients add up over passes, and are averaged over ranks."""
        self.scaler.scale(loss).backward()

    def step(self) -> None:
        for optimizer in self.optimizers:
            self.scaler.step(cast(torch.optim.Optimizer, optimizer))
            optimizer.zero_grad()
        self.scaler.update()

    @contextmanager
    def whole_network(self) -> Iterator[nn.Module]:
        """One that a rank can run by itself."""
        yield self._network

    def weights(self) -> Weights:
        return self._network.state_dict()

    def optimizer_states(self) -> list[OptimizerState]:
        return [optimizer.state_dict()["state"] for optimizer in self.optimizers]

    def load_optimizer_states(self, states: list[OptimizerState]) -> None:
        for optimizer, saved in zip(self.optimizers, states, strict=True):
            parameters = parameters_of(optimizer)
            state = {
                n: {k: self._like(parameters[n], v) if v.ndim else v for k, v in values.items()}
                for n, values in saved.items()
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _like(self, parameter: Tensor, whole: Tensor) -> Tensor:
        return torch.empty_like(parameter).copy_(whole)


class Sharded(Replicated):
    """A rank holds only a share, so validation borrows a whole copy that waits on the CPU."""

    def __init__(self, network: nn.Module, terms: Terms) -> None:
        self._copy = network  # The caller's, which stays whole.
        network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        super().__init__(copy.deepcopy(network).to(terms.ranks.device), terms)

    @contextmanager
    def whole_network(self) -> Iterator[nn.Module]:
        self._copy.load_state_dict(self.weights())
        yield self._copy.to(self._terms.ranks.device)
        self._copy.cpu()
