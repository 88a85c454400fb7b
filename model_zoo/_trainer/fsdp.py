"""FSDP2: weights, gradients and optimizer state are shared out over the ranks."""

from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from .replicated import OptimizerState, Sharded, Weights

_BLOCK_PARAMETERS = 100_000


def _whole(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()


class FullySharded(Sharded):
    def _wrap(self) -> nn.Module:
        ranks = self._terms.ranks
        mesh = init_device_mesh(ranks.device.type, (ranks.count,))
        # A child of a Sequential is sure to be called, and so can gather its own weights.
        stacks = [m for m in self._network.modules() if type(m) is nn.Sequential]
        for block in (block for stack in reversed(stacks) for block in stack):
            is_large = sum(p.numel() for p in block.parameters()) >= _BLOCK_PARAMETERS
            if is_large and next(block.children(), None) is not None:
                fully_shard(block, mesh=mesh)
        fully_shard(self._network, mesh=mesh)
        return self._network

    def weights(self) -> Weights:
        return {name: _whole(tensor) for name, tensor in super().weights().items()}

    def optimizer_states(self) -> list[OptimizerState]:
        return [
            {n: {key: _whole(v) for key, v in values.items()} for n, values in state.items()}
            for state in super().optimizer_states()
        ]

    def _like(self, parameter: Tensor, whole: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor):
            return super()._like(parameter, whole)
        return distribute_tensor(whole.contiguous(), parameter.device_mesh, parameter.placements)
