"""The commands that start, stop and fill a stack."""

import logging
import os
import shlex
import signal
import time
from typing import Annotated

from cyclopts import Parameter

from pixkiln.deployments._cli.output import Json, show
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._tracking.address import without_credentials

log = logging.getLogger(__name__)


def up(
    *,
    detach: Annotated[bool, Parameter(help="Leave it running, and return.")] = False,
    port: Annotated[int | None, Parameter(help="Prefect's port; at first 4200.")] = None,
    mlflow_port: Annotated[int | None, Parameter(help="MLflow's port; at first 5050.")] = None,
    host: Annotated[
        str | None,
        Parameter(
            help="Prefect's address. Beyond loopback it needs PREFECT_SERVER_API_AUTH_STRING."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Start Prefect, MLflow and two workers on this machine, and register the deployments.

    A server that PREFECT_API_URL or MLFLOW_TRACKING_URI names is used instead of a new one.
    """
    from pixkiln.deployments._stack import lifecycle
    from pixkiln.deployments._stack.state import Stack

    before = Stack.read()
    was_up = all(map(before.process, lifecycle.WORKERS))
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    stack = lifecycle.up({"prefect": port, "mlflow": mlflow_port}, host)
    prefect, mlflow = map(without_credentials, stack.addresses.values())
    stays = not (detach or was_up)
    if json:
        log.info(lifecycle.export_line(stack))
    show(
        json,
        {"prefect_api_url": prefect, "mlflow_tracking_uri": mlflow},
        f"Prefect: {prefect.removesuffix('/api')}",
        f"MLflow:  {mlflow}",
        "For Prefect's and MLflow's own commands:",
        f"  {lifecycle.export_line(stack)}",
        f"To stop: {'Ctrl-C' if stays else 'pixkiln down'}",
    )
    if stays:
        try:
            while any(map(stack.process, stack.processes)):
                time.sleep(1)
        except KeyboardInterrupt:
            lifecycle.down()


def down(*, json: Json = False) -> None:
    """Stop all that `up` started. Running jobs checkpoint first; all data is kept."""
    from pixkiln.deployments._stack import lifecycle
    from pixkiln.deployments._stack.state import MLFLOW_VARIABLE, PREFECT_VARIABLE, Stack

    ended, addresses = lifecycle.down(), Stack.read().addresses
    addresses = {name: without_credentials(address) for name, address in addresses.items()}
    record = {
        "prefect_api_url": addresses.get(PREFECT_VARIABLE),
        "mlflow_tracking_uri": addresses.get(MLFLOW_VARIABLE),
    }
    show(json, record, "The stack is down." if ended else "No stack was up.")


def deploy(
    *,
    retrain_dataset: Annotated[
        str | None, Parameter(help="What train/retrain trains on. Switches its schedule on.")
    ] = None,
    cron: Annotated[
        str | None, Parameter(help='When it does, in UTC; at first "0 3 * * 1", on Mondays.')
    ] = None,
    json: Json = False,
) -> None:
    """Register the work pools, deployments and automation on the configured Prefect server.

    Example:
      pixkiln deploy --retrain-dataset s3://photos/tiles --cron "0 3 * * 1"
    """
    from pixkiln.deployments._stack import connect
    from pixkiln.deployments._stack.state import MLFLOW_VARIABLE, PREFECT_VARIABLE
    from pixkiln.tasks._datasets.sources.fetch import absolute_dataset

    connect.use_servers()
    from prefect.settings import get_current_settings

    from pixkiln.deployments import _register

    schedule = _register.parse_cron(cron) if cron else None
    if not (address := get_current_settings().api.url):
        raise InputError(f"No Prefect server is known. Set {PREFECT_VARIABLE}, or run: pixkiln up")
    connect.check_prefect()
    names = _register.register_all(None)
    lines = [f"Registered {', '.join(names)}."]
    if retrain_dataset or cron:
        dataset = retrain_dataset and absolute_dataset(retrain_dataset)
        lines.append(f'train/retrain runs at "{_register.schedule_retraining(dataset, schedule)}".')
    mlflow = os.environ.get(MLFLOW_VARIABLE)
    join = (
        f"{PREFECT_VARIABLE}={shlex.quote(without_credentials(address))} "
        f"{MLFLOW_VARIABLE}={shlex.quote(without_credentials(mlflow or 'http://YOUR-MLFLOW'))} "
        "prefect worker start --pool gpu --type process"
    )
    lines += ["To join a GPU machine, install pixkiln there and run:", f"  {join}"]
    if "//127.0.0.1" in join or "//localhost" in join:
        lines.append("Another machine cannot reach a loopback address: use one that it can.")
    show(json, {"deployments": names, "worker_command": join}, *lines)
