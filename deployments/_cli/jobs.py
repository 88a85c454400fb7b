"""The command that lists and prunes jobs."""

from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from pixkiln.deployments._cli.output import Json, columns, show


def jobs(
    *,
    prune: Annotated[
        bool, Parameter(help="Remove finished jobs' checkpoints, and unused cache entries.")
    ] = False,
    unused_days: Annotated[float, Parameter(help="How long an entry must have lain unused.")] = 14,
    json: Json = False,
) -> None:
    """List this machine's jobs, with their state, log and disk use."""
    from rich.filesize import decimal

    from pixkiln.tasks._home import cache
    from pixkiln.tasks._launch import housekeeping

    freed = housekeeping.prune(unused_days) if prune else 0
    found, cached = housekeeping.list_jobs(), housekeeping.disk_use(cache())
    header = ("job", "model", "state", "checkpoint", "disk", "log")
    rows = [
        (j.id, j.name, j.state, j.checkpoint_step or "-", decimal(j.bytes), j.log or "-")
        for j in found
    ]
    show(
        json,
        {"jobs": list(map(asdict, found)), "cache_bytes": cached, "freed_bytes": freed},
        *(columns([header, *rows]) if rows else ["There is no job."]),
        f"The cache holds {decimal(cached)}." + (f" Freed {decimal(freed)}." if prune else ""),
    )
