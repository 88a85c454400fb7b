"""The commands that start and stop the local stack or one worker, and register the deployments."""

import logging
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter, validators

from pixkiln.deployments.cli.options import Json, show
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.registry.address import without_credentials

if TYPE_CHECKING:
    from pixkiln.tasks.orchestration.servers.state import Stack

log = logging.getLogger(__name__)


def up(
    *,
    detach: Annotated[bool, Parameter(help="Leave it running in the background.")] = False,
    port: Annotated[
        int | None, Parameter(help="Prefect's port. By default the last one used, or 4200.")
    ] = None,
    mlflow_port: Annotated[
        int | None, Parameter(help="MLflow's port. By default the last one used, or 5050.")
    ] = None,
    host: Annotated[
        str | None,
        Parameter(
            help="The address that Prefect listens on. Any address other than loopback needs "
            "PREFECT_SERVER_API_AUTH_STRING."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Start Prefect, MLflow and two workers on this machine, and register the deployments.

    A server that PREFECT_API_URL or MLFLOW_TRACKING_URI names is used instead of a new one.
    """
    from pixkiln.deployments.stack import lifecycle  # Imports httpx.

    in_foreground = not detach and not lifecycle.workers_are_running()
    # Treat these like Ctrl-C, so that they too stop the services.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    stack = lifecycle.up(prefect_port=port, mlflow_port=mlflow_port, host=host)

    if json:
        log.info(stack.export_line())
    show(
        json,
        _address_record(stack),
        f"Prefect: {without_credentials(stack.prefect_ui_url)}",
        f"MLflow:  {without_credentials(stack.mlflow_url)}",
        "For Prefect's and MLflow's own commands:",
        f"  {stack.export_line()}",
        f"To stop: {'Ctrl-C' if in_foreground else 'pixkiln down'}",
    )
    if in_foreground:
        lifecycle.wait_in_foreground(stack)


def down(*, json: Json = False) -> None:
    """Stop everything that `up` started. Running jobs checkpoint first; all data is kept."""
    # These import httpx and psutil.
    from pixkiln.deployments.stack import lifecycle
    from pixkiln.tasks.orchestration.servers.state import Stack

    stopped_processes = lifecycle.down()
    message = "The stack is down." if stopped_processes else "No stack was up."
    show(json, _address_record(Stack.read()), message)


def worker(
    role: Literal["gpu", "cpu", "promote"],
    /,
    *,
    limit: Annotated[
        int | None,
        Parameter(help="The most runs at a time.", validator=validators.Number(gte=1)),
    ] = None,
) -> int:
    """Run one worker for the team's Prefect server, until it is stopped.

    ROLE is the pool gpu or cpu, or promote for that work queue alone. When it stops, its jobs
    save a checkpoint, and its runs can be retried at once.

    Example:
      pixkiln worker cpu --limit 1
    """
    from pixkiln.deployments.stack.connect import use_servers  # Imports psutil.

    if not use_servers():
        raise InputError("No Prefect server is known. Set PREFECT_API_URL.")
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)

    from pixkiln.deployments.stack.worker import run_worker  # Imports Prefect.

    return run_worker(role, limit)


def _address_record(stack: "Stack") -> dict[str, str | None]:
    """The addresses for `--json`. They are None if no stack has ever been started."""
    record = {}
    for key, server in (("prefect_api_url", "prefect"), ("mlflow_tracking_uri", "mlflow")):
        address = stack.saved_address(server)
        record[key] = without_credentials(address) if address else None
    return record


def deploy(
    *,
    models: Annotated[
        Path | None,
        Parameter(help="A models.toml. Each model in it gets train/NAME and predict/NAME."),
    ] = None,
    dry_run: Annotated[
        bool, Parameter(help="With --models: check the file, and only show what would change.")
    ] = False,
    retrain_dataset: Annotated[
        str | None, Parameter(help="The dataset of train/retrain. Switches its schedule on.")
    ] = None,
    cron: Annotated[
        str | None,
        Parameter(
            alias="--schedule",
            help='The schedule of train/retrain. Initially "0 3 * * 1", on Mondays at 03:00.',
        ),
    ] = None,
    timezone: Annotated[
        str | None,
        Parameter(help="That schedule's time zone, such as Europe/Berlin. Initially UTC."),
    ] = None,
    pool_type: Annotated[
        Literal["docker", "kubernetes"] | None,
        Parameter(help="Give each run a container of its own. By default it is a process."),
    ] = None,
    image: Annotated[str | None, Parameter(help="With --pool-type: pixkiln's image.")] = None,
    gpus: Annotated[
        int | None,
        Parameter(
            help="With --pool-type: the GPUs of a run in the pool gpu. Initially all of the "
            "machine's for docker, and 1 for kubernetes.",
            validator=validators.Number(gte=0),
        ),
    ] = None,
    shared_memory_gb: Annotated[
        int | None,
        Parameter(
            help="With --pool-type: the size of /dev/shm. Initially 8.",
            validator=validators.Number(gte=1),
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Register the work pools, deployments and automations on the configured Prefect server.

    If others use the same names there, set PIXKILN_NAME_PREFIX.

    Examples:
      pixkiln deploy --models models.toml --dry-run
      pixkiln deploy --retrain-dataset ./tiles --schedule "0 3 * * 1" --timezone Europe/Berlin
      pixkiln deploy --pool-type kubernetes --image registry.example.com/pixkiln:1 --gpus 2
    """
    if models and (retrain_dataset or cron or timezone):
        raise InputError(f"With --models, set each dataset, schedule and timezone in {models}.")
    if dry_run and not models:
        raise InputError("--dry-run needs --models.")
    if pool_type and not image:
        raise InputError("--pool-type needs --image: one built from deployments/Dockerfile.")
    if not pool_type and (image or gpus is not None or shared_memory_gb):
        raise InputError("--image, --gpus and --shared-memory-gb need --pool-type.")

    from pixkiln.deployments.stack.connect import use_servers  # Imports psutil.

    use_servers()

    # This imports Prefect, so the server's address must be set first.
    from pixkiln.deployments.cli.deploying import deploy_models, register_and_schedule
    from pixkiln.deployments.pools import Containers

    containers = None
    if pool_type and image:
        containers = Containers(
            type=pool_type, image=image, gpus=gpus, shared_memory_gb=shared_memory_gb
        )
    if models:
        deploy_models(models, containers, dry_run=dry_run, json=json)
    else:
        register_and_schedule(retrain_dataset, cron, timezone, containers, json)
