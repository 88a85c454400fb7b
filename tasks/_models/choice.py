"""Choosing the recipe and the image size for a run. Pure, and free of torch."""

from dataclasses import replace

from pixkiln.model_zoo._card import BUILT_IN_NETWORKS, ModelCard, Preprocessing
from pixkiln.model_zoo._recipes import RECIPES, Recipe
from pixkiln.tasks._config.parameters import TrainParameters
from pixkiln.tasks._config.settings import Settings

SMALL_SIDE = 64
"""Images up to this side are thumbnails, like CIFAR's. Larger ones are photos."""
PHOTO_SIZE = 224
_MIN_SIZE = 16
_RECIPE_FOR_NETWORK = {"sprint_net": "sprint", "speedrun_net": "speedrun", "simple_cnn": "tutorial"}


class RecipeChooser:
    """Chooses a run's recipe once. The image size and the training plan both follow from it.

    `side` is always the typical longer side of the dataset's images. `start` is the card of the
    model to start from.
    """

    def __init__(
        self, params: TrainParameters, settings: Settings, start: ModelCard | None = None
    ) -> None:
        self.params = params
        self.settings = settings
        self._start = start
        self._chosen: dict[int, Recipe | None] = {}

    def base_recipe(self, side: int, *, gpu: bool) -> Recipe:
        """The recipe, before it is fitted to the dataset's size and the run's parameters."""
        if side not in self._chosen:
            self._chosen[side] = self._choose(side)
        return self._chosen[side] or RECIPES["speedrun" if gpu else "sprint"]

    def preprocessing(self, side: int) -> Preprocessing:
        """How to decode the dataset. The plan adds the network's mean and std later."""
        return Preprocessing(size=self.params.image_size or self._default_size(side))

    def _choose(self, side: int) -> Recipe | None:
        """None means the default for thumbnails, which depends on the device."""
        params = self.params
        if params.recipe != "auto":
            return self.settings.recipe(params.recipe)
        network = self._start.network if self._start else params.model
        is_photos = side > SMALL_SIDE
        if network in _RECIPE_FOR_NETWORK:
            return RECIPES[_RECIPE_FOR_NETWORK[network]]
        if network in self.settings.networks and not (params.weights or params.warm_start):
            return RECIPES["resnet"]
        if is_photos and params.pretrained is not False and not params.weights:
            return replace(RECIPES["finetune"], network="resnet50")
        if params.pretrained or params.weights or (self._start and not params.model):
            return RECIPES["finetune"]
        if network or is_photos or params.strategy != "ddp":
            return RECIPES["resnet"]
        return None

    def _default_size(self, side: int) -> int:
        if self._start:
            return self._start.preprocessing.size
        recipe = self.base_recipe(side, gpu=False)  # Both thumbnail defaults take the same size.
        network = self.params.model or recipe.network
        if network == "simple_cnn":
            return 32
        if network in BUILT_IN_NETWORKS:
            return min(max(side, _MIN_SIZE), SMALL_SIDE)
        if network in self.settings.networks and side <= SMALL_SIDE:
            return max(side, _MIN_SIZE)
        if network.startswith("inception_v3"):
            return 299
        if side > SMALL_SIDE or "resnet" not in network:
            return PHOTO_SIZE
        # Pretrained filters expect larger objects than a thumbnail shows, so it is upscaled.
        is_pretrained = recipe.name == "finetune" or self.params.pretrained
        return max(32, side) * (3 if is_pretrained else 1)
