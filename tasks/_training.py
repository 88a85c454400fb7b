"""The steps that choose a recipe and run its job to the end."""

import tempfile
import textwrap
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from prefect.runtime import flow_run

from pixkiln.model_zoo._errors import CancelledError
from pixkiln.model_zoo._events import Event
from pixkiln.model_zoo._job import MODEL_FOLDER, JobSpec, TrainingPlan
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._inference.devices import scoring_on
from pixkiln.tasks._launch import claiming, mlflow_runs
from pixkiln.tasks._launch.feature_log import show_feature_progress
from pixkiln.tasks._launch.job_files import job_files
from pixkiln.tasks._launch.jobs import Job, JobRecord
from pixkiln.tasks._launch.launcher import ResourceRequest
from pixkiln.tasks._launch.mirror import mirror_to_wandb
from pixkiln.tasks._launch.probe_files import collect_features
from pixkiln.tasks._launch.results import check_returned_model, read_result
from pixkiln.tasks._launch.staging import job_settings, stage
from pixkiln.tasks._launch.supervisor import Supervisor
from pixkiln.tasks._launch.usage import job_usage
from pixkiln.tasks._models.plan import describe_plan, make_plan
from pixkiln.tasks._models.time_limit import closing_seconds
from pixkiln.tasks._prefect.artifacts import publish_page
from pixkiln.tasks._prefect.schedules import enable_reaper_schedule
from pixkiln.tasks._prefect.steps import log, step
from pixkiln.tasks._preflight import history
from pixkiln.tasks._preflight.request import Request
from pixkiln.tasks._system.code import code_version
from pixkiln.tasks._system.home import fingerprint
from pixkiln.tasks._tracking.address import without_credentials
from pixkiln.tasks._tuning.watcher import TrialWatcher


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    """A finished job's model."""

    folder: Path
    mlflow_run_id: str
    steps: int
    validation: dict[str, float] | None
    """The validation scores of the epoch that was kept, or a probe's out-of-fold scores."""
    train_seconds: float
    resumed_from_step: int
    weights_sha256: str


@step
def plan_training(request: Request, data: Dataset) -> TrainingPlan:
    """Fit the recipe to the data and the target, and fetch the weights to start from."""
    has_gpu = request.launcher.gpus > 0
    if history.has_released_photo_job(request, data):
        request.recipes.choose_as_released()
    plan = make_plan(request.recipes, data, request.start, gpu=has_gpu)
    if request.launcher.is_remote:
        plan = replace(plan, remote_target=fingerprint(request.target.model_dump(mode="json")))
    if plan.recipe.probe and request.params.recipe == "auto":
        log.info(request.recipes.explain(plan.recipe, gpu=has_gpu))
    log.info(describe_plan(plan))
    if not has_gpu:
        log.info("There is no GPU, so this trains on the CPU.")
    return plan


@step
def describe_job(request: Request, plan: TrainingPlan, data: Dataset) -> str:
    """The dry run: the files that a new job would send, and the commands that it would start."""
    record = JobRecord(settings=job_settings(request.name, plan, data), attempts=1)
    launcher = request.launcher
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(request.params.job_id or "JOB", record, Path(scratch))
        spec = stage(job, plan, data, request.params, flow_run_url="")
        spec.write(job.folder)
        files, job_json = job_files(job.folder)
        commands = launcher.describe(job, _resources(request, spec))
    listing = "".join(f"{file.digest} {file.size:>13,} {file.name}\n" for file in files)
    text = f"Files, with their digests and bytes:\n{listing}\njob.json:\n{job_json}\n{commands}"
    publish_page("dry-run", textwrap.indent(text, "    "))
    return text


@contextmanager
def claim_job(request: Request, plan: TrainingPlan, data: Dataset) -> Iterator[Job]:
    """Lock this run's job, new or resumed. Training, registering and promoting go inside."""
    params = request.params
    claim = claiming.claim(
        job_settings(request.name, plan, data),
        job_id=params.job_id,
        flow_run_id=flow_run.id or uuid.uuid4().hex,
        fresh=params.fresh,
        run_count=flow_run.run_count,
        parameters_digest=fingerprint(params.model_dump(exclude_defaults=True)),
        target_accuracy=params.target_accuracy,
    )
    with claim as job, scoring_on(request.target):
        mlflow_runs.close_abandoned_runs()
        if job.record.state == "done":
            log.info(f"Job {job.id} is finished already, so nothing is trained again.")
            yield job
            return
        try:
            job.record.state = "running"
            with mirror_to_wandb(job, params.wandb_project, flow_run.name or job.id):
                yield job
            job.record.state = "done"
        except BaseException as error:
            failed = isinstance(error, Exception) and not isinstance(error, CancelledError)
            job.record.state = "failed" if failed else "stopped"
            raise
        finally:
            mlflow_runs.close_run_and_save(job)


