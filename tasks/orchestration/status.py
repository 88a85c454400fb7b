"""Whether each model is healthy, from the registry and from Prefect."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from prefect.client.schemas.objects import FlowRun

from pixkiln.model_zoo.errors import InputError, PixkilnError, suggest
from pixkiln.tasks.labels.audit import latest_audit
from pixkiln.tasks.orchestration.activity import (
    Activity,
    Kind,
    Overview,
    Service,
    began,
    has_failed,
    read_overview,
)
from pixkiln.tasks.orchestration.client import call_prefect
from pixkiln.tasks.orchestration.last_prediction import LastPrediction
from pixkiln.tasks.orchestration.name_prefix import worker_command
from pixkiln.tasks.orchestration.runs import bare_name
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.version import ModelSummary, number_of
from pixkiln.tasks.reports.status import ModelStatus, StatusResult, clock_time, timestamp
from pixkiln.tasks.runtime.failures import expected_failures, mask_passwords

_MAX_MESSAGE_LENGTH = 300


class Registered(NamedTuple):
    """The registry's models, or else why they are not known."""

    models: list[ModelSummary]
    problem: str | None = None


def read_registered() -> Registered:
    try:
        with expected_failures():
            return Registered(Registry().summaries())
    except InputError:
        raise
    except PixkilnError as error:
        return Registered([], str(error))


def read_status(
    name: str | None, registered: Registered, *, has_prefect: bool = True, is_up: bool = True
) -> StatusResult:
    """`is_up` is false if the Prefect server runs only to answer this, and so starts no run."""
    problems = [registered.problem] if registered.problem else []
    overview = Overview()
    try:
        if has_prefect:
            with expected_failures():
                overview = call_prefect(lambda client: read_overview(client, registered.models))
    except PixkilnError as error:
        problems.append(str(error))

    summaries = {model.name: model for model in registered.models}
    names = sorted(summaries.keys() | overview.deployed)
    if name and name not in names and not problems:
        raise InputError(f'No model "{name}" is registered or deployed.{suggest(name, names)}')
    models = []
    for each in [name] if name else names:
        summary = summaries.get(each)
        found = [] if registered.problem else list(_model_problems(each, summary))
        found += _drift_problems(summary, overview.last_predictions.get(each))
        for kind in ("training", "prediction"):
            activity = overview.activities[each, kind]
            found += [*_schedule_problems(activity, is_up), *_run_problems(kind, activity)]
        record = _record(each, summary, overview, problems + list(dict.fromkeys(found)))
        models.append(_with_audit(record, summary))
    return StatusResult(models=models, problems=problems)


def _with_audit(record: ModelStatus, summary: ModelSummary | None) -> ModelStatus:
    """Labels that cannot be read are a problem too, since they stop the next training."""
    try:
        with expected_failures():
            audit = latest_audit(summary.champion) if summary and summary.champion else None
    except PixkilnError as error:
        return replace(record, problems=[*record.problems, str(error)])
    if audit is None:
        return record
    problems = record.problems + ([audit.problem] if audit.problem else [])
    return replace(record, audited_accuracy=audit.overall.accuracy, audit=audit, problems=problems)


def _record(
    name: str, summary: ModelSummary | None, overview: Overview, problems: list[str]
) -> ModelStatus:
    training = overview.activities[name, "training"]
    prediction = overview.last_predictions.get(name)
    run = next(iter(training.runs), None)
    trained, state = (began(run), run.state_name) if run else (None, None)
    # Prefect may not know the run, as when another server's worker has registered the version.
    if summary and (run is None or (run.end_time and run.end_time < summary.newest.registered)):
        trained, state = summary.newest.registered, "Completed"
    return ModelStatus(
        name=name,
        champion=number_of(summary.champion) if summary else None,
        champion_since=timestamp(summary.champion_since) if summary else None,
        pending=summary.pending if summary else None,
        last_training=timestamp(trained),
        last_training_state=state,
        next_training=timestamp(_next_run(training)),
        last_prediction=timestamp(prediction.time) if prediction else None,
        next_prediction=timestamp(_next_run(overview.activities[name, "prediction"])),
        review_share=prediction.review_share if prediction else None,
        drift=list(prediction.drift) if prediction else [],
        problems=problems,
    )


