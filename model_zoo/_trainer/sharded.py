"""What the FSDP and ZeRO strategies have in common."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .context import TrainContext
from .ddp import DdpStrategy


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
