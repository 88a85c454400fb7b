"""A recipe's optimizers, their parameter groups and their learning-rate schedules.

Each schedule is a function of the step, so it has no state to checkpoint.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..networks.backbones import blocks_after
from ..networks.build import head_name
from ..networks.whitened import WhitenedNet
from ..recipes import Recipe
from .session import supports_bfloat16

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 3
_VELOCITY_KEY = "velocity"

# The learning rates of airbench, which the whitened networks follow.
_AIRBENCH_MUON_LR = 0.24
_AIRBENCH_BIAS_LR = 0.053
_AIRBENCH_HEAD_LR = 0.67
_WHITENING_BIAS_EPOCHS = 3


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push every singular value of each matrix in a batch toward one, by Newton-Schulz steps."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / (wide.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if wide.is_cuda and supports_bfloat16(wide.device):
        wide = wide.bfloat16()
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = wide @ wide.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.baddbmm(wide, polynomial, wide, beta=linear)
    result = wide.mT if is_tall else wide
    return result.to(matrices.dtype)


class Muon:
    """The Muon optimizer for convolution filters: momentum with a roughly orthogonal update.

    A parameter group without `use_muon` gets SGD with Nesterov momentum and weight decay.

    It does not inherit from torch.optim.Optimizer, because creating one imports torch's compiler,
    which takes as long as a whole run of these recipes on a GPU. It has the part of that interface
    that the trainer uses.
    """

    # torch's loss scaler then leaves unscaling to `step`, and need not wait for the GPU to learn
    # whether the gradients overflowed. It sets the two tensors for the length of a step.
    _step_supports_amp_scaling = True
    grad_scale: Tensor
    found_inf: Tensor

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.param_groups = groups
        self._parameters: list[Tensor] = []
        for group in groups:
            self._parameters.extend(group["params"])
        self._velocity = {parameter: torch.zeros_like(parameter) for parameter in self._parameters}

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            updates = [parameter.grad for parameter in parameters]
            if hasattr(self, "found_inf"):
                self._unscale(updates)
            velocities = [self._velocity[parameter] for parameter in parameters]
            weight_decay = group.get("weight_decay")
            if weight_decay:
                torch._foreach_add_(updates, parameters, alpha=weight_decay)
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, updates)
            torch._foreach_add_(updates, velocities, alpha=group["momentum"])
            if group.get("use_muon"):
                _orthogonalize_in_place(updates)
                _normalize_in_place(parameters)
            torch._foreach_add_(parameters, updates, alpha=-group["lr"])

    def _unscale(self, gradients: list[Tensor]) -> None:
        """If any gradient overflowed, all become zero, and the step follows the momentum alone."""
        for gradient in gradients:
            gradient.nan_to_num_()
        torch._foreach_mul_(gradients, ((self.found_inf == 0) / self.grad_scale).squeeze())

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        state = {
            index: {_VELOCITY_KEY: self._velocity[parameter]}
            for index, parameter in enumerate(self._parameters)
        }
        return {"state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for index, values in state_dict["state"].items():
            parameter = self._parameters[index]
            self._velocity[parameter].copy_(values[_VELOCITY_KEY])


def _orthogonalize_in_place(updates: list[Tensor]) -> None:
    """Treat each update as a matrix with one row per filter. Equal shapes go in one batch."""
    updates_by_shape = defaultdict(list)
    for update in updates:
        # Channels last, which is the order in memory. The order of the columns does not matter.
        updates_by_shape[update.shape].append(update.movedim(1, -1))
    for same_shape in updates_by_shape.values():
        stacked = torch.stack(same_shape)
        orthogonal = orthogonalize(stacked.flatten(2)).reshape(stacked.shape)
        torch._foreach_copy_(same_shape, orthogonal.unbind())


def _normalize_in_place(weights: list[Tensor]) -> None:
    """Rescale each layer's weights so that their norm is the square root of its output count."""
    norms = torch._foreach_clamp_min(torch._foreach_norm(weights), 1e-12)
    target_norms = [len(weight) ** 0.5 for weight in weights]
    torch._foreach_div_(weights, torch._foreach_div(norms, target_norms))


Optimizer = torch.optim.Optimizer | Muon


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
    distances = blocks_after(network, recipe.network)
    layers: dict[float, dict[str, Tensor]] = {}
    for name, parameter in body.items():
        lr = recipe.lr * recipe.layer_decay ** distances[name]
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


def lr_factor(recipe: Recipe, step: int, total_steps: int) -> float:
    """The fraction of the base learning rate to use at a step. Steps are counted from 0."""
    warmup_steps = int(recipe.warmup * total_steps)
    if step < warmup_steps:
        return (step + 1) / (warmup_steps + 1)
    decay_step = step - warmup_steps
    decay_steps = total_steps - warmup_steps
    fraction_done = decay_step / decay_steps
    if recipe.schedule == "linear":
        return 1 - fraction_done
    if recipe.schedule == "cosine":
        return (1 + math.cos(math.pi * fraction_done)) / 2
    if recipe.schedule == "step":
        thirds_done = 3 * decay_step // decay_steps
        return 0.5**thirds_done
    return 1.0


def set_learning_rates(optimizers: list[Optimizer], factor: float, epochs_done: float) -> None:
    """A group that has `decay_epochs` also decays linearly to zero over that many epochs."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            max_factor = 1.0
            if "decay_epochs" in group:
                max_factor = max(0.0, 1 - epochs_done / group["decay_epochs"])
            group["lr"] = group["base_lr"] * min(factor, max_factor)