def _next_run(activity: Activity) -> datetime | None:
    return min(filter(None, (schedule.next_run for schedule in activity.schedules)), default=None)


def _model_problems(name: str, summary: ModelSummary | None) -> Iterator[str]:
    quoted = shlex.quote(name)
    if summary is None:
        yield "It has no champion, because no version has been trained yet."
    elif summary.champion is None and summary.pending:
        yield (
            f"It has no champion. To approve version {summary.pending}, run: "
            f"pixkiln promote {quoted} pending, or use the form of promote/version."
        )
    elif summary.champion is None:
        yield (
            "It has no champion. The report of its last training run says why, and so does: "
            f"pixkiln models {quoted} --json"
        )
    elif summary.champion.is_refuted:
        yield (
            "Its champion marks no image as accept, because the test images refuted its target "
            "accuracy. The version's report says what to do."
        )


def _drift_problems(summary: ModelSummary | None, last: LastPrediction | None) -> list[str]:
    """A new champion ends the problem, even if no image has arrived since."""
    if last is None or last.scored_at is None or not last.drift:
        return []
    since = summary.champion_since if summary else None
    if since and since > last.scored_at:
        return []
    found = " ".join(last.drift)
    return [f"The images that were scored at {clock_time(last.scored_at)} show drift. {found}"]


def _schedule_problems(activity: Activity, is_up: bool) -> Iterator[str]:
    """A paused schedule is no problem if another one has taken over."""
    active = [schedule for schedule in activity.schedules if schedule.is_active]
    for schedule in active or activity.schedules:
        subject = f"The schedule of {schedule.deployment}"
        if not schedule.is_active:
            yield f"{subject} is paused. Resume it in Prefect's UI."
        elif not is_up:
            yield f"{subject} starts no run, because pixkiln is down. Run: pixkiln up"
        elif schedule.service is Service.QUEUE_PAUSED:
            yield f"{subject} starts no run, because its work queue or its pool is paused."
        elif schedule.service is Service.NO_WORKER:
            yield (
                f"No worker serves the schedule of {schedule.deployment}. Run `pixkiln up`, or "
                f"`{worker_command(schedule.pool)}`."
            )


def _run_problems(kind: Kind, activity: Activity) -> Iterator[str]:
    """A schedule's failure stands until that deployment succeeds. Any success ends another."""
    finished = [
        run for run in activity.runs if run.state_type != "RUNNING" and not _is_experiment(run)
    ]
    scheduled = {schedule.deployment_id for schedule in activity.schedules if schedule.is_active}
    last_of = {run.deployment_id: run for run in reversed(finished)}
    for run in [*finished[:1], *(last_of[each] for each in scheduled & last_of.keys())]:
        if has_failed(run):
            message = mask_passwords((run.state and run.state.message) or "").partition("\n")[0]
            outcome = "crashed" if run.state_type == "CRASHED" else "failed"
            when = clock_time(began(run))
            cause = message[:_MAX_MESSAGE_LENGTH]
            yield f"The {kind} run {bare_name(run)} of {when} {outcome}. {cause}".strip()

    if activity.overdue:
        due = min(run.next_scheduled_start_time or began(run) for run in activity.overdue)
        running = [run for run in activity.runs if run.state_type == "RUNNING"]
        cause = f" The run {running[0].name} has not ended yet." if running else ""
        yield f"A {kind} run is overdue: it should have started at {clock_time(due)}.{cause}"


def _is_experiment(run: FlowRun) -> bool:
    return bool(run.parameters.get("no_promote")) and not run.auto_scheduled
