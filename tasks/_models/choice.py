"""From parameters and data to one exact recipe. Pure, and free of torch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pixkiln.model_zoo._card import OWN_NETWORKS, ModelCard
from pixkiln.model_zoo._errors import InputError
from pixkiln.model_zoo._recipes import RECIPES, Recipe
from pixkiln.tasks._parameters import TrainParameters
from pixkiln.tasks._settings import Settings

SMALL_SIDE, PHOTO_SIZE = 64, 224
_RECIPE_OF = {"sprint_net": "sprint", "speedrun_net": "speedrun", "simple_cnn": "tutorial"}
_USUAL_LR = {"sgd": 0.05, "adam": 1e-3, "adamw": 1e-3, "muon": 0.2}
_HEAD_ONLY: dict[str, Any] = {
    "epochs": 40,
    "lr": 1e-3,
    "head_lr_factor": 1.0,
    "mix": False,
    "average_decay": 0.0,
}
_PASSED_ON = (
    *("epochs", "batch_size", "lr", "seed", "optimizer", "schedule", "weight_decay"),
    *("precision", "accumulation", "metric", "patience", "balance", "head_only"),
)
_LONG_EPOCHS, _LONG_STEPS = 50, 5000
_SMALL_DATA, _FEWEST_STEPS, _MOST_FITTED_EPOCHS = 40_000, 300, 30


def base_recipe(
    given: TrainParameters, settings: Settings, *, side: int, gpu: bool, network: str | None
) -> Recipe:
    """`network` is the one that the user named, or that the starting model has."""
    if given.recipe != "auto":
        return settings.recipe(given.recipe)
    photos = side > SMALL_SIDE and given.pretrained is not False
    if network in _RECIPE_OF:
        return RECIPES[_RECIPE_OF[network]]
    if network in settings.networks and not (given.weights or given.warm_start):
        return RECIPES["resnet"]
    if photos and not given.weights:
        return replace(RECIPES["finetune"], network="resnet50")
    if given.pretrained or given.weights or (network and not given.model):
        return RECIPES["finetune"]
    if network or side > SMALL_SIDE or given.strategy != "ddp":
        return RECIPES["resnet"]
    return RECIPES["speedrun" if gpu else "sprint"]


def image_size(
    given: TrainParameters, settings: Settings, side: int, start: ModelCard | None
) -> int:
    if given.image_size or start:
        return given.image_size or start.preprocessing.size  # type: ignore[union-attr]
    recipe = base_recipe(given, settings, side=side, gpu=False, network=given.model)
    network = given.model or recipe.network
    if network == "simple_cnn":
        return 32
    if network in OWN_NETWORKS:
        return min(max(side, 16), SMALL_SIDE)
    if network in settings.networks and side <= SMALL_SIDE:
        return max(side, 16)
    if network.startswith("inception_v3"):
        return 299
    if side > SMALL_SIDE or "resnet" not in network:
        return PHOTO_SIZE
    # Pretrained filters expect larger things than a thumbnail shows.
    return max(32, side) * (3 if recipe.name == "finetune" or given.pretrained else 1)


def fit_recipe(
    base: Recipe,
    given: TrainParameters,
    *,
    network: str,
    classes: Sequence[str],
    images: int,
    gpu: bool,
    has_start: bool,
) -> Recipe:
    recipe, auto = replace(base, network=network), given.recipe == "auto"
    head_only = given.head_only
    if head_only is None:  # On a CPU, whole networks learn from photos too slowly to be a default.
        slow = auto and base.name == "finetune" and not gpu and given.strategy == "ddp"
        head_only = base.head_only or (slow and has_start)
    if head_only and not base.head_only:
        recipe = replace(recipe, head_only=True, **_HEAD_ONLY)
    if auto:
        batch_size = given.batch_size or min(recipe.batch_size, max(16, images // 20))
        if images < _SMALL_DATA:
            enough = math.ceil(_FEWEST_STEPS / math.ceil(images / batch_size))
            recipe = replace(recipe, epochs=max(recipe.epochs, min(enough, _MOST_FITTED_EPOCHS)))
        recipe = replace(recipe, batch_size=batch_size)
        if all(len(name) == 1 and name.isalnum() for name in classes):
            recipe = replace(recipe, mirror="never", views="plain")  # Digits and letters.
    if given.optimizer and given.optimizer != recipe.optimizer:
        recipe = replace(recipe, lr=_USUAL_LR[given.optimizer])
    changes = {key: getattr(given, key) for key in _PASSED_ON}
    recipe = replace(recipe, **{key: value for key, value in changes.items() if value is not None})
    recipe = replace(recipe, batch_size=min(recipe.batch_size, images))
    if recipe.patience:
        recipe = replace(recipe, keep="best")  # Stopping early needs validation images.
    long = (
        recipe.epochs >= _LONG_EPOCHS and recipe.epochs * images >= _LONG_STEPS * recipe.batch_size
    )
    if long and given.recipe in ("auto", "resnet", "finetune") and not recipe.head_only:
        recipe = replace(recipe, mix=base.name in ("resnet", "finetune"))
        recipe = replace(recipe, average_decay=0.998) if given.strategy == "ddp" else recipe
    _check_strategy(recipe, given.strategy)
    return _augmented(recipe, given.augment)


def _check_strategy(recipe: Recipe, strategy: str) -> None:
    for fault, applies in {
        "the muon optimizer needs whole filters; try recipe resnet": recipe.optimizer == "muon",
        "head_only leaves too little to share out": recipe.head_only,
        "weight averaging needs the whole network at each step": recipe.average_decay,
        "fp16 needs a scaled loss; try precision bf16": recipe.precision == "fp16",
    }.items():
        if applies and strategy != "ddp":
            raise InputError(
                f"Strategy {strategy} cannot train this {recipe.name} recipe: {fault}."
            )


def _augmented(recipe: Recipe, level: str) -> Recipe:
    if level in ("none", "no_flip"):
        recipe = replace(recipe, mirror="never", views="plain")
    if level in ("none", "no_crop"):  # A shift, a crop or a CutMix patch can hide a defect.
        views = "mirror" if recipe.views == "mirror_shift" else recipe.views
        recipe = replace(recipe, shift=0, crop_area=1.0, mix=False, views=views)
    if level == "none":
        recipe = replace(recipe, jitter=0.0)
    if level == "strong":
        recipe = replace(recipe, crop_area=min(recipe.crop_area, 0.35), jitter=0.3)
    return recipe
