"""A network's head, which `head_only` and the probe train, and the features that it takes."""

import threading
from contextlib import ExitStack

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


class SplitNetwork:
    """Any network with a linear head, as two steps: images to features, and features to logits.

    Threads may share it. The caller chooses the network's mode, the precision and `no_grad`.
    """

    def __init__(self, network: nn.Module, network_name: str) -> None:
        self._network = network
        self._heads = linear_heads(network, network_name)
        self.width = sum(head.in_features for head in self._heads)
        self.embedding_width = self.width if len(self._heads) == 1 else 0
        """How many of the first features are the embedding that prediction uses. May be none."""
        if hasattr(network, "logits_and_embedding"):
            self.embedding_width = getattr(network, "embedding_width", 0)
        self.class_token_width: int = getattr(network, "class_token_width", 0)
        """How many of the first features are a class token, which the probe may emphasize."""

    def features(self, images: Tensor) -> Tensor:
        """The inputs of the heads, side by side. `images` are normalized."""
        inputs_by_head: dict[nn.Module, Tensor] = {}
        thread = threading.get_ident()

        def keep(head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if threading.get_ident() == thread:
                inputs_by_head[head] = inputs[0]

        with ExitStack() as hooks:
            for head in self._heads:
                hooks.enter_context(head.register_forward_pre_hook(keep))
            self._network(images)
        return torch.cat([inputs_by_head[head] for head in self._heads], dim=1)

    def classify(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the embedding."""
        return as_one_module(self._heads)(features), features[:, : self.embedding_width]


def as_one_module(heads: list[nn.Linear]) -> nn.Module:
    return heads[0] if len(heads) == 1 else AveragedHeads(heads)


@torch.no_grad()
def set_head(network: nn.Module, network_name: str, head: dict[str, Tensor]) -> None:
    """Give the network a head that was fitted to the inputs of its heads, side by side."""
    heads = linear_heads(network, network_name)
    if len(heads) == 1:  # It may be more than a linear layer.
        heads[0].load_state_dict(head)
        return
    weights = head["weight"].split([layer.in_features for layer in heads], dim=1)
    for layer, weight in zip(heads, weights, strict=True):
        layer.weight.copy_(weight * len(heads))  # The network averages its heads.
        layer.bias.copy_(head["bias"])
