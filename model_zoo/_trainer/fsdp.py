"""FSDP2: weights, gradients and optimizer state are sharded across the ranks."""

from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from .ddp import OptimizerState, Weights
from .sharded import ShardedStrategy

_MIN_BLOCK_PARAMETERS = 100_000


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
