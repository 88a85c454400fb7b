"""Fitting a recipe to the dataset's size and the run's parameters. Pure, and free of torch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.networks.backbones import BACKBONES
from pixkiln.model_zoo.recipes import RECIPES, Recipe
from pixkiln.tasks.config.specs import ModelSpec
from pixkiln.tasks.planning.time_limit import cpu_frozen_blocks

_DEFAULT_LR = {"sgd": 0.05, "adam": 1e-3, "adamw": 1e-3, "muon": 0.2}
_HEAD_ONLY_SETTINGS: dict[str, Any] = {
    "head_only": True,
    "epochs": 40,
    "lr": 1e-3,
    "head_lr_factor": 1.0,
    "mix": False,
    "average_decay": 0.0,
}
_EPOCH_KEYS = {
    *("epochs", "batch_size", "lr", "optimizer", "schedule", "weight_decay"),
    *("accumulation", "patience"),
}
_SMALL_DATASET_IMAGES = 40_000
_SMALL_DATASET_MIN_STEPS = 300
_SMALL_DATASET_MAX_EPOCHS = 30
MAX_EPOCHS_IN_TIME_LIMIT = 40
"""The ranks lower this to what fits. More epochs would need other regularization to pay off."""
_GPU_FINE_TUNING_BATCH_SIZE = 128
"""It keeps eight GPUs busy. It does not depend on their number, so a job can resume on fewer."""
_MIN_BATCH_SIZE = 16
_LONG_RUN_EPOCHS = 50
_LONG_RUN_STEPS = 5000


def fit_recipe(
    base: Recipe,
    spec: ModelSpec,
    *,
    network: str,
    classes: Sequence[str],
    images: int,
    gpu: bool,
    has_start: bool,
    has_time_to_fine_tune: bool = False,
) -> Recipe:
    """`images` counts the training images. `has_start` is whether there are starting weights."""
    recipe = replace(base, network=network)
    if base.probe:
        recipe = _fit_probe(recipe, spec, gpu=gpu, has_time=has_time_to_fine_tune)
    elif not base.head_only and _wants_head_only(base, spec, gpu=gpu, has_start=has_start):
        recipe = replace(recipe, **_HEAD_ONLY_SETTINGS)
    if spec.recipe == "auto":
        recipe = _fit_to_dataset(recipe, spec, classes, images)
        if base.probe and gpu:
            recipe = replace(recipe, lr=base.lr * math.sqrt(recipe.batch_size / base.batch_size))
    recipe = _apply_overrides(recipe, spec, images)
    recipe = _regularize_long_run(recipe, spec, images)
    if spec.recipe == "auto" and spec.time_limit_minutes and "epochs" not in spec.overrides:
        recipe = replace(recipe, epochs=max(recipe.epochs, MAX_EPOCHS_IN_TIME_LIMIT))
    _check_strategy(recipe, spec.strategy)
    return _apply_augment_level(recipe, spec.augment)


def unused_parameters(recipe: Recipe, spec: ModelSpec) -> list[str]:
    """The parameters that the run sets, although its recipe does not read them."""
    if not (recipe.probe and recipe.head_only):
        return []
    unused = [key for key in spec.overrides if key in _EPOCH_KEYS]
    return unused if spec.augment == "standard" else [*unused, "augment"]


def _fit_probe(recipe: Recipe, spec: ModelSpec, *, gpu: bool, has_time: bool) -> Recipe:
    """`auto` fine-tunes from the probe when there is a GPU or the time for it."""
    recipe = replace(recipe, keep="best")  # The validation images decide whether fine-tuning won.
    if spec.recipe != "auto":
        return recipe
    if gpu:
        return replace(recipe, head_only=False, batch_size=_GPU_FINE_TUNING_BATCH_SIZE)
    frozen_blocks = cpu_frozen_blocks(BACKBONES[recipe.network])
    return replace(
        recipe, head_only=not has_time, frozen_blocks=frozen_blocks, batch_size=_MIN_BATCH_SIZE
    )


def fine_tuned(probe: Recipe, images: int, *, gpu: bool, has_time_limit: bool) -> Recipe:
    """A frozen probe that has won `auto`'s selection, and goes on to fine-tune its backbone."""
    epochs = MAX_EPOCHS_IN_TIME_LIMIT if has_time_limit else probe.epochs
    recipe = replace(probe, head_only=False, epochs=epochs, batch_size=_MIN_BATCH_SIZE)
    if not gpu:
        return replace(recipe, frozen_blocks=cpu_frozen_blocks(BACKBONES[probe.network]))
    batch_size = _batch_size_for(images, _GPU_FINE_TUNING_BATCH_SIZE)
    lr = probe.lr * math.sqrt(batch_size / RECIPES[probe.name].batch_size)
    return replace(recipe, batch_size=batch_size, lr=lr)


