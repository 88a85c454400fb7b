"""Preparing and planning a run so that it resumes an unfinished job.

A job is claimed by its settings, and these follow from the data and the plan. So where today's
labels or choices differ from those of that time, the job must be looked for first.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from pixkiln.model_zoo.card import Preprocessing
from pixkiln.model_zoo.job import START_FOLDER, JobSpec, TrainingPlan
from pixkiln.model_zoo.recipes import Recipe, for_network
from pixkiln.tasks import upgrade
from pixkiln.tasks.data.leakage import leave_out_near_duplicates
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.data.scan import DatasetScan
from pixkiln.tasks.jobs import claiming
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.staging import job_settings
from pixkiln.tasks.labels.store import History, LabelStore
from pixkiln.tasks.planning.history import champions_splits
from pixkiln.tasks.planning.plan import make_plan
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.runtime.home import fingerprint

log = logging.getLogger(__name__)

PreprocessingFor = Callable[[int, int], Preprocessing]


def labels_for_run(request: Request, retried_run: str | None) -> History:
    """The model's labels. A job that is retried, or named by its id, keeps those that it had."""
    history = LabelStore(request.name, request.registry.timeout_seconds).read()
    params = request.params
    for job in claiming.resumable_jobs(None, fresh=False) if history.batches else ():
        record = job.record
        is_meant = retried_run in record.flow_run_ids or (
            job.id == params.job_id and not params.fresh
        )
        is_behind = record.label_batch < history.last_number
        if is_meant and is_behind and record.settings.get("name") == request.name:
            log.info(f"Labels that came after job {job.id} began wait for the next training.")
            return History(each for each in history.batches if each.number <= record.label_batch)
    return history


def classes_for_run(request: Request) -> tuple[str, ...]:
    """The classes whose spelling the run keeps: its unfinished job's, or else the champion's."""
    params = request.params
    for job in claiming.resumable_jobs(params.job_id, fresh=params.fresh):
        is_meant = params.job_id or claiming.was_claimed_with(job, request.parameters_digest)
        if is_meant and job.record.settings.get("name") == request.name:
            with suppress(OSError, ValueError):  # It may have stopped before it was staged.
                return JobSpec.read(job.folder).card.classes
    champion = request.registry.find(request.name, "champion")
    return request.registry.card(champion).classes if champion else ()


def scan_for_run(
    request: Request, scan_with: Callable[[PreprocessingFor], DatasetScan]
) -> DatasetScan:
    """Scan the dataset, and leave out the near-duplicates that cross a split.

    An unfinished job that began with all of these images keeps them, and their size. Its scores
    still leave the near-duplicates out.
    """
    scan = scan_with(request.recipes.preprocessing)
    jobs = unfinished_jobs(request, scan.digest)
    if not jobs:
        leave_out_near_duplicates(scan, lambda: champions_splits(request))
        return scan
    size = jobs[0].record.settings["image_size"]
    has_other_default = size != scan.preprocessing.size and not request.params.image_size
    if has_other_default and _earlier_recipe(request, jobs[0], scan.side):
        return scan_with(lambda *_: Preprocessing(size=size))
    return scan


def plan_for_target(request: Request, data: Dataset) -> TrainingPlan:
    plan = plan_for_run(request, data, gpu=request.launcher.gpus > 0)
    if not request.launcher.is_remote:
        return plan
    return replace(plan, remote_target=fingerprint(request.target.model_dump(mode="json")))


def plan_for_run(request: Request, data: Dataset, *, gpu: bool) -> TrainingPlan:
    """Today's plan, unless an unfinished job has an earlier recipe or other downloaded weights."""
    for job in unfinished_jobs(request, data.digest):
        start = request.start
        is_downloaded = not start and not request.params.weights
        has_own_start = (job.folder / START_FOLDER).exists()
        if is_downloaded and has_own_start and upgrade.had_other_downloads(job.record.settings):
            start = job.folder / START_FOLDER
        base = _earlier_recipe(request, job, data.side)
        if base or start != request.start:
            plan = make_plan(request.recipes, data, start, gpu=gpu, base=base)
            settings = job_settings(request.name, plan, data)
            if fingerprint(settings) == fingerprint(job.record.settings):
                return plan
    return make_plan(request.recipes, data, request.start, gpu=gpu)


def unfinished_jobs(request: Request, dataset_digest: str) -> list[Job]:
    """Those that this run may resume, as far as that can be known without its plan."""
    params = request.params
    return [
        job
        for job in claiming.resumable_jobs(params.job_id, fresh=params.fresh)
        if job.record.settings.get("name") == request.name
        and job.record.settings.get("dataset_digest") == dataset_digest
        and (params.job_id or claiming.was_claimed_with(job, request.parameters_digest))
    ]


def _earlier_recipe(request: Request, job: Job, side: int) -> Recipe | None:
    recipes, settings = request.recipes, job.record.settings
    recipe = recipes.base_recipe(side, gpu=False)
    if recipe != (on_jobs_network := for_network(recipe, settings.get("network"))):
        return on_jobs_network
    is_auto_probe = recipes.spec.recipe == "auto" and recipe.probe
    return upgrade.recipe_before_probe(settings) if is_auto_probe else None
