"""Learning-rate schedules. Each is a function of the step, so it has no state to checkpoint."""

import math

from .._recipes import Recipe
from .optimizers import Optimizer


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
