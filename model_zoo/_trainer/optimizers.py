"""A recipe's optimizers. Their rates are a function of the step, so no schedule has state."""

import math
from typing import Any

import torch
from torch import nn

from .._networks.build import head_name
from .._networks.whitened import WhitenedNet
from .._recipes import Recipe
from .muon import Muon

Optimizer = torch.optim.Optimizer | Muon
_WHITENING_EPOCHS = 3


def build_optimizers(network: nn.Module, recipe: Recipe, *, fused: bool) -> list[Optimizer]:
    learning = {name: p for name, p in network.named_parameters() if p.requires_grad}
    prefix = head_name(network)
    head = [learning.pop(name) for name in list(learning) if name.rpartition(".")[0] == prefix]
    optimizers: list[Optimizer]
    if recipe.optimizer == "muon":
        optimizers = _muon(network, learning, head, recipe)
    else:
        body, decay = list(learning.values()), recipe.weight_decay
        groups: list[dict[str, Any]] = [
            {"params": [p for p in body if p.ndim > 1], "weight_decay": decay},
            {"params": [p for p in body if p.ndim <= 1], "weight_decay": 0.0},
            {"params": head, "weight_decay": decay, "lr": recipe.lr * recipe.head_lr_factor},
        ]
        groups = [group for group in groups if group["params"]]
        if recipe.optimizer == "sgd":
            optimizers = [
                torch.optim.SGD(groups, recipe.lr, momentum=0.9, nesterov=True, fused=fused or None)
            ]
        else:
            kind = torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.AdamW
            optimizers = [kind(groups, recipe.lr, fused=fused or None)]
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["full_lr"] = group["lr"]
    return optimizers


def _muon(
    network: nn.Module, body: dict[str, nn.Parameter], head: list[nn.Parameter], recipe: Recipe
) -> list[Optimizer]:
    """The rates of what is not a filter keep their ratio to the recipe's."""
    biases = {name: parameter for name, parameter in body.items() if parameter.ndim <= 1}
    banks = [parameter for parameter in body.values() if parameter.ndim > 1]
    filters = {"params": banks, "lr": recipe.lr, "momentum": 0.6, "filters": True}
    if not isinstance(network, WhitenedNet):
        rate, rest = recipe.lr / 100, [*biases.values(), *head]
        adam = torch.optim.AdamW(rest, rate, weight_decay=recipe.weight_decay / rate, fused=True)
        return [Muon([filters]), adam] if banks else [adam]
    # airbench's rates are for the summed loss, and the loop's loss is a mean.
    scale = recipe.batch_size * recipe.lr / 0.24
    whitening = [biases.pop("whiten.bias")] if "whiten.bias" in biases else []
    groups: list[dict[str, Any]] = [
        {"params": whitening, "lr": 0.053 * scale, "epochs": _WHITENING_EPOCHS},
        {"params": list(biases.values()), "lr": 0.053 * scale},
        {"params": head, "lr": 0.67 * scale * recipe.head_lr_factor},
    ]
    for group in groups:
        group.update(momentum=0.85, weight_decay=recipe.weight_decay / group["lr"])
    return [Muon([filters, *groups])]


def rate_factor(recipe: Recipe, step: int, steps: int) -> float:
    """The share of the full rate at a step counted from 0."""
    warmup = int(recipe.warmup * steps)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    done = (step - warmup) / (steps - warmup)
    if recipe.schedule == "linear":
        return 1 - done
    if recipe.schedule == "cosine":
        return (1 + math.cos(math.pi * done)) / 2
    if recipe.schedule == "step":
        return 0.5 ** (3 * (step - warmup) // (steps - warmup))  # Halved after each third.
    return 1.0


def set_rates(optimizers: list[Optimizer], factor: float, epoch: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            limit = max(0.0, 1 - epoch / group["epochs"]) if "epochs" in group else 1.0
            group["lr"] = group["full_lr"] * min(factor, limit)
