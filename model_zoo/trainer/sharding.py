"""FSDP2, which shards the weights, gradients and optimizer state, and what ZeRO shares with it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from .ddp import DdpStrategy, OptimizerState, Weights
from .session import TrainContext

_MIN_BLOCK_PARAMETERS = 100_000


class ShardedStrategy(DdpStrategy):
    """Each rank trains only a shard, so validation uses a full copy that is kept on the CPU."""

    def __init__(self, network: nn.Module, context: TrainContext) -> None:
        # The caller's network stays unsharded, and a copy of it is trained.
        self._full_network = network
        network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        super().__init__(copy.deepcopy(network).to(context.ranks.device), context)

    @contextmanager
    def full_network(self) -> Iterator[nn.Module]:
        self._full_network.load_state_dict(self.weights())
        yield self._full_network.to(self._context.ranks.device)
        self._full_network.cpu()


class FsdpStrategy(ShardedStrategy):
    def _wrap(self) -> nn.Module:
        ranks = self._context.ranks
        mesh = init_device_mesh(ranks.device.type, (ranks.world_size,))
        # A child of a Sequential is always called, so it can gather its own weights.
        sequentials = [
            module for module in self._network.modules() if type(module) is nn.Sequential
        ]
        for sequential in reversed(sequentials):  # FSDP needs the inner blocks first.
            for block in sequential:
                if _is_large_block(block):
                    fully_shard(block, mesh=mesh)
        fully_shard(self._network, mesh=mesh)
        return self._network

    def weights(self) -> Weights:
        return _gather(super().weights())

    def optimizer_states(self) -> list[OptimizerState]:
        full_states = []
        for state in super().optimizer_states():
            full_states.append({index: _gather(tensors) for index, tensors in state.items()})
        return full_states

    def _place_like(self, parameter: Tensor, full_tensor: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor):
            return super()._place_like(parameter, full_tensor)
        contiguous = full_tensor.contiguous()
        return distribute_tensor(contiguous, parameter.device_mesh, parameter.placements)


def _is_large_block(module: nn.Module) -> bool:
    has_children = next(module.children(), None) is not None
    num_parameters = sum(parameter.numel() for parameter in module.parameters())
    return has_children and num_parameters >= _MIN_BLOCK_PARAMETERS


def _gather(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The full tensors, on the CPU."""
    gathered = {}
    for name, tensor in tensors.items():
        full_tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        gathered[name] = full_tensor.cpu()
    return gathered
