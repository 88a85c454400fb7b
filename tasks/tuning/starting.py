"""What a run of `auto` trains first: the model's last winner, or the first of its candidates."""

import logging
from dataclasses import replace

from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.networks.backbones import DEFAULT_BACKBONE, LARGE_BACKBONE
from pixkiln.model_zoo.recipes import RECIPES, Recipe
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.manifest import SPLITS
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.data.symmetry import find_symmetry
from pixkiln.tasks.jobs.jobs import Job, read_job
from pixkiln.tasks.planning import time_limit
from pixkiln.tasks.planning.choice import PHOTO_SIZE, SMALL_SIDE
from pixkiln.tasks.planning.fitting import fit_recipe
from pixkiln.tasks.planning.history import has_champion
from pixkiln.tasks.planning.plan import make_plan
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.planning.resuming import unfinished_jobs
from pixkiln.tasks.planning.selection import Selection, new_selection, selection_in
from pixkiln.tasks.tuning.candidates import GPU_SPEED, REFERENCE_SPEED, Problem

log = logging.getLogger(__name__)

_USUAL_TEST_SHARE = 0.7
"""At most: test images for each other image."""
_MAX_FIRST_SHARE = 0.4
"""Of a time limit. If the default probe takes more, nothing else could be tried."""


def first_candidate(request: Request, data: Dataset) -> tuple[Request, Dataset]:
    """The request gets its `selection`, if it has a choice. A job to resume keeps its recipe."""
    spec = request.recipes.spec
    gpu = request.launcher.gpus > 0
    selection = new_selection(spec, data, gpu=gpu)
    if selection is None or request.start:
        return request, data
    job = _job_to_resume(request, data)
    if from_last_winner := _from_last_winner(request, data, selection, job):
        return from_last_winner

    # The usual recipe would use up a time limit. For thumbnails on a GPU, it holds nothing out.
    is_thumbnails = data.side <= SMALL_SIDE
    if not (spec.time_limit_minutes or (is_thumbnails and gpu)):
        return replace(request, selection=selection), data
    backbone = LARGE_BACKBONE if gpu else DEFAULT_BACKBONE
    first = replace(RECIPES["probe"], network=backbone.name, image_size=PHOTO_SIZE)
    if is_thumbnails:
        first = fit_recipe(
            replace(RECIPES["sprint"], image_size=data.preprocessing.size),
            replace(spec, time_limit_minutes=None),
            network=RECIPES["sprint"].network,
            classes=data.classes,
            images=data.counts["train"],
            gpu=gpu,
            has_start=False,
        )
    if not _fits(first, request, data, _MAX_FIRST_SHARE) or (job and not _has_recipe(job, first)):
        return request, data
    return _with_recipe(replace(request, selection=selection), data, first)


def _with_recipe(request: Request, data: Dataset, recipe: Recipe) -> tuple[Request, Dataset]:
    assert recipe.image_size
    data = prepared.resized(data, recipe.image_size, request.settings.limits)
    return request.with_recipe(recipe), data


def _from_last_winner(
    request: Request, data: Dataset, selection: Selection, job: Job | None
) -> tuple[Request, Dataset] | None:
    registry = request.registry
    for alias in () if request.params.fresh else ("latest", "champion"):
        version = registry.find(request.name, alias)
        last = selection_in(registry.card(version)) if version else None
        if not (version and last and last.winner and last.holds_for(selection)):
            continue
        if (job and not _has_recipe(job, last.winner)) or not _fits(last.winner, request, data, 1):
            return None
        request, data = _with_recipe(replace(request, selection=last), data, last.winner)
        if request.params.target_recall:
            try:
                make_plan(request.recipes, data, None, gpu=request.launcher.gpus > 0)
            except InputError:  # It holds out too few images.
                return None
        log.info(f"auto keeps its choice for version {version.number}. To choose anew, set fresh.")
        return request, data
    return None


def _job_to_resume(request: Request, data: Dataset) -> Job | None:
    params = request.params
    if params.job_id:
        return None if params.fresh else read_job(params.job_id)
    return next(iter(unfinished_jobs(request, data.digest)), None)


def _has_recipe(job: Job, recipe: Recipe) -> bool:
    keys = ("network", "image_size", "head_only", "epochs")
    return all(job.record.settings.get(key) == getattr(recipe, key) for key in keys)


def _fits(recipe: Recipe, request: Request, data: Dataset, share: float) -> bool:
    """Whether its first pass over the images, or all of `sprint`, fits this share of the limit."""
    limit = request.params.time_limit_minutes
    if not (limit and recipe.image_size):
        return True
    images = sum(data.counts[split] for split in SPLITS)
    cost = images * time_limit.image_cost(recipe.network, recipe.image_size)
    if recipe.name == "sprint" and share < 1:
        cost *= recipe.epochs * time_limit.training_cost(recipe.network)
    return cost / _speed(request, data) <= share * (60 * limit - time_limit.OVERHEAD_SECONDS)


def problem_of(request: Request, data: Dataset) -> Problem:
    """Only a time limit makes the number of test images count, since they must be scored in it."""
    images = data.counts["train"] + data.counts["val"]
    has_time_limit = request.params.time_limit_minutes is not None
    scored = round(_USUAL_TEST_SHARE * images)
    if has_time_limit:
        scored = data.counts["test"] * (2 if has_champion(request) else 1)
    return Problem(
        images=images,
        scored_images=scored,
        classes=len(data.classes),
        side=data.side,
        symmetry=find_symmetry(data),
        gpu=request.launcher.gpus > 0,
        speed=_speed(request, data),
        has_time_limit=has_time_limit,
    )


def _speed(request: Request, data: Dataset) -> float:
    if request.launcher.gpus:
        return GPU_SPEED
    limit = request.params.time_limit_minutes
    return time_limit.cpu_speed((data.digest, limit)) if limit else REFERENCE_SPEED
