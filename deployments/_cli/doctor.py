"""The command that checks a set-up before a real job is run on it."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from pixkiln.deployments._cli.output import Json, format_columns, show
from pixkiln.model_zoo._errors import InputError

if TYPE_CHECKING:
    from pixkiln.deployments._doctor.report import Report


def doctor(
    *,
    target: Annotated[str, Parameter(help="The target whose nodes to check.")] = "local",
    nodes: Annotated[int | None, Parameter(help="How many nodes to check.")] = None,
    scaling: Annotated[bool, Parameter(help="Also time training on 1, 2, 4 ... ranks.")] = False,
    json: Json = False,
) -> int:
    """Check the servers, each champion, the storage and a target's nodes, with a small job there.

    Example:
      pixkiln doctor --target hpc --scaling
    """
    from pixkiln.deployments._doctor.report import examine  # Imports numpy and httpx.

    if nodes is not None and nodes < 1:
        raise InputError(f"nodes is {nodes}: it must be 1 or more.")
    with redirect_stdout(sys.stderr):  # Only the report goes to stdout.
        report = examine(target, nodes, scaling=scaling)

    ok = all(check.ok for check in report.checks)
    record = {
        "ok": ok,
        "checks": [asdict(check) for check in report.checks],
        "scaling": [asdict(throughput) for throughput in report.scaling],
    }
    rows = [("ok" if check.ok else "FAILED", check.name, check.detail) for check in report.checks]
    show(json, record, *format_columns(rows), *_scaling_lines(report))
    return 0 if ok else 1


def _scaling_lines(report: "Report") -> list[str]:
    workload = report.workload
    if not workload:
        return []
    header = ("nodes", "ranks", "images/s", "efficiency")
    rows = [
        (each.nodes, each.ranks, f"{each.images_per_second:,.0f}", f"{each.efficiency:.0%}")
        for each in report.scaling
    ]
    return [
        "",
        f"{workload.network} at {workload.image_size} px, "
        f"with {workload.batch_size_per_rank} images a rank in each step:",
        *format_columns([header, *rows]),
        "A real run's batch_size is global. To scale this well, raise it with the number of ranks.",
    ]
