"""Choosing the recipe and the image size for a run."""

import math
from collections.abc import Callable
from dataclasses import replace

from pixkiln.model_zoo.card import BUILT_IN_NETWORKS, ModelCard, Preprocessing
from pixkiln.model_zoo.networks.backbones import (
    BACKBONES,
    LARGE_BACKBONE,
    is_probe_backbone,
)
from pixkiln.model_zoo.recipes import LARGE_CONVNET, RECIPES, Recipe, for_network
from pixkiln.tasks.config.settings import Settings
from pixkiln.tasks.config.specs import ModelSpec
from pixkiln.tasks.planning import time_limit
from pixkiln.tasks.planning.detector import DETECTOR_RECIPE, detector_size
from pixkiln.tasks.planning.time_limit import CpuPlan

SMALL_SIDE = 64
"""Images up to this side are thumbnails, like CIFAR's. Larger ones are photos."""
PHOTO_SIZE = 224
_MIN_SIZE = 16
_MIN_PRETRAINED_SIZE = 64
_PROBE_THUMBNAIL_SIZE = 112
_RECIPE_FOR_NETWORK = {
    RECIPES[name].network: name
    for name in ("sprint", "speedrun", "tutorial", "convnet", "local_features")
}


class RecipeChooser:
    """Chooses a run's recipe once. The image size and the training plan both follow from it.

    `side` is always the typical longer side of the dataset's images. `start` is the card of the
    model to start from. The CPU's measured speed is remembered for each `dataset`.
    `recipe` is one that `auto` has chosen by trials.
    """

    def __init__(
        self,
        spec: ModelSpec,
        settings: Settings,
        start: ModelCard | None = None,
        *,
        has_gpu: Callable[[], bool] = lambda: False,
        dataset: str = "",
        recipe: Recipe | None = None,
    ) -> None:
        self._recipe = recipe
        self.spec = spec
        self.settings = settings
        self._start = start
        self._chosen: dict[int, Recipe | None] = {}
        self._has_gpu = has_gpu
        self._dataset = dataset
        self._cpu_plan: CpuPlan | None = None

    @property
    def has_time_to_fine_tune(self) -> bool:
        return self._cpu_plan is not None and self._cpu_plan.has_time_to_fine_tune

    def base_recipe(self, side: int, *, gpu: bool) -> Recipe:
        """The recipe, before it is fitted to the dataset's size and the run's parameters."""
        if side not in self._chosen:
            self._chosen[side] = self._choose(side)
        recipe = self._chosen[side] or RECIPES["speedrun" if gpu else "sprint"]
        if not recipe.probe or self.spec.recipe != "auto":
            return recipe
        if self._cpu_plan:
            return replace(recipe, network=self._cpu_plan.backbone.name)
        return replace(recipe, network=LARGE_BACKBONE.name) if gpu else recipe

    def preprocessing(self, side: int, images: int) -> Preprocessing:
        """How to decode this many images. The plan adds the network's mean and std later."""
        spec = self.spec
        size = spec.image_size or self._default_size(side)
        is_auto_probe = spec.recipe == "auto" and self.base_recipe(side, gpu=False).probe
        if is_auto_probe and spec.time_limit_minutes and not self._has_gpu():
            self._cpu_plan = self._plan_for_cpu(size, images, 60 * spec.time_limit_minutes)
            size = self._cpu_plan.size
        return Preprocessing(size=size)

    def explain(self, recipe: Recipe, *, gpu: bool) -> str:
        """Why `auto` chose this probe, in a sentence or two for the log."""
        plan = self._cpu_plan
        if plan:
            text = f"At this machine's measured speed, {recipe.network} at {plan.size} px "
            text += f"sees every image in {plan.probe_seconds / 60:.1f} minutes. "
            if not plan.fits:
                return text + "That is the quickest choice, and the run may exceed its time limit."
            text += "It is the best backbone that fits the time limit"
            return text + ("." if recipe.head_only else ", and the rest goes to fine-tuning.")
        if gpu:
            return "These are photos and there is a GPU, so auto starts from a large backbone."
        if not recipe.head_only:
            return "These are photos, so auto fits a head first, and fine-tunes from there."
        return (
            "These are photos and there is no GPU, so auto starts with a head on a frozen, "
            "pretrained backbone. With a time limit, it can take a larger one and fine-tune it."
        )

    def _plan_for_cpu(self, size: int, images: int, limit_seconds: float) -> CpuPlan:
        """What the user has fixed, the network or the size, stays as it is."""
        spec = self.spec
        network = self._start.network if self._start else spec.model
        is_size_fixed = bool(spec.image_size or self._start)
        candidates = [
            (
                BACKBONES[network] if network else backbone,
                size if is_size_fixed else min(size, limit),
            )
            for backbone, limit in time_limit.BEST_FIRST
        ]
        speed = time_limit.cpu_speed((self._dataset, images, limit_seconds))
        return time_limit.plan_for_cpu(candidates, images, limit_seconds, speed)

    def _choose(self, side: int) -> Recipe | None:
        """None means the default for thumbnails, which depends on the device."""
        spec = self.spec
        if spec.normal_class:
            return DETECTOR_RECIPE
        network = self._start.network if self._start else spec.model
        if spec.recipe != "auto":
            return self._recipe or for_network(self.settings.recipe(spec.recipe), network)
        is_photos = side > SMALL_SIDE
        if convnet := self._starting_models_convnet():
            return convnet
        if network in _RECIPE_FOR_NETWORK:
            return RECIPES[_RECIPE_FOR_NETWORK[network]]
        if network in self.settings.networks and not (spec.weights or spec.warm_start):
            return RECIPES["resnet"]
        if self._wants_probe(network, is_photos=is_photos):
            return RECIPES["probe"]
        if is_photos and spec.pretrained is not False and not spec.weights:
            return replace(RECIPES["finetune"], network="resnet50")
        if spec.pretrained or spec.weights or (self._start and not spec.model):
            return RECIPES["finetune"]
        if network or is_photos or spec.strategy != "ddp":
            return RECIPES["resnet"]
        return None

    def _starting_models_convnet(self) -> Recipe | None:
        """A warm start flips and turns the images only as its starting model's recipe did."""
        earlier = self._start.provenance.get("recipe", {}) if self._start else {}
        for recipe in (RECIPES["convnet"], LARGE_CONVNET):
            if (recipe.name, recipe.network) == (earlier.get("name"), earlier.get("network")):
                kept = {key: earlier[key] for key in ("mirror", "rotation", "views")}
                return replace(recipe, **kept)
        return None

    def _wants_probe(self, network: str | None, *, is_photos: bool) -> bool:
        spec = self.spec
        if spec.pretrained is False or spec.strategy != "ddp":
            return False
        if network:
            return is_probe_backbone(network)
        return is_photos and not spec.weights

    def _default_size(self, side: int) -> int:
        if self.spec.normal_class:
            return detector_size(side)
        recipe = self.base_recipe(side, gpu=False)  # Both thumbnail defaults take the same size.
        if recipe.image_size:
            return recipe.image_size
        if self._start:
            return self._start.preprocessing.size
        network = self.spec.model or recipe.network
        if network == "simple_cnn":
            return 32
        if network in (RECIPES["convnet"].network, RECIPES["local_features"].network):
            return min(
                32 * math.ceil(max(side, _MIN_PRETRAINED_SIZE) / 32), BACKBONES[network].size
            )
        if network in BUILT_IN_NETWORKS:
            return min(max(side, _MIN_SIZE), SMALL_SIDE)
        if network in self.settings.networks and side <= SMALL_SIDE:
            return max(side, _MIN_SIZE)
        if is_probe_backbone(network) and side <= SMALL_SIDE:
            return _PROBE_THUMBNAIL_SIZE
        if network.startswith("inception_v3"):
            return 299
        if side > SMALL_SIDE or "resnet" not in network:
            return BACKBONES[network].size if network in BACKBONES else PHOTO_SIZE
        # Pretrained filters expect larger objects than a thumbnail shows, so it is upscaled.
        is_pretrained = recipe.name == "finetune" or recipe.probe or self.spec.pretrained
        return max(32, side) * (3 if is_pretrained else 1)
