"""The steps that choose a recipe and see its job through."""

import tempfile
import textwrap
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from prefect.runtime import flow_run

from pixkiln.model_zoo._errors import CancelledError, PixkilnError
from pixkiln.model_zoo._job import MODEL_FOLDER, JobSpec
from pixkiln.tasks._code import code_version
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._launch import jobs
from pixkiln.tasks._launch.cargo import cargo
from pixkiln.tasks._launch.jobs import Job
from pixkiln.tasks._launch.launcher import Shape, launcher_for
from pixkiln.tasks._launch.returns import check_returned_model, read_result
from pixkiln.tasks._launch.staging import job_settings, stage
from pixkiln.tasks._launch.supervisor import Supervisor
from pixkiln.tasks._launch.usage import usage_of
from pixkiln.tasks._models.plan import Plan, make_plan
from pixkiln.tasks._reports.pages import publish_page
from pixkiln.tasks._request import Request
from pixkiln.tasks._steps import log, step
from pixkiln.tasks._sweep import switch_on_sweep
from pixkiln.tasks._tracking.address import without_login
from pixkiln.tasks._tracking.mirror import mirroring


@dataclass(frozen=True, kw_only=True)
class Trained:
    """A finished job's model."""

    folder: Path
    mlflow_run_id: str
    steps: int
    validation: dict[str, float] | None
    """The kept epoch's scores, if the recipe validates."""
    train_seconds: float
    resumed_from_step: int
    weights_sha256: str


@step
def plan_training(request: Request, data: Dataset) -> Plan:
    """Fit the recipe to the data and the target, and fetch the weights to start from."""
    gpu = launcher_for(request.target).gpus > 0
    plan = make_plan(request.given, data, request.start, request.settings, gpu=gpu)
    recipe = plan.recipe
    notes = {
        "only the head, on features computed once": recipe.head_only,
        "from given or pretrained weights": plan.start,
        "never mirrored": recipe.mirror == "never",
        "classes balanced": recipe.balance,
        "with mixup and CutMix": recipe.mix,
        "weights averaged": recipe.average_decay,
    }
    log.info(
        f"Recipe {recipe.name}: {recipe.network} at {data.image_size} px, {recipe.epochs:g} "
        f"epochs, batch {recipe.batch_size}, {recipe.optimizer} at {recipe.lr:g}"
        f"{''.join(f', {note}' for note, applies in notes.items() if applies)}."
    )
    if not gpu:
        log.info("There is no GPU, so this trains on the CPU.")
    return plan


def _shape(request: Request, spec: JobSpec) -> Shape:
    given = request.given
    return Shape(nodes=given.nodes, processes=given.processes, packages=tuple(spec.packages))


@step
def describe_job(request: Request, plan: Plan, data: Dataset) -> str:
    """The dry run: the files that a new job would send, and the commands that it would start."""
    given, settings = request.given, job_settings(request.name, plan, data)
    launcher = launcher_for(request.target)
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(given.job_id or "JOB", jobs.Record(settings=settings, attempts=1), Path(scratch))
        rented = request.target.kind == "clore"
        spec = stage(job, plan, data, given, flow_run_url="", rented=rented)
        spec.write(job.folder)
        items, job_text = cargo(job.folder)
        shown = launcher.plan(job, _shape(request, spec))["shown"]
    files = "".join(f"{item.digest} {item.size:>13,} {item.name}\n" for item in items)
    text = f"Files, with their digests and bytes:\n{files}\njob.json:\n{job_text}\n{shown}"
    publish_page("dry-run", textwrap.indent(text, "    "))
    return text


