"""Writing a model folder, and reading its weights as data only."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ._atomic import atomic_folder, write_json
from ._card import CARD_FILE, SEEN_FILE, WEIGHTS_FILE, ModelCard, read_card
from ._errors import InputError
from ._networks.build import head_name

Weights = Mapping[str, Tensor]


def weights_digest(weights: Weights) -> str:
    """A digest of names and values, whatever the file's layout or the tensors' strides."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        tensor = weights[name].detach().cpu().contiguous()
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_model(folder: Path, card: ModelCard, weights: Weights, seen: bytes) -> ModelCard:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    card = replace(card, weights_sha256=weights_digest(plain))
    with atomic_folder(folder) as draft:
        torch.save(plain, draft / WEIGHTS_FILE)
        (draft / SEEN_FILE).write_bytes(seen)
        write_json(draft / CARD_FILE, card.to_json())
    return card


def read_weights_file(path: Path) -> dict[str, Tensor]:
    """A state dict, also one that was saved from DDP or inside a training checkpoint."""
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception:  # The unpickler raises many kinds.
        raise InputError(
            f"{path} is damaged, or holds more than tensors. "
            "Save it with torch.save(model.state_dict(), path)."
        ) from None
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(stored, dict) and isinstance(stored.get(key), dict):
            stored = stored[key]
    if not isinstance(stored, dict) or not all(isinstance(v, Tensor) for v in stored.values()):
        raise InputError(f"{path} does not hold a state dict.")
    return {k.removeprefix("module.").removeprefix("_orig_mod."): v for k, v in stored.items()}


def read_model(folder: Path) -> tuple[ModelCard, dict[str, Tensor]]:
    card, weights = read_card(folder), read_weights_file(folder / WEIGHTS_FILE)
    if weights_digest(weights) != card.weights_sha256:
        raise InputError(f"{folder / WEIGHTS_FILE} is not the file that {CARD_FILE} describes.")
    return card, weights


@torch.no_grad()
def start_from(network: nn.Module, card: ModelCard, folder: Path) -> None:
    """Load another model's body, and its head's rows for the classes that have the same name."""
    source, weights = read_model(folder)
    head = head_name(network) + "."
    shared = [name for name in card.classes if name in source.classes]
    rows = [card.classes.index(name) for name in shared]
    source_rows = [source.classes.index(name) for name in shared]
    for name, tensor in network.state_dict().items():
        given = weights.get(name)
        if name.startswith(head):
            if shared and given is not None and given.shape[1:] == tensor.shape[1:]:
                tensor[rows] = given[source_rows].to(tensor)
        elif given is not None and given.shape == tensor.shape:
            tensor.copy_(given)
        elif not name.endswith("num_batches_tracked"):
            found = "is missing" if given is None else f"has shape {list(given.shape)}"
            raise InputError(
                f"The starting weights do not fit {card.network} at {card.preprocessing.size} px: "
                f'"{name}" {found}, and the network needs {list(tensor.shape)}. '
                "Give the model and image size that they were made for."
            )
