"""The steps that choose a recipe, run its job to the end, and calibrate the model."""

import tempfile
import textwrap
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from prefect.runtime import flow_run

from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.errors import CancelledError, InputError
from pixkiln.model_zoo.events import Event
from pixkiln.model_zoo.job import MODEL_FOLDER, JobSpec, TrainingPlan
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.evaluation.scorer import scoring_on
from pixkiln.tasks.jobs import claiming, tracking
from pixkiln.tasks.jobs.job_files import job_files
from pixkiln.tasks.jobs.jobs import Job, JobRecord
from pixkiln.tasks.jobs.launcher import ResourceRequest
from pixkiln.tasks.jobs.probe_files import collect_features
from pixkiln.tasks.jobs.results import check_returned_model, read_result
from pixkiln.tasks.jobs.staging import job_settings, stage
from pixkiln.tasks.jobs.supervisor import Supervisor
from pixkiln.tasks.jobs.tracking import mirror_to_wandb
from pixkiln.tasks.jobs.usage import job_usage
from pixkiln.tasks.orchestration.deployments import enable_reaper_schedule
from pixkiln.tasks.orchestration.live import LiveReport, show_feature_progress
from pixkiln.tasks.orchestration.runs import publish_page, run_url
from pixkiln.tasks.orchestration.steps import log, step
from pixkiln.tasks.planning import history
from pixkiln.tasks.planning.plan import describe_plan
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.planning.resuming import plan_for_target
from pixkiln.tasks.planning.time_limit import closing_seconds
from pixkiln.tasks.registry.version import (
    CODE_VERSION_TAG,
    FLOW_RUN_TAG,
    JOB_ID_TAG,
    PARENT_RUN_TAG,
)
from pixkiln.tasks.reports.confidence import (
    describe_calibration,
    describe_cascade,
    describe_refutation,
)
from pixkiln.tasks.reports.recall import describe_target
from pixkiln.tasks.runtime.code import code_version
from pixkiln.tasks.tuning.trials import TrialWatcher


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
    plan = plan_for_target(request, data)
    if plan.recipe.probe and request.recipes.spec.recipe == "auto":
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
    if request.selection and not request.selection.winner:
        text += "\nUnless this job leaves little to gain, auto then tries other recipes as jobs."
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
        parameters_digest=request.parameters_digest,
        target_accuracy=params.target_accuracy,
        target_recall=params.model_spec().recall_by_class,
        allows_cascade=params.tries_cascade,
    )
    with claim as job, scoring_on(request.target):
        tracking.close_abandoned_runs()
        if job.record.state == "done":
            log.info(f"Job {job.id} is finished already, so nothing is trained again.")
            yield job
            return
        try:
            job.record.state = "running"
            job.record.label_batch = request.labels.last_number
            with mirror_to_wandb(job, params.wandb_project, flow_run.name or job.id):
                yield job
            job.record.state = "done"
        except BaseException as error:
            failed = isinstance(error, Exception) and not isinstance(error, CancelledError)
            job.record.state = "failed" if failed else "stopped"
            raise
        finally:
            tracking.close_run_and_save(job)


@step
def train_model(job: Job, request: Request, plan: TrainingPlan, data: Dataset) -> TrainedModel:
    """Run the job on its target, from its newest checkpoint, and stream its progress."""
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
    launcher = request.launcher
    job_policy = request.settings.jobs
    target = request.target.model_dump()
    if job.record.target != target:
        claiming.leave_target(job)
    spec = stage(job, plan, data, request.params, flow_run_url=run_url())
    spec = replace(spec, time_limit_seconds=_seconds_for_ranks(request, plan, data))
    job.record.target = target
    mlflow_run_id = _open_mlflow_run(job, request, data, run_url())
    if launcher.is_rented:
        enable_reaper_schedule()

    with (
        LiveReport(
            job.id, mlflow_run_id, job_policy.outage_seconds, is_trial=bool(watcher)
        ) as report,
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
        return 0.0 if plan.is_out_of_time else None
    closing = closing_seconds(plan.card, data.counts, has_champion=history.has_champion(request))
    used = time.monotonic() - request.start_time
    return max(0.0, 60 * plan.time_limit_minutes - used - closing)


def _open_mlflow_run(job: Job, request: Request, data: Dataset, flow_run_url: str) -> str:
    parent = {PARENT_RUN_TAG: request.search_run_id} if request.search_run_id else {}
    job.record.mlflow_open = True
    job.record.mlflow_run_id = request.runs.open(
        model=request.name,
        job_key=job.record.key,
        title=job.id if parent else flow_run.name or job.id,
        parameters={**job.record.settings, "dataset": data.title},
        tags={
            FLOW_RUN_TAG: flow_run_url,
            CODE_VERSION_TAG: code_version(),
            JOB_ID_TAG: job.id,
            **parent,
        },
        artifact_root=request.settings.artifact_root,
    )
    job.save()
    request.runs.check_artifact_store(job.record.mlflow_run_id, job.record.settings)
    return job.record.mlflow_run_id


def _resources(request: Request, spec: JobSpec) -> ResourceRequest:
    params = request.params
    return ResourceRequest(
        nodes=params.nodes,
        processes=params.processes,
        packages=tuple(spec.packages),
        needs_torchrun=spec.strategy != "ddp",  # The others need a process group for one rank too.
    )


def trainer_on_standby(request: Request) -> AbstractContextManager[None]:
    """Let the target start its trainer early, unless the run may well end without a job."""
    params = request.params
    if params.dry_run or params.skip_unchanged:
        return nullcontext()
    is_sharded = params.strategy != "ddp" or bool(params.deepspeed_config)
    return request.launcher.standing_by(
        ResourceRequest(nodes=params.nodes, processes=params.processes, needs_torchrun=is_sharded)
    )


def _log_usage(job: Job) -> None:
    if job.record.attempts:
        figures = job_usage(job).formatted()
        log.info("; ".join(f"{name}: {figure}" for name, figure in figures.items()) + ".")


@step
def calibrate_model(job: Job, request: Request, data: Dataset) -> None:
    """Store a temperature and the thresholds for decisions in the job's model, after training.

    They are fitted on held-out images. A model that has none stays uncalibrated. If the test
    split refutes the target accuracy, the model accepts nothing.
    """
    from pixkiln.tasks.evaluation.calibration import calibrate, check_promise  # Imports torch.

    model = job.folder / MODEL_FOLDER
    target_recall = request.params.model_spec().recall_by_class
    if job.record.state == "done" and not (read_card(model).calibration or target_recall):
        log.info(f"Job {job.id} finished without a calibration, and its model stays as it is.")
        return
    params = request.params
    if params.cascade is False and read_card(model).cascade:
        raise InputError(f"Job {job.id} has its cascade already. To do without it, set fresh.")
    calibrate(
        job.folder, data, params.target_accuracy, target_recall, tries_cascade=params.tries_cascade
    )
    check_promise(model, data, request.settings.limits)
    card = read_card(model)
    report = log.warning if describe_refutation(card) else log.info
    report(describe_calibration(card))
    if card.cascade:
        log.info(describe_cascade(card.cascade))
    elif params.cascade:
        log.warning(
            "The model has no cascade. That needs a new DINOv2 probe of 168 px or more, 300 "
            "held-out images that have every class, and a gain in speed without a loss."
        )
    for target in card.recall_targets:
        (log.info if target.is_supported else log.warning)(describe_target(target))