@step
def train_model(job: Job, request: Request, plan: TrainingPlan, data: Dataset) -> TrainedModel:
    """Run the job under torchrun, from its newest checkpoint, and stream its progress."""
    return train_and_watch(job, request, plan, data, None)


def train_and_watch(
    job: Job, request: Request, plan: TrainingPlan, data: Dataset, watcher: TrialWatcher | None
) -> TrainedModel:
    """`watcher` gets every event. If it asks for a stop, this raises `CancelledError`."""
    if job.record.state != "done":
        try:
            _run_job(job, request, plan, data, watcher)
        finally:
            _log_usage(job)
        collect_features(job.folder, plan, data, rented=request.launcher.is_rented)
    result = read_result(job.folder)
    metric = plan.recipe.metric
    if result.kept_epoch and result.validation and metric in result.validation:
        score = result.validation[metric]
        log.info(f"Kept epoch {result.kept_epoch:.3g}, with validation {metric} {score:.2%}.")
    return TrainedModel(
        folder=job.folder / MODEL_FOLDER,
        mlflow_run_id=str(job.record.mlflow_run_id),
        steps=result.steps,
        validation=result.validation,
        train_seconds=result.train_seconds,
        resumed_from_step=result.resumed_from_step,
        weights_sha256=result.weights_sha256,
    )


def _run_job(
    job: Job, request: Request, plan: TrainingPlan, data: Dataset, watcher: TrialWatcher | None
) -> None:
    from pixkiln.tasks._prefect.live import LiveReport  # Imports mlflow.

    launcher = request.launcher
    job_policy = request.settings.jobs
    target = request.target.model_dump()
    if job.record.target != target:
        claiming.leave_target(job)
    run_url = without_credentials(flow_run.ui_url or "")
    spec = stage(job, plan, data, request.params, flow_run_url=run_url)
    spec = replace(spec, time_limit_seconds=_seconds_for_ranks(request, plan, data))
    job.record.target = target
    mlflow_run_id = _open_mlflow_run(job, request, data, run_url)
    if launcher.is_rented:
        enable_reaper_schedule()

    with (
        LiveReport(job.id, mlflow_run_id, job_policy.outage_seconds) as report,
        show_feature_progress(report.on_event) as show_event,
    ):

        def on_event(event: Event) -> None:
            show_event(event)
            if watcher:
                watcher.on_event(event)

        def is_cancelled() -> bool:
            return report.is_cancelled() or bool(watcher and watcher.should_stop())

        Supervisor(
            job=job,
            launcher=launcher,
            spec=spec,
            resources=_resources(request, spec),
            policy=job_policy,
            on_event=on_event,
            is_cancelled=is_cancelled,
        ).run()
        if launcher.is_remote:
            check_returned_model(job.folder, spec)


def _seconds_for_ranks(request: Request, plan: TrainingPlan, data: Dataset) -> float | None:
    """The time limit, less what this run has used and what it needs after training."""
    if plan.time_limit_minutes is None:
        return None
    closing = closing_seconds(plan.card, data.counts, has_champion=history.has_champion(request))
    used = time.monotonic() - request.start_time
    return max(0.0, 60 * plan.time_limit_minutes - used - closing)


def _open_mlflow_run(job: Job, request: Request, data: Dataset, flow_run_url: str) -> str:
    from pixkiln.tasks._tracking import artifact_check, runs  # Imports mlflow.

    timeout_seconds = request.settings.jobs.outage_seconds
    parent = {"mlflow.parentRunId": request.search_run_id} if request.search_run_id else {}
    job.record.mlflow_open = True
    job.record.mlflow_run_id = runs.open_run(
        model=request.name,
        job_key=job.record.key,
        title=job.id if parent else flow_run.name or job.id,
        parameters={**job.record.settings, "dataset": data.title},
        tags={
            "pixkiln.flow_run_url": flow_run_url,
            "pixkiln.code_version": code_version(),
            "pixkiln.job_id": job.id,
            **parent,
        },
        artifact_root=request.settings.artifact_root,
        timeout_seconds=timeout_seconds,
    )
    job.save()
    artifact_check.check_artifact_store(
        job.record.mlflow_run_id, job.record.settings, timeout_seconds
    )
    return job.record.mlflow_run_id


def _resources(request: Request, spec: JobSpec) -> ResourceRequest:
    params = request.params
    return ResourceRequest(
        nodes=params.nodes, processes=params.processes, packages=tuple(spec.packages)
    )


def _log_usage(job: Job) -> None:
    if job.record.attempts:
        figures = job_usage(job).formatted()
        log.info("; ".join(f"{name}: {figure}" for name, figure in figures.items()) + ".")
