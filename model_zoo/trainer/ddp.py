"""DDP, where each rank has the whole network and optimizer, and compiling its step.

The other strategies inherit from this one. All save full tensors in the same layout, so a job can
resume with another strategy or another number of ranks.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from inspect import signature
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..job import JobSpec
from .optimizers import build_optimizers, parameters_of
from .session import TrainContext

_STEPS_BEFORE_TIMING = 20
"""The first steps are slow, so the decision does not time them."""
_MIN_SECONDS_FOR_INDUCTOR = 600
_MIN_SECONDS_FOR_CUDA_GRAPHS = 60
"""CUDA graphs alone need only a trace of the network. They save the launch of each kernel."""

CompileOptions = dict[str, Any]
"""Arguments for `torch.compile`."""

Weights = dict[str, Tensor]
OptimizerState = dict[int, dict[str, Any]]
"""Each parameter's state, by the parameter's index in its optimizer."""


class CompilePlanner:
    """Every rank has one and gives it the same numbers, so all ranks decide alike."""

    def __init__(self, job: JobSpec, first_step: int, accumulation_steps: int) -> None:
        self._mode = job.recipe.compile if job.strategy == "ddp" else "never"
        self._is_undecided = self._mode == "auto" and job.use_gpu
        self._first_step = first_step
        # A graph writes its gradients to fixed memory, so it would overwrite accumulated ones.
        self._allows_cuda_graphs = job.use_gpu and accumulation_steps == 1

    def at_start(self) -> CompileOptions | None:
        return self._inductor() if self._mode == "always" else None

    def after_timing(self, timed_from_step: int, seconds_left: float) -> CompileOptions | None:
        """`seconds_left` is what the rest of the run would take uncompiled. It decides once."""
        if not self._is_undecided or timed_from_step < self._first_step + _STEPS_BEFORE_TIMING:
            return None
        self._is_undecided = False
        if seconds_left > _MIN_SECONDS_FOR_INDUCTOR:
            return self._inductor()
        if seconds_left > _MIN_SECONDS_FOR_CUDA_GRAPHS and self._allows_cuda_graphs:
            return {"backend": "cudagraphs"}
        return None

    def _inductor(self) -> CompileOptions:
        return {"mode": "reduce-overhead" if self._allows_cuda_graphs else "default"}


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
