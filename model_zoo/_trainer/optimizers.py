"""Building a recipe's optimizers and their parameter groups."""

from typing import Any

import torch
from torch import Tensor, nn

from .._networks.build import head_name
from .._networks.dinov2 import Dinov2
from .._networks.whitened import WhitenedNet
from .._recipes import Recipe
from .muon import Muon

Optimizer = torch.optim.Optimizer | Muon

# The learning rates of airbench, which the whitened networks follow.
_AIRBENCH_MUON_LR = 0.24
_AIRBENCH_BIAS_LR = 0.053
_AIRBENCH_HEAD_LR = 0.67
_WHITENING_BIAS_EPOCHS = 3


def build_optimizers(network: nn.Module, recipe: Recipe, *, fused: bool) -> list[Optimizer]:
    """Each parameter group also gets the `base_lr` that the learning-rate schedule scales."""
    body, head = _split_body_and_head(network)
    optimizers: list[Optimizer]
    if recipe.optimizer != "muon":
        optimizers = [_sgd_or_adam(_layers(network, body, recipe), head, recipe, fused=fused)]
    elif isinstance(network, WhitenedNet):
        optimizers = [_airbench_muon(body, head, recipe)]
    else:
        optimizers = _muon_and_adamw(body, head, recipe)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["base_lr"] = group["lr"]
    return optimizers


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _split_body_and_head(network: nn.Module) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The trainable parameters of the body, by name, and those of the head."""
    head_layer = head_name(network)
    body: dict[str, Tensor] = {}
    head: list[Tensor] = []
    for name, parameter in network.named_parameters():
        if not parameter.requires_grad:
            continue
        layer, _, _ = name.rpartition(".")
        if layer == head_layer:
            head.append(parameter)
        else:
            body[name] = parameter
    return body, head


def _weights(body: dict[str, Tensor]) -> list[Tensor]:
    """Convolution filters and weight matrices."""
    return [parameter for parameter in body.values() if parameter.ndim > 1]


def _biases(body: dict[str, Tensor]) -> list[Tensor]:
    """Biases, and the scales of normalization layers."""
    return [parameter for parameter in body.values() if parameter.ndim <= 1]


def _layers(
    network: nn.Module, body: dict[str, Tensor], recipe: Recipe
) -> dict[float, dict[str, Tensor]]:
    """The body's parameters, by their learning rate under layer-wise decay."""
    if not isinstance(network, Dinov2):
        return {recipe.lr: body}
    layers: dict[float, dict[str, Tensor]] = {}
    for name, parameter in body.items():
        lr = recipe.lr * recipe.layer_decay ** network.blocks_after(name)
        layers.setdefault(lr, {})[name] = parameter
    return layers


def _sgd_or_adam(
    layers: dict[float, dict[str, Tensor]], head: list[Tensor], recipe: Recipe, *, fused: bool
) -> torch.optim.Optimizer:
    head_lr = recipe.lr * recipe.head_lr_factor
    groups: list[dict[str, Any]] = []
    for lr, body in layers.items():
        groups.append({"params": _weights(body), "weight_decay": recipe.weight_decay, "lr": lr})
        groups.append({"params": _biases(body), "weight_decay": 0.0, "lr": lr})
    groups.append({"params": head, "weight_decay": recipe.weight_decay, "lr": head_lr})
    groups = [group for group in groups if group["params"]]
    use_fused = True if fused else None  # False would also turn off torch's foreach kernels.
    if recipe.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, recipe.lr, momentum=0.9, nesterov=True, fused=use_fused)
        if fused:
            _zero_momentum(sgd)
        return sgd
    if recipe.optimizer == "adam":
        return torch.optim.Adam(groups, recipe.lr, fused=use_fused)
    return torch.optim.AdamW(groups, recipe.lr, fused=use_fused)


def _zero_momentum(sgd: torch.optim.SGD) -> None:
    """Fused SGD leaves its buffers uninitialized if the loss scaler skips the first step."""
    for parameter in parameters_of(sgd):
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _muon_group(weights: list[Tensor], recipe: Recipe) -> dict[str, Any]:
    return {"params": weights, "lr": recipe.lr, "momentum": 0.6, "use_muon": True}


def _muon_and_adamw(body: dict[str, Tensor], head: list[Tensor], recipe: Recipe) -> list[Optimizer]:
    """Muon trains the body's weights, and AdamW trains its biases and the head."""
    adamw_lr = recipe.lr / 100
    weight_decay = recipe.weight_decay / adamw_lr  # AdamW multiplies it by the learning rate.
    parameters = [*_biases(body), *head]
    adamw = torch.optim.AdamW(parameters, adamw_lr, weight_decay=weight_decay, fused=True)
    weights = _weights(body)
    if not weights:
        return [adamw]
    return [Muon([_muon_group(weights, recipe)]), adamw]


def _airbench_muon(body: dict[str, Tensor], head: list[Tensor], recipe: Recipe) -> Muon:
    """The learning rates of the biases and the head keep airbench's ratio to that of Muon."""
    # airbench sums the loss over a batch, and this trainer takes its mean.
    scale = recipe.batch_size * recipe.lr / _AIRBENCH_MUON_LR
    bias_lr = _AIRBENCH_BIAS_LR * scale
    head_lr = _AIRBENCH_HEAD_LR * scale * recipe.head_lr_factor
    body = dict(body)
    whitening_bias = [body.pop("whiten.bias")] if "whiten.bias" in body else []
    sgd_groups: list[dict[str, Any]] = [
        {"params": whitening_bias, "lr": bias_lr, "decay_epochs": _WHITENING_BIAS_EPOCHS},
        {"params": _biases(body), "lr": bias_lr},
        {"params": head, "lr": head_lr},
    ]
    for group in sgd_groups:
        group["momentum"] = 0.85
        group["weight_decay"] = recipe.weight_decay / group["lr"]
    return Muon([_muon_group(_weights(body), recipe), *sgd_groups])
