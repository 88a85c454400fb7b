"""The command that shows, stops and prunes jobs, on any back end."""

from typing import Annotated, Literal

from cyclopts import Parameter

from pixkiln.deployments.cli.options import Json
from pixkiln.model_zoo.errors import InputError


def jobs(
    action: Annotated[
        Literal["list", "describe", "logs", "usage", "stop"],
        Parameter(help="stop ends a job whose flow run has died, and ends its rental."),
    ] = "list",
    job: Annotated[str | None, Parameter(help="A job's id. By default the newest.")] = None,
    /,
    *,
    prune: Annotated[
        bool,
        Parameter(
            help="Remove finished jobs' checkpoints, and unused cache entries. Without this, the "
            "list says how much that would free."
        ),
    ] = False,
    unused_days: Annotated[
        float, Parameter(help="Prune only the cache entries that were not used for this many days.")
    ] = 14,
    json: Json = False,
) -> int:
    """Show this worker's jobs and Clore rentals, and end any rental whose flow run has died.

    Examples:
      pixkiln jobs
      pixkiln jobs logs 20260105-030000-1a2b
    """
    from pixkiln.deployments.cli import job_actions  # Imports numpy and httpx.

    if action == "list":
        return job_actions.list_jobs(unused_days, prune=prune, as_json=json)
    if action == "stop" and not job:
        raise InputError("Name the job to stop.")

    chosen = job_actions.find_job(job)
    match action:
        case "describe":
            job_actions.describe(chosen, as_json=json)
        case "logs":
            job_actions.show_logs(chosen, as_json=json)
        case "usage":
            job_actions.show_usage(chosen, as_json=json)
        case "stop":
            job_actions.stop(chosen, as_json=json)
    return 0
