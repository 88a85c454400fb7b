"""Writing a model folder, and reading its weights without running any pickled code."""

import argparse
import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ..atomic import atomic_folder, write_json
from ..card import CARD_FILE, SEEN_FILE, WEIGHTS_FILE, ModelCard, read_card
from ..errors import InputError
from ..networks.build import adapt_weights, all_head_names, image_size_hint

Weights = Mapping[str, Tensor]

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "encoder")  # The last: I-JEPA.
"""The keys under which training checkpoints usually keep the weights."""


def weights_digest(weights: Weights) -> str:
    """A SHA-256 of names and values. It does not depend on the file format or on strides."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        tensor = weights[name].detach().cpu().contiguous()
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_model(folder: Path, card: ModelCard, weights: Weights, seen: bytes) -> ModelCard:
    """Write a model folder, and return its card. `seen` comes from `pack_seen`."""
    cpu_weights = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    card = replace(card, weights_sha256=weights_digest(cpu_weights))
    with atomic_folder(folder) as temporary:
        # Given a path, torch would write by itself, and not say why a write has failed.
        with (temporary / WEIGHTS_FILE).open("wb") as file:
            torch.save(cpu_weights, file)
        (temporary / SEEN_FILE).write_bytes(seen)
        write_json(temporary / CARD_FILE, card.to_json())
    return card


def read_weights_file(path: Path) -> dict[str, Tensor]:
    """Read a state dict. It may be inside a training checkpoint, or come from a wrapped network."""
    try:
        # timm's checkpoints hold their training options in a Namespace, which runs no code.
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception:  # The unpickler raises many types of exception.
        raise InputError(
            f"{path} is damaged, or holds more than tensors. "
            "Save it with torch.save(model.state_dict(), path)."
        ) from None
    for key in _STATE_DICT_KEYS:
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if not _is_state_dict(content):
        raise InputError(f"{path} does not hold a state dict.")
    return {_without_wrapper_prefixes(name): tensor for name, tensor in content.items()}


def read_model(folder: Path) -> tuple[ModelCard, dict[str, Tensor]]:
    """Read a model folder's card and weights, and check that they belong together."""
    card = read_card(folder)
    weights = read_weights_file(folder / WEIGHTS_FILE)
    if weights_digest(weights) != card.weights_sha256:
        raise InputError(f"{folder / WEIGHTS_FILE} is not the file that {CARD_FILE} describes.")
    return card, weights


@torch.no_grad()
def load_start_weights(network: nn.Module, card: ModelCard, folder: Path) -> None:
    """Load the body of the model in `folder`, and its head's rows for classes with equal names."""
    source_card, stored_weights = read_model(folder)
    head_prefixes = tuple(f"{name}." for name in all_head_names(network))
    source_weights = _adapt_to(network, head_prefixes, stored_weights)
    shared_classes = [name for name in card.classes if name in source_card.classes]
    rows = [card.classes.index(name) for name in shared_classes]
    source_rows = [source_card.classes.index(name) for name in shared_classes]
    for name, tensor in network.state_dict().items():
        source = source_weights.get(name)
        if name.startswith(head_prefixes):
            by_class = (len(source_card.classes), *tensor.shape[1:])
            if shared_classes and source is not None and source.shape == by_class:
                tensor[rows] = source[source_rows].to(tensor)
        elif source is not None and source.squeeze().shape == tensor.squeeze().shape:
            tensor.copy_(source.reshape(tensor.shape))  # Libraries differ in axes of length 1.
        elif not name.endswith("num_batches_tracked"):
            problem = "is missing" if source is None else f"has shape {list(source.shape)}"
            raise InputError(
                f"The starting weights do not fit {card.network} at {card.preprocessing.size} px: "
                f'"{name}" {problem}, and the network needs {list(tensor.shape)}. '
                f"Give the model and image size that they were made for.{image_size_hint(card)}"
            )


def _adapt_to(network: nn.Module, head_prefixes: tuple[str, ...], weights: Weights) -> Weights:
    """Rename and resample the weights for the network. Those that fit it already stay the same."""
    shapes = {
        name: tensor.shape
        for name, tensor in network.state_dict().items()
        if not name.startswith(head_prefixes) and not name.endswith("num_batches_tracked")
    }
    weights = _without_outer_module(weights, list(shapes))
    if all(name in weights and weights[name].shape == shape for name, shape in shapes.items()):
        return weights
    return adapt_weights(weights, network)


def _without_outer_module(weights: Weights, needed: list[str]) -> Weights:
    """Remove a prefix such as the `model.` of a Lightning module that holds the network.

    This needs the network's own names, because a custom network may have that prefix itself.
    """
    if not needed or needed[0] in weights:
        return weights
    prefixes = [name.removesuffix(needed[0]) for name in weights if name.endswith(f".{needed[0]}")]
    for prefix in prefixes:
        if all(prefix + name in weights for name in needed):
            inner_names = [name for name in weights if name.startswith(prefix)]
            return {name.removeprefix(prefix): weights[name] for name in inner_names}
    return weights


def _is_state_dict(content: object) -> bool:
    if not isinstance(content, dict):
        return False
    return all(isinstance(value, Tensor) for value in content.values())


def _without_wrapper_prefixes(name: str) -> str:
    """DDP and torch.compile each add a prefix to the names of the network that they wrap."""
    return name.removeprefix("module.").removeprefix("_orig_mod.")
