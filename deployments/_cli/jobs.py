"""The command that shows, stops and prunes jobs, on any back end."""

import logging
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from pixkiln.deployments._cli.output import Json, columns, show
from pixkiln.model_zoo._errors import InputError, PixkilnError, suggest

if TYPE_CHECKING:
    from pixkiln.tasks._launch.jobs import Job

log = logging.getLogger(__name__)


def jobs(
    action: Annotated[
        Literal["list", "describe", "logs", "usage", "stop"],
        Parameter(help="stop ends a job that no run follows, and its rental."),
    ] = "list",
    job: Annotated[str | None, Parameter(help="A job's id. By default the newest.")] = None,
    /,
    *,
    prune: Annotated[
        bool, Parameter(help="Remove finished jobs' checkpoints, and unused cache entries.")
    ] = False,
    unused_days: Annotated[float, Parameter(help="How long an entry must have lain unused.")] = 14,
    json: Json = False,
) -> int:
    """Show this worker's jobs and rentals, and end the rentals that their runs have left.

    Examples:
      pixkiln jobs
      pixkiln jobs logs 20260105-030000-1a2b
    """
    if action == "list":
        return _list(unused_days if prune else None, json)
    from pixkiln.tasks._launch.jobs import all_jobs

    known = {found.id: found for found in all_jobs()}
    if action == "stop" and not job:
        raise InputError("Name the job to stop.")
    if not (chosen := known.get(job or next(iter(known), ""))):
        raise InputError(f"There is no job{f' {job}' if job else ''}.{suggest(job or '', known)}")
    {"describe": _describe, "logs": _logs, "usage": _usage, "stop": _stop}[action](chosen, json)
    return 0


def _list(unused_days: float | None, json: bool) -> int:
    from rich.filesize import decimal

    from pixkiln.tasks._launch import housekeeping
    from pixkiln.tasks._launch.backends.clore.ledger import rentals
    from pixkiln.tasks._launch.backends.clore.reaper import reap
    from pixkiln.tasks._system.home import cache

    ended, faults = reap()
    freed = 0 if unused_days is None else housekeeping.prune(unused_days)
    found, cached = housekeeping.list_jobs(), housekeeping.disk_use(cache())
    header = ("job", "model", "target", "state", "checkpoint", "disk")
    rows = [
        (j.id, j.name, j.target, j.state, j.checkpoint_step or "-", decimal(j.bytes)) for j in found
    ]
    rented = [
        {"job": r.job_id, "server": r.server, "order": r.order, "open": not r.ended}
        | {"price_per_hour": r.price_per_hour, "cost_usd": r.cost}
        for r in [*ended, *(rental for rental in rentals() if not rental.ended)]
    ]
    record = {"jobs": list(map(asdict, found)), "rentals": rented}
    show(
        json,
        record | {"cache_bytes": cached, "freed_bytes": freed},
        *(columns([header, *rows]) if rows else ["There is no job."]),
        *(
            f"Job {r['job']} {'rents' if r['open'] else 'no longer rents'} server {r['server']}: "
            f"${r['cost_usd']:.2f} at ${r['price_per_hour']:.3f} an hour."
            for r in rented
        ),
        f"The cache holds {decimal(cached)}." + (f" Freed {decimal(freed)}." if freed else ""),
    )
    for fault in faults:
        log.warning(fault)
    return 1 if faults else 0


def _refresh(job: "Job") -> str:
    """Bring a detached job's log up to date. Returns what its target says of it."""
    from pixkiln.tasks._launch.backends.registry import launcher_for_job
    from pixkiln.tasks._launch.jobs import try_lock_job

    if job.record.state != "running" or not job.record.handle:
        return ""
    if not (held := try_lock_job(job.id)):  # Its run does that.
        return job.record.waiting
    with held:
        status = launcher_for_job(job).poll(job.record.handle)
    return ": ".join(filter(None, (status.state, status.detail)))


def _describe(job: "Job", json: bool) -> None:
    from pixkiln.tasks._launch.housekeeping import summary
    from pixkiln.tasks._launch.usage import job_usage

    facts = {"on_target": _refresh(job), **asdict(summary(job)), "attempts": job.record.attempts}
    facts |= {"mlflow_run_id": job.record.mlflow_run_id, **asdict(job_usage(job))}
    more = {"settings": job.record.settings, "command": (job.record.handle or {}).get("shown")}
    rows = ((key, value) for key, value in (facts | job.record.settings).items() if value)
    show(json, facts | more, *columns(rows))


def _logs(job: "Job", json: bool) -> None:
    from pixkiln.model_zoo._events import strip_control_characters

    _refresh(job)
    paths = [path for n in range(job.record.attempts) if (path := job.log(n + 1)).exists()]
    logs = {path.name: strip_control_characters(path.read_text(errors="replace")) for path in paths}
    show(json, {"id": job.id, "logs": logs}, *(f"{name}:\n{text}" for name, text in logs.items()))


def _usage(job: "Job", json: bool) -> None:
    from pixkiln.tasks._launch.usage import job_usage

    _refresh(job)
    usage = job_usage(job)
    show(json, {"id": job.id, **asdict(usage)}, *columns(usage.formatted().items()))


def _stop(job: "Job", json: bool) -> None:
    from pixkiln.tasks._launch.backends.clore.ledger import rentals
    from pixkiln.tasks._launch.claiming import leave_target
    from pixkiln.tasks._launch.jobs import try_lock_job

    if not (held := try_lock_job(job.id)):
        raise PixkilnError(f"A run is following job {job.id}. Cancel that run.")
    with held:
        leave_target(job)
        job.record.state = "stopped" if job.record.state == "running" else job.record.state
        job.save()
    if any(not rental.ended for rental in rentals(job.record.key)):
        raise PixkilnError(f"The rental of job {job.id} has not ended yet. Try again.")
    show(json, {"id": job.id, "state": job.record.state}, f"Job {job.id} is {job.record.state}.")
