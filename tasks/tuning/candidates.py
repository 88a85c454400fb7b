"""The recipes that `auto` tries, what they cost, and how long the winner trains. Free of torch.

Without a time limit, costs are counted on a reference CPU. So the same images lead to the same
candidates on every machine, however busy it is.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pixkiln.model_zoo.networks.backbones import BACKBONES, DEFAULT_BACKBONE, LARGE_BACKBONE
from pixkiln.model_zoo.recipes import LARGE_CONVNET, RECIPES, Recipe
from pixkiln.tasks.data.symmetry import Symmetry
from pixkiln.tasks.planning import time_limit
from pixkiln.tasks.planning.choice import PHOTO_SIZE, SMALL_SIDE
from pixkiln.tasks.planning.fitting import MAX_EPOCHS_IN_TIME_LIMIT, fine_tuned, without_flips

REFERENCE_SPEED = 35e9
"""Multiply-adds a second, of one core with AVX2."""
GPU_SPEED = 100 * REFERENCE_SPEED
MAX_TRIAL_IMAGES = 2000
TRIAL_HELD_OUT_SHARE = 0.2

_SECONDS_PER_IMAGE = 0.78
_BUDGET_IMAGES = 700
"""A smaller dataset has the budget of this many images."""
_JOB_SECONDS = 10.0
_BEST_PACE = 0.5
"""bfloat16 can halve the time. A trial that was quicker still had its features in the cache."""
_LARGE_SIDE = 160
"""A convnet can see all of a smaller image within the default time."""

_SECOND_BACKBONE = "convnext_tiny"
"""It learned from labels, and so tells similar objects apart where DINOv2 does not."""
_LARGE_PROBE_SIZE = 336

_LOCAL_SIZES = (640, 448, 320, 224)
_LOCAL_HEAD_COST = 0.55
"""Fitting it, as a share of computing the features."""
_MIN_LOCAL_IMAGES_PER_CLASS = 25
"""Its head learns from scratch."""
_MAX_LOCAL_BYTES = 2**32
_LOCAL_BYTES_PER_PIXEL = 3

_CONVNET_SIZES = (224, 160, 128, 96, 64)
_CONVNET_STEP_COST = 3.7
"""In forward passes."""
_CONVNET_IDLE_COST = 50e6
"""Multiply-adds for each image. So small a network does not keep a CPU busy."""
_CONVNET_TRIAL_EPOCHS = 6
_CONVNET_MIN_EPOCHS = 12
_CONVNET_EPOCHS = 24
"""A larger image size is taken only if this many still fit."""
_CONVNET_MAX_EPOCHS = 60
_LARGE_CONVNET_MIN_SIZE = 96
_TRIAL_SHARE = 0.15
"""Of the time left: the most that a convnet's trial takes, unless it has the smallest size."""
_GAIN_OF_LONGER_TRAINING = 0.1
"""The Brier score is taken to fall with this power of the epochs."""
_LUCK_OF_BEST_EPOCH = 1.15
"""`sprint` is scored on the few validation images that also chose its epoch."""
_VIEWS = {"plain": 1, "mirror": 2, "turns": 4, "mirror_shift": 6}


