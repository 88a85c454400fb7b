"""An exponential moving average (EMA) of a network's weights."""

import copy

import torch
from torch import Tensor, nn


class ExponentialMovingAverage:
    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network = copy.deepcopy(network)
        """A copy of the network that holds the averaged weights."""
        self._decay = decay

    @torch.no_grad()
    def update(self, network: nn.Module, step: int) -> None:
        # The decay starts low, so that the initial weights are soon forgotten.
        decay = min(self._decay, (1 + step) / (10 + step))
        averaged_floats, averaged_counters = _floats_and_counters(self.network)
        floats, counters = _floats_and_counters(network)
        torch._foreach_lerp_(averaged_floats, floats, 1 - decay)
        if counters:
            torch._foreach_copy_(averaged_counters, counters)


def _floats_and_counters(network: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """Counters, such as batch norm's `num_batches_tracked`, are integers and have no average."""
    tensors = network.state_dict().values()
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    counters = [tensor for tensor in tensors if not tensor.is_floating_point()]
    return floats, counters
