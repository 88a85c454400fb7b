"""The part of a network that `head_only` and the probe train."""

import torch
from torch import Tensor, nn

from ..errors import InputError
from .build import all_head_names
from .whitened import WhitenedNet


class AveragedHeads(nn.Module):
    """The heads of a distilled network. It takes their inputs side by side, in one row."""

    def __init__(self, heads: list[nn.Linear]) -> None:
        super().__init__()
        self.heads = nn.ModuleList(heads)
        self._widths = [head.in_features for head in heads]

    def forward(self, features: Tensor) -> Tensor:
        inputs = torch.split(features, self._widths, dim=1)
        logits = [head(part) for head, part in zip(self.heads, inputs, strict=True)]
        return torch.stack(logits).mean(0)


def linear_heads(network: nn.Module, network_name: str) -> list[nn.Linear]:
    layers = [network.get_submodule(name) for name in all_head_names(network)]
    heads = [layer for layer in layers if isinstance(layer, nn.Linear)]
    if heads != layers or isinstance(network, WhitenedNet):
        raise InputError(
            f"{network_name} has no plain linear head, which head_only and the probe need."
        )
    return heads


def as_one_module(heads: list[nn.Linear]) -> nn.Module:
    return heads[0] if len(heads) == 1 else AveragedHeads(heads)


@torch.no_grad()
def set_head(network: nn.Module, network_name: str, head: dict[str, Tensor]) -> None:
    """Give the network a head that was fitted to the inputs of its heads, side by side."""
    heads = linear_heads(network, network_name)
    weights = head["weight"].split([layer.in_features for layer in heads], dim=1)
    for layer, weight in zip(heads, weights, strict=True):
        layer.weight.copy_(weight * len(heads))  # The network averages its heads.
        layer.bias.copy_(head["bias"])
