"""The search space: a default around the recipe's own values, which `pixkiln.toml` can change."""

import itertools
import math
import random
from typing import Any

from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.job import TrainingPlan
from pixkiln.model_zoo.networks.backbones import BACKBONES
from pixkiln.model_zoo.recipes import Recipe
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.recipes import Range, Space, Value
from pixkiln.tasks.config.settings import Settings, settings_path
from pixkiln.tasks.planning.plan import network_name

Values = dict[str, Value]
"""The parameters of train that a trial sets."""

_LR_FACTOR = 5
_MUON_LR_FACTOR = 2.5
_DECAY_FACTOR = 10
_MAX_DECAY = 0.3
_SIZE_FACTORS = (1.25, 0.75, 1.5)
_MAX_SIZE = 2048
_MAX_GRID_POINTS = 64
_MAX_POINTS_IN_ORDER = 8


def is_frozen_probe(recipe: Recipe) -> bool:
    """Such a recipe trains no epochs, and its score comes from cross-validation."""
    return recipe.probe and recipe.head_only


def search_space(params: TrainParameters, plan: TrainingPlan, settings: Settings) -> Space:
    """A parameter that the run sets is left out."""
    recipe_name = plan.recipe.name if params.recipe == "auto" else params.recipe
    space = _default_space(plan) | settings.search_space(recipe_name)
    fixed = params.model_dump(exclude_unset=True, exclude_none=True)
    space = {key: dimension for key, dimension in space.items() if dimension and key not in fixed}
    if not space:
        raise InputError(
            "Nothing is left to tune: this run sets all parameters of the search space. Unset one, "
            f"or add another to [tune.{recipe_name}] in {settings_path()}."
        )
    for network in space.get("model", ()):
        network_name(str(network), settings)
    return space


def default_values(params: TrainParameters, plan: TrainingPlan, space: Space) -> Values:
    """What a run of train would use, for each parameter of the space."""
    others = {
        "augment": params.augment,
        "image_size": plan.card.preprocessing.size,
        "model": plan.recipe.network,
    }
    known: dict[str, Any] = vars(plan.recipe) | others
    return {key: known[key] for key in space}


def grid(space: Space, trials: int) -> list[Values] | None:
    """Every point of a small space of lists, in the order to try them. A sampler would repeat some.

    None for any other space.
    """
    lists = [dimension for dimension in space.values() if isinstance(dimension, list)]
    if len(lists) < len(space) or math.prod(map(len, lists)) > max(trials, _MAX_GRID_POINTS):
        return None
    points = [dict(zip(space, point, strict=True)) for point in itertools.product(*lists)]
    if len(points) > max(trials, _MAX_POINTS_IN_ORDER):
        random.Random(0).shuffle(points)  # In order, the first parameter would never change.
    return points


def describe_space(space: Space) -> str:
    return "; ".join(f"{key} {_describe_dimension(value)}" for key, value in space.items())


def _describe_dimension(dimension: Range | list[Value]) -> str:
    if isinstance(dimension, Range):
        return f"{dimension.low:g} to {dimension.high:g}"
    return ", ".join(map(format_value, dimension))


def format_value(value: Value) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _default_space(plan: TrainingPlan) -> Space:
    recipe = plan.recipe
    if is_frozen_probe(recipe):  # Cross-validation chooses its penalty in every trial.
        # `balance` comes last, so that the trials which share their features follow each other.
        return {"image_size": _image_sizes(plan), "balance": [False, True]}

    lr_factor = _MUON_LR_FACTOR if recipe.optimizer == "muon" else _LR_FACTOR
    batch_size = recipe.batch_size
    space: Space = {
        "lr": Range(low=recipe.lr / lr_factor, high=recipe.lr * lr_factor, log=True),
        "batch_size": list(dict.fromkeys([batch_size, max(2, batch_size // 2), 2 * batch_size])),
    }
    decay = recipe.weight_decay
    if 0 < decay <= _MAX_DECAY:
        high = min(_MAX_DECAY, decay * _DECAY_FACTOR)
        space["weight_decay"] = Range(low=decay / _DECAY_FACTOR, high=high, log=True)
    if not recipe.head_only:  # Otherwise the features are computed once, from whole images.
        has_crops = recipe.shift > 0 or recipe.crop_area < 1
        space["augment"] = ["standard", "strong", *(["no_crop"] if has_crops else [])]
    if recipe.metric != "accuracy":  # Balancing trades accuracy for the recall of rare classes.
        space["balance"] = [False, True]
    return space


def _image_sizes(plan: TrainingPlan) -> list[Value]:
    size = plan.card.preprocessing.size
    backbone = BACKBONES.get(plan.card.network)
    step = backbone.size_step if backbone else None
    if step is None:  # The network may take only one size.
        return []
    sizes = [size, *(step * max(2, round(size * factor / step)) for factor in _SIZE_FACTORS)]
    largest = size if plan.recipe.name == "compact" else _MAX_SIZE  # Its purpose is speed.
    return [each for each in dict.fromkeys(sizes) if each <= largest]
