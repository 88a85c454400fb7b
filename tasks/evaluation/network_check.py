"""Trying a plan's network on the worker. Each function imports torch only when it is called."""

from pathlib import Path
from typing import TYPE_CHECKING

from pixkiln.model_zoo.card import ModelCard
from pixkiln.model_zoo.errors import InputError

if TYPE_CHECKING:
    from torch import nn


def checked_network(card: ModelCard, start: Path | None) -> "nn.Module":
    """Build the network and run one image, so that it fails here and not on a paid node."""
    import torch

    from pixkiln.model_zoo.model.weights import load_start_weights
    from pixkiln.model_zoo.networks.build import build_network, head_name, image_size_hint

    size = card.preprocessing.size
    try:
        network = build_network(card).eval()
        with torch.no_grad():
            logits = network(torch.zeros(1, 3, size, size))
    except InputError:
        raise
    except Exception as error:  # A custom network may raise anything.
        problem = f"{card.network} cannot take image_size {size}: {str(error).rstrip('.')}."
        raise InputError(problem + image_size_hint(card)) from None
    classes = len(card.classes)
    if getattr(logits, "shape", None) != (1, classes):
        raise InputError(f"{card.network} must give one row of {classes} logits an image.")
    head_name(network)
    if start:
        load_start_weights(network, card, start)
    return network


def digest_without_head(network: "nn.Module", card: ModelCard) -> str:
    """Identifies a probe's backbone. A network whose head the probe cannot fit is refused."""
    from pixkiln.model_zoo.model.weights import weights_digest
    from pixkiln.model_zoo.networks.build import all_head_names
    from pixkiln.model_zoo.networks.heads import linear_heads

    if any(head.bias is None for head in linear_heads(network, card.network)):
        raise InputError(f"The head of {card.network} has no bias, which the probe needs.")
    head_prefixes = tuple(f"{name}." for name in all_head_names(network))
    weights = network.state_dict()
    return weights_digest(
        {name: weights[name] for name in weights if not name.startswith(head_prefixes)}
    )
