"""The actions of `pixkiln jobs`. They are in a file of their own, which `--help` does not load."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from pixkiln.deployments.cli.options import format_columns, show
from pixkiln.model_zoo.errors import InputError, PixkilnError, suggest
from pixkiln.model_zoo.events import strip_control_characters
from pixkiln.tasks.jobs import housekeeping
from pixkiln.tasks.jobs.backends.clore.ledger import Rental, ledger_errors, rentals
from pixkiln.tasks.jobs.backends.clore.reaper import reap
from pixkiln.tasks.jobs.backends.launchers import launcher_for_job
from pixkiln.tasks.jobs.claiming import leave_target
from pixkiln.tasks.jobs.jobs import Job, all_jobs, read_job, try_lock_job
from pixkiln.tasks.jobs.usage import job_usage
from pixkiln.tasks.runtime.home import cache

log = logging.getLogger(__name__)


def find_job(job_id: str | None) -> Job:
    """Without an id, this returns the newest job."""
    if not job_id:
        jobs = all_jobs()
        if not jobs:
            raise InputError("There is no job.")
        return jobs[0]
    job = read_job(job_id) if job_id == Path(job_id).name else None
    if job is None:
        hint = suggest(job_id, [job.id for job in all_jobs()])
        raise InputError(f"There is no job {job_id}.{hint}")
    return job


def list_jobs(unused_days: float, *, prune: bool, as_json: bool) -> int:
    """Also ends abandoned rentals. Returns the exit status, which is 1 if that failed."""
    ended_rentals, errors = reap()
    freed_bytes = housekeeping.prune(unused_days) if prune else 0
    prunable = housekeeping.prunable_bytes(unused_days)
    summaries = housekeeping.list_jobs()
    cache_bytes = housekeeping.disk_usage(cache())
    open_rentals = [rental for rental in rentals() if not rental.ended]
    shown_rentals = [*ended_rentals, *open_rentals]

    record: dict[str, Any] = {
        "jobs": [asdict(summary) for summary in summaries],
        "rentals": [_rental_record(rental) for rental in shown_rentals],
        "cache_bytes": cache_bytes,
        "freed_bytes": freed_bytes,
        "prunable_bytes": sum(prunable.values()),
    }
    cache_line = f"The cache holds {decimal(cache_bytes)}."
    if prune:
        cache_line += f" Freed {decimal(freed_bytes)}."
    elif prunable:
        kinds = ", ".join(f"{decimal(size)} of {kind}" for kind, size in prunable.items())
        cache_line += f" --prune would free {decimal(record['prunable_bytes'])}: {kinds}."
    show(as_json, record, *_job_table(summaries), *map(_rental_line, shown_rentals), cache_line)
    for error in errors:
        log.warning(error)
    return 1 if errors else 0


def describe(job: Job, *, as_json: bool) -> None:
    record = job.record
    state_on_target = _poll_target(job)
    facts = {
        "on_target": state_on_target,
        **asdict(housekeeping.summarise_job(job)),
        "attempts": record.attempts,
        "mlflow_run_id": record.mlflow_run_id,
        **asdict(job_usage(job)),
    }
    command = record.handle.get("shown") if record.handle else None
    rows = [(key, value) for key, value in (facts | record.settings).items() if value]
    show(as_json, facts | {"settings": record.settings, "command": command}, *format_columns(rows))


def show_logs(job: Job, *, as_json: bool) -> None:
    _poll_target(job)
    logs = {}
    for attempt in range(1, job.record.attempts + 1):
        path = job.log(attempt)
        if path.exists():
            logs[path.name] = strip_control_characters(path.read_text(errors="replace"))
    sections = [f"{name}:\n{text}" for name, text in logs.items()]
    show(as_json, {"id": job.id, "logs": logs}, *sections)


def show_usage(job: Job, *, as_json: bool) -> None:
    _poll_target(job)
    usage = job_usage(job)
    show(as_json, {"id": job.id, **asdict(usage)}, *format_columns(usage.formatted().items()))


def stop(job: Job, *, as_json: bool) -> None:
    record = job.record
    job_lock = try_lock_job(job.id)
    if not job_lock:
        raise PixkilnError(f"Job {job.id} belongs to an active flow run. Cancel that run.")
    with job_lock:
        leave_target(job, must_leave_queue=True)
        if record.state == "running":
            record.state = "stopped"
        job.save()
    errors = ledger_errors(record.key)
    if errors:
        raise PixkilnError(" ".join(errors))
    if any(not rental.ended for rental in rentals(record.key)):
        raise PixkilnError(f"The rental of job {job.id} has not ended yet. Try again.")
    show(as_json, {"id": job.id, "state": record.state}, f"Job {job.id} is {record.state}.")


def _poll_target(job: Job) -> str:
    """Bring the log of a detached job up to date. Returns its state on the target, as text."""
    record = job.record
    if record.state != "running" or not record.handle:
        return ""
    job_lock = try_lock_job(job.id)
    if not job_lock:  # A run is following the job, and keeps its log up to date.
        return record.waiting
    with job_lock:
        status = launcher_for_job(job).poll(record.handle)
    return f"{status.state}: {status.detail}" if status.detail else status.state


def _job_table(summaries: list[housekeeping.JobSummary]) -> list[str]:
    if not summaries:
        return ["There is no job."]
    header = ("job", "model", "target", "state", "checkpoint", "disk")
    rows = [
        (job.id, job.name, job.target, job.state, job.checkpoint_step or "-", decimal(job.bytes))
        for job in summaries
    ]
    return format_columns([header, *rows])


def _rental_record(rental: Rental) -> dict[str, Any]:
    return {
        "job": rental.job_id,
        "server": rental.server,
        "order": rental.order,
        "open": not rental.ended,
        "price_per_hour": rental.price_per_hour,
        "cost_usd": rental.cost,
    }


def _rental_line(rental: Rental) -> str:
    verb = "no longer rents" if rental.ended else "rents"
    return (
        f"Job {rental.job_id} {verb} server {rental.server}: "
        f"${rental.cost:.2f} at ${rental.price_per_hour:.3f} an hour."
    )