@contextmanager
def claim_job(request: Request, plan: Plan, data: Dataset) -> Iterator[Job]:
    """Hold this run's job, new or resumed. Training, registering and promoting go inside."""
    given = request.given
    with jobs.claim(
        job_settings(request.name, plan, data),
        job_id=given.job_id,
        flow_run_id=flow_run.id or uuid.uuid4().hex,
        fresh=given.fresh,
    ) as job:
        for other in jobs.all_jobs():
            # A remote job outlives its flow, and may yet be reattached.
            if (
                other.record.mlflow_open
                and not jobs.may_live_on(other)
                and (held := jobs.try_lock(other.id))
            ):
                with held:
                    _close(jobs.read_job(other.id) or other)
        if job.record.state == "done":
            log.info(f"Job {job.id} is finished already, so nothing is trained again.")
            yield job
            return
        try:
            job.record.state = "running"
            with mirroring(job, given.wandb_project, flow_run.name or job.id):
                yield job
            job.record.state = "done"
        except BaseException as error:
            failed = isinstance(error, Exception) and not isinstance(error, CancelledError)
            job.record.state = "failed" if failed else "stopped"
            raise
        finally:
            _close(job)


def _close(job: Job) -> None:
    """If MLflow is down now, or this process is killed, the next run on this worker does it."""
    from pixkiln.tasks._tracking.runs import close_run, log_points

    record = job.record
    if record.mlflow_open and record.mlflow_run_id:
        with suppress(PixkilnError):
            used, now = usage_of(job).figures(), time.time()
            log_points(
                record.mlflow_run_id, [(k, v, record.attempts, now) for k, v in used.items()]
            )
            status = {"done": "FINISHED", "failed": "FAILED"}.get(record.state, "KILLED")
            close_run(record.mlflow_run_id, status)
            record.mlflow_open = False
    with suppress(OSError):  # A full disk must not hide the error that it caused.
        job.save()


@step
def train_model(job: Job, request: Request, plan: Plan, data: Dataset) -> Trained:
    """Run the job under torchrun, from its newest checkpoint, and stream its progress."""
    if job.record.state != "done":
        try:
            _see_through(job, request, plan, data)
        finally:
            if job.record.attempts:
                used = usage_of(job).shown().items()
                log.info("; ".join(f"{name}: {figure}" for name, figure in used) + ".")
    result, metric = read_result(job.folder), plan.recipe.metric
    if result.validation and metric in result.validation:
        score = result.validation[metric]
        log.info(f"Kept epoch {result.kept_epoch:.3g}, with validation {metric} {score:.2%}.")
    return Trained(
        folder=job.folder / MODEL_FOLDER,
        mlflow_run_id=str(job.record.mlflow_run_id),
        steps=result.steps,
        validation=result.validation,
        train_seconds=result.train_seconds,
        resumed_from_step=result.resumed_from_step,
        weights_sha256=result.weights_sha256,
    )


def _see_through(job: Job, request: Request, plan: Plan, data: Dataset) -> None:
    from pixkiln.tasks._reports.live import LiveReport
    from pixkiln.tasks._tracking.runs import open_run

    settings, target, record = request.settings, request.target, job.record
    if record.target != target.model_dump():
        jobs.leave_target(job)
    link, rented = without_login(flow_run.ui_url or ""), target.kind == "clore"
    spec = stage(job, plan, data, request.given, flow_run_url=link, rented=rented)
    record.target, record.mlflow_open = target.model_dump(), True
    record.mlflow_run_id = open_run(
        model=request.name,
        job_key=record.key,
        title=flow_run.name or job.id,
        parameters={**record.settings, "dataset": data.title},
        tags={
            "pixkiln.flow_run_url": link,
            "pixkiln.code_version": code_version(),
            "pixkiln.job_id": job.id,
        },
        artifact_root=settings.artifact_root,
        patience=settings.jobs.outage_seconds,
    )
    job.save()
    if rented:
        switch_on_sweep()
    with LiveReport(job.id, record.mlflow_run_id, settings.jobs.outage_seconds) as report:
        Supervisor(
            job=job,
            launcher=launcher_for(target),
            spec=spec,
            shape=_shape(request, spec),
            policy=settings.jobs,
            on_event=report.take,
            is_cancelled=report.is_cancelled,
        ).run()
        if target.kind != "local":
            check_returned_model(job.folder, spec)
