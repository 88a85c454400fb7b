"""DDP: each rank has the whole network and optimizer. The other strategies inherit from this one.

All strategies save full tensors in the same layout, so a job can resume with another strategy or
another number of ranks.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from inspect import signature
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .compiling import CompileOptions
from .context import TrainContext
from .optimizers import build_optimizers, parameters_of

Weights = dict[str, Tensor]
OptimizerState = dict[int, dict[str, Any]]
"""Each parameter's state, by the parameter's index in its optimizer."""


class DdpStrategy:
    """Every method is a collective operation: all ranks must call it together."""

    def __init__(self, network: nn.Module, context: TrainContext) -> None:
        self._network = network
        self._context = context
        self._wrapped = self._wrap()
        self._forward: Callable[[Tensor], Tensor] = self._wrapped
        job = context.job
        self.optimizers = build_optimizers(network, job.recipe, fused=job.strategy == "ddp")
        needs_loss_scaling = context.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(context.ranks.device.type, enabled=needs_loss_scaling)

    def _wrap(self) -> nn.Module:
        """Prepare the network for distributed training. This runs before the optimizers exist."""
        ranks = self._context.ranks
        if ranks.world_size == 1:
            return self._network
        # `find_unused_parameters` stops DDP from rebuilding its gradient buckets after the first
        # step. New buckets change the order of the sums, so a resumed job would differ in its last
        # bits. It costs a second all-reduce. Two ranks do not need it, since a + b equals b + a.
        keep_buckets = ranks.device.type == "cpu" and ranks.world_size > 2
        return DistributedDataParallel(
            self._network,
            gradient_as_bucket_view=True,
            find_unused_parameters=keep_buckets,
            **_no_buffer_broadcast(),
        )

    def compile(self, options: CompileOptions) -> None:
        """Compile the training steps. If that fails, as without a C compiler, they run eagerly."""
        import_module("torch._dynamo").config.suppress_errors = True
        self._forward = torch.compile(self._wrapped, dynamic=False, **options)

    def forward(self, inputs: Tensor, *, is_last: bool) -> Tensor:
        """`is_last` marks a step's last micro-batch, after which gradients are all-reduced."""
        gradient_sync: AbstractContextManager[object] = nullcontext()
        if isinstance(self._wrapped, DistributedDataParallel) and not is_last:
            gradient_sync = self._wrapped.no_sync()
        with gradient_sync, self._context.autocast():
            return self._forward(inputs)

    def backward(self, loss: Tensor) -> None:
        """Gradients are summed over micro-batches, and averaged over ranks."""
        self.scaler.scale(loss).backward()

    def step(self) -> None:
        for optimizer in self.optimizers:
            self.scaler.step(cast(torch.optim.Optimizer, optimizer))
            optimizer.zero_grad()
        self.scaler.update()

    @contextmanager
    def full_network(self) -> Iterator[nn.Module]:
        """An unsharded network, which one rank can run without the others."""
        yield self._network

    def weights(self) -> Weights:
        return self._network.state_dict()

    def optimizer_states(self) -> list[OptimizerState]:
        return [optimizer.state_dict()["state"] for optimizer in self.optimizers]

    def load_optimizer_states(self, states: list[OptimizerState]) -> None:
        for optimizer, saved_state in zip(self.optimizers, states, strict=True):
            parameters = parameters_of(optimizer)
            state = {
                index: self._restore_parameter_state(parameters[index], values)
                for index, values in saved_state.items()
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _restore_parameter_state(self, parameter: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        """Scalars, such as Adam's step count, are left as they were saved."""
        return {
            key: value if value.ndim == 0 else self._place_like(parameter, value)
            for key, value in saved.items()
        }

    def _place_like(self, parameter: Tensor, full_tensor: Tensor) -> Tensor:
        """Copy `full_tensor` to the device and the memory layout of `parameter`."""
        return torch.empty_like(parameter).copy_(full_tensor)


def _no_buffer_broadcast() -> dict[str, Any]:
    """The DDP option that leaves each rank its own buffers. Newer versions of torch renamed it."""
    if "forward_sync_buffers" in signature(DistributedDataParallel).parameters:
        return {"forward_sync_buffers": False}
    return {"broadcast_buffers": False}