@dataclass(frozen=True, kw_only=True)
class Problem:
    """All that decides the candidates, besides their scores."""

    images: int
    """The training and validation images."""
    scored_images: int
    """Those that the winner must score, before the run ends."""
    classes: int
    side: int
    symmetry: Symmetry
    gpu: bool
    speed: float
    """Multiply-adds a second."""
    has_time_limit: bool
    pace: float = 1.0
    """How many times as long training takes as `speed` suggests."""

    def default_seconds_left(self, tried: Sequence[Recipe]) -> float:
        """Without a time limit: a whole run has under ten minutes for 700 images."""
        budget = _SECONDS_PER_IMAGE * max(self.images, _BUDGET_IMAGES)
        first, *others = tried
        spent = self._training_seconds(first, self.images) + sum(map(self._trial_seconds, others))
        return budget - spent

    def next_candidate(
        self, tried: Sequence[Recipe], leader: Recipe, seconds: float, *, is_good_enough: bool
    ) -> Recipe | None:
        """The next that `seconds` allow, with room to finish either it or the leader."""
        for options in self._ideas(tried, leader, seconds, is_good_enough=is_good_enough):
            for recipe in options:
                is_complete = tried[0] == leader
                closing = max(self._closing(recipe), self._closing(leader, is_complete))
                if self._trial_seconds(recipe) + closing <= seconds:
                    return recipe
        return None

    def expected_brier(self, trial: Recipe, brier: float, seconds: float) -> float:
        """A convnet's short trial understates what the rest of the time will make of it.

        On large images it sees only part of the detail, so there it must win as it is.
        """
        if trial.name == "sprint":
            return brier * _LUCK_OF_BEST_EPOCH
        if trial.name != "convnet" or self.side >= _LARGE_SIDE:
            return brier
        epochs = self._convnet_epochs(trial, seconds)
        return float(brier * min(1, trial.epochs / epochs) ** _GAIN_OF_LONGER_TRAINING)

    def can_finish(self, trial: Recipe, seconds: float) -> bool:
        """Whether a leader can still be trained on all images, if for half as long as planned."""
        return self._closing(trial) <= 2 * seconds

    def paced_by(self, trial: Recipe, seconds: float, *, is_first: bool = False) -> "Problem":
        """Plan a time limit from the `seconds` that the leader's trial really took.

        On a GPU, those are mostly start-up. The first candidate has all images, not a sample.
        """
        if self.gpu or not (self.has_time_limit and seconds):
            return self
        planned = self._trial_seconds(trial)
        if is_first:
            planned = self._training_seconds(trial, self.images)
        return replace(self, pace=max(_BEST_PACE, seconds / (planned - _JOB_SECONDS)))

    def winner(self, leader: Recipe, seconds: float) -> Recipe:
        """The leader, with the rest of the time."""
        if leader.name == "convnet":
            return self._final_convnet(seconds)
        if leader.name == "sprint" and self.has_time_limit:
            longer = replace(leader, epochs=MAX_EPOCHS_IN_TIME_LIMIT)
            needed = 2 * self._training_seconds(leader, self.images) + self._closing(leader)
            return longer if needed <= seconds else leader
        if not (leader.probe and leader.head_only and (self.gpu or self.has_time_limit)):
            return leader
        recipe = fine_tuned(leader, self.images, gpu=self.gpu, has_time_limit=self.has_time_limit)
        passes = time_limit.MIN_FINE_TUNING_EPOCHS * time_limit.training_cost(recipe.network) + 1
        needed = self._pass_seconds(leader, passes * self.images) + self._closing(leader)
        if needed > seconds:
            return leader
        return recipe if self.symmetry.mirror else without_flips(recipe)

    def _ideas(
        self, tried: Sequence[Recipe], leader: Recipe, seconds: float, *, is_good_enough: bool
    ) -> Iterator[list[Recipe]]:
        """In the order of trying. Each is a list of sizes, the best first."""
        if is_good_enough and not self.has_time_limit:
            return
        size = PHOTO_SIZE // 2 if self.side <= SMALL_SIDE else PHOTO_SIZE
        first = [_probe((LARGE_BACKBONE if self.gpu else DEFAULT_BACKBONE).name, size)]
        local, convnet = self._local_options(), self._convnet_trials(seconds)
        if is_good_enough:
            local = convnet = []
        # Where no probe leads, the images are unlike photos, and another probe would lose too.
        second = [_probe(_SECOND_BACKBONE, size)] if leader.name == "probe" else []
        is_small = self.side < _LARGE_SIDE
        networks = {each.network for each in tried}
        for options in (first, convnet, second) if is_small else (first, local, second, convnet):
            if options and options[0].network not in networks:
                yield options

        if leader.name == "probe":
            larger = [_probe(leader.network, PHOTO_SIZE)]
            if self.has_time_limit:
                size = min(leader.image_size or size, PHOTO_SIZE)
                larger.append(_probe(LARGE_BACKBONE.name, size))
            if self.has_time_limit and not is_small:
                larger.append(_probe(leader.network, _LARGE_PROBE_SIZE))
            known = {(each.network, each.image_size) for each in tried}
            yield from ([each] for each in larger if (each.network, each.image_size) not in known)

    def _local_options(self) -> list[Recipe]:
        has_enough_images = self.images >= _MIN_LOCAL_IMAGES_PER_CLASS * self.classes
        if self.side < _LARGE_SIDE or not has_enough_images:
            return []
        largest = max(1.15 * self.side, _LOCAL_SIZES[-1])
        if not (self.gpu or self.has_time_limit):
            largest = min(largest, BACKBONES[RECIPES["local_features"].network].size)
        largest = min(largest, math.sqrt(_MAX_LOCAL_BYTES / _LOCAL_BYTES_PER_PIXEL / self.images))
        sizes = [size for size in _LOCAL_SIZES if size <= largest]
        return [replace(RECIPES["local_features"], image_size=size) for size in sizes]

    def _convnet_trials(self, seconds: float) -> list[Recipe]:
        trials = [self._convnet(size) for size in self._convnet_sizes()]
        cheap = [each for each in trials if self._trial_seconds(each) <= _TRIAL_SHARE * seconds]
        return [*cheap, trials[-1]]

    def _convnet_sizes(self) -> list[int]:
        """Pretrained filters expect larger objects than a thumbnail shows, so it is enlarged."""
        return [size for size in _CONVNET_SIZES if size <= 2 * max(self.side, SMALL_SIDE)]

    def _convnet(self, size: int, base: Recipe = RECIPES["convnet"]) -> Recipe:
        batch_size = min(128, max(base.batch_size, self.images // 100))
        recipe = replace(
            base,
            image_size=size,
            epochs=_CONVNET_TRIAL_EPOCHS,
            batch_size=batch_size,
            lr=base.lr * math.sqrt(batch_size / base.batch_size),
            shift=size // 16,
        )
        if self.symmetry.turn:
            return replace(recipe, rotation=180.0, views="turns")
        return recipe if self.symmetry.mirror else without_flips(recipe)

    def _final_convnet(self, seconds: float) -> Recipe:
        """Spare time goes to a larger network, since a small one overfits in more epochs."""
        wanted = min(_CONVNET_EPOCHS, self._usual_max_epochs())

        def first_that_fits(options: list[Recipe]) -> Recipe | None:
            fitting = (each for each in options if self._convnet_epochs(each, seconds) >= wanted)
            return next(fitting, None)

        sizes = self._convnet_sizes()
        small = [self._convnet(size) for size in sizes]
        recipe = first_that_fits(small) or small[-1]
        if not (self.gpu or self.has_time_limit):
            return replace(recipe, epochs=self._convnet_epochs(recipe, seconds))
        # The large network must see as much of the detail as the small one would.
        min_size = max(min(self.side, recipe.image_size or 0), _LARGE_CONVNET_MIN_SIZE)
        large = [self._convnet(size, LARGE_CONVNET) for size in sizes if size >= min_size]
        recipe = first_that_fits(large) or recipe
        epochs = MAX_EPOCHS_IN_TIME_LIMIT  # With a limit, the ranks lower this to what fits.
        if not self.has_time_limit:
            epochs = min(epochs, self._convnet_epochs(recipe, seconds))
        return replace(recipe, epochs=epochs)

    def _convnet_epochs(self, recipe: Recipe, seconds: float) -> int:
        """For the winner, on all images."""
        available = seconds - _JOB_SECONDS - self._scoring_seconds(recipe)
        epochs = available / self._pass_seconds(recipe, _CONVNET_STEP_COST * self.images)
        return max(1, int(min(epochs, self._usual_max_epochs())))

    def _usual_max_epochs(self) -> int:
        """More images need fewer epochs."""
        return math.ceil(_CONVNET_MAX_EPOCHS * math.sqrt(min(1, _BUDGET_IMAGES / self.images)))

    def _trial_seconds(self, recipe: Recipe) -> float:
        images = min(self.images, MAX_TRIAL_IMAGES)
        share = 1 if recipe.probe else 1 - TRIAL_HELD_OUT_SHARE
        return self._training_seconds(recipe, share * images)

    def _closing(self, recipe: Recipe, is_complete: bool = False) -> float:
        """What it takes at least to make a scored model of a trial."""
        seconds = self._scoring_seconds(recipe)
        if recipe.name == "convnet":
            epochs = min(_CONVNET_MIN_EPOCHS, self._usual_max_epochs())
            seconds += self._training_seconds(replace(recipe, epochs=epochs), self.images)
        elif self.images > MAX_TRIAL_IMAGES and not is_complete:
            seconds += self._training_seconds(recipe, self.images - MAX_TRIAL_IMAGES)
        return seconds

    def _training_seconds(self, recipe: Recipe, images: float) -> float:
        passes = 0.0
        if recipe.probe:
            passes = 1 + _LOCAL_HEAD_COST * (recipe.name == "local_features")
        if not recipe.head_only:
            is_convnet = recipe.name == "convnet"
            step = _CONVNET_STEP_COST if is_convnet else time_limit.training_cost(recipe.network)
            passes += recipe.epochs * step
        return _JOB_SECONDS + self._pass_seconds(recipe, passes * images)

    def _scoring_seconds(self, recipe: Recipe) -> float:
        """A probe's job has the outputs that calibration needs. Another model computes them."""
        images = self.scored_images + (0 if recipe.head_only else min(self.images, 1000))
        passes = _VIEWS[recipe.views] * images / min(1, self.pace)  # It never uses bfloat16.
        return time_limit.OVERHEAD_SECONDS + self._pass_seconds(recipe, passes)

    def _pass_seconds(self, recipe: Recipe, images: float) -> float:
        assert recipe.image_size
        cost = time_limit.image_cost(recipe.network, recipe.image_size)
        cost += _CONVNET_IDLE_COST * (recipe.name == "convnet")
        return self.pace * images * cost / self.speed


def _probe(network: str, size: int) -> Recipe:
    step = BACKBONES[network].size_step or 1
    return replace(RECIPES["probe"], network=network, image_size=step * round(size / step))