def _batch_size_for(images: int, largest: int) -> int:
    return min(largest, max(_MIN_BATCH_SIZE, images // 20))


def _wants_head_only(base: Recipe, spec: ModelSpec, *, gpu: bool, has_start: bool) -> bool:
    if "head_only" in spec.overrides:
        return bool(spec.overrides["head_only"])
    # On a CPU, fine-tuning a whole network on photos is too slow to be the default.
    is_default_finetune = spec.recipe == "auto" and base.name == "finetune"
    return is_default_finetune and has_start and not gpu and spec.strategy == "ddp"


def _fit_to_dataset(recipe: Recipe, spec: ModelSpec, classes: Sequence[str], images: int) -> Recipe:
    """A small dataset gets smaller batches and more epochs, so that it has enough steps."""
    batch_size = spec.overrides.get("batch_size") or _batch_size_for(images, recipe.batch_size)
    recipe = replace(recipe, batch_size=batch_size)
    if images < _SMALL_DATASET_IMAGES and not recipe.probe:
        steps_per_epoch = math.ceil(images / batch_size)
        epochs_needed = math.ceil(_SMALL_DATASET_MIN_STEPS / steps_per_epoch)
        epochs = max(recipe.epochs, min(epochs_needed, _SMALL_DATASET_MAX_EPOCHS))
        recipe = replace(recipe, epochs=epochs)
    is_digits_or_letters = all(len(name) == 1 and name.isalnum() for name in classes)
    return without_flips(recipe) if is_digits_or_letters else recipe


def _apply_overrides(recipe: Recipe, spec: ModelSpec, images: int) -> Recipe:
    optimizer = spec.overrides.get("optimizer", recipe.optimizer)
    if optimizer != recipe.optimizer:
        recipe = replace(recipe, lr=_DEFAULT_LR[optimizer])
    recipe = replace(recipe, **spec.overrides)
    recipe = replace(recipe, batch_size=min(recipe.batch_size, images))
    if recipe.patience:  # Early stopping needs validation images.
        recipe = replace(recipe, keep="best")
    return recipe


def _regularize_long_run(recipe: Recipe, spec: ModelSpec, images: int) -> Recipe:
    """Mixup, CutMix and an exponential moving average of the weights pay off only in long runs."""
    has_many_steps = recipe.epochs * images >= _LONG_RUN_STEPS * recipe.batch_size
    is_long = recipe.epochs >= _LONG_RUN_EPOCHS and has_many_steps
    if not is_long or recipe.head_only or spec.recipe not in ("auto", "resnet", "finetune"):
        return recipe
    recipe = replace(recipe, mix=recipe.name in ("resnet", "finetune"))
    if spec.strategy == "ddp":
        recipe = replace(recipe, average_decay=0.998)
    return recipe


def _check_strategy(recipe: Recipe, strategy: str) -> None:
    """Refuse what cannot be trained once the model is sharded."""
    if strategy == "ddp":
        return
    if recipe.optimizer == "muon":
        problem = "the muon optimizer needs unsharded weights; try recipe resnet"
    elif recipe.probe:
        problem = "the probe leaves too little to shard; try recipe finetune"
    elif recipe.head_only:
        problem = "head_only leaves too little to shard"
    elif recipe.average_decay:
        problem = "weight averaging needs the whole network at each step"
    elif recipe.precision == "fp16":
        problem = "fp16 needs a scaled loss; try precision bf16"
    else:
        return
    raise InputError(f"Strategy {strategy} cannot train this {recipe.name} recipe: {problem}.")


def _apply_augment_level(recipe: Recipe, level: str) -> Recipe:
    if level in ("none", "no_flip"):
        recipe = without_flips(recipe)
    if level in ("none", "no_crop"):  # Each of these can move a defect out of view.
        views = "mirror" if recipe.views == "mirror_shift" else recipe.views
        recipe = replace(recipe, shift=0, crop_area=1.0, rotation=0.0, mix=False, views=views)
    if level == "none":
        recipe = replace(recipe, jitter=0.0)
    if level == "strong":
        recipe = replace(recipe, crop_area=min(recipe.crop_area, 0.35), jitter=0.3)
    return recipe


def without_flips(recipe: Recipe) -> Recipe:
    """No flips and no turns, in training or in test-time augmentation."""
    rotation = min(recipe.rotation, RECIPES["convnet"].rotation)
    return replace(recipe, mirror="never", rotation=rotation, views="plain")
