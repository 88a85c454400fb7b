"""Pointing this process at the right servers. Call these before Prefect is imported."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pixkiln.deployments._stack.state import (
    CLIENT_LOGIN,
    NO_TELEMETRY,
    PREFECT_VARIABLE,
    Stack,
    own_prefect_environment,
    variable_of,
)
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._system.home import home, lock

_TEMPORARY = "prefect-temporary"


def use_servers() -> bool:
    """Use the user's servers, or the running stack's. Returns whether Prefect has one."""
    stack = Stack.read()
    os.environ.update(NO_TELEMETRY)
    for server in ("prefect", "mlflow"):
        if address := stack.address_in_use(server):
            os.environ[variable_of(server)] = address
        else:
            os.environ.pop(variable_of(server), None)
    if uses_own_prefect():
        os.environ.update(own_prefect_environment())
    return PREFECT_VARIABLE in os.environ


def uses_own_prefect() -> bool:
    stack = Stack.read()
    ours = "prefect" in stack.ports and stack.own_address("prefect")
    return os.environ.get(PREFECT_VARIABLE) == ours


def check_prefect() -> None:
    from prefect import get_client

    from pixkiln.tasks._prefect.client import without_retries

    with without_retries(), get_client(sync_client=True) as client:
        try:
            client.read_work_pools(limit=1)
        except Exception as error:
            raise PixkilnError(
                f"Prefect at {client.api_url.copy_with(userinfo=b'')} cannot be used "
                f"({str(error).splitlines()[0]}). Start it, or correct {PREFECT_VARIABLE} "
                f"or {CLIENT_LOGIN}."
            ) from None


@contextmanager
def prefect_server(meanwhile: Callable[[], object]) -> Iterator[None]:
    """Make sure of a Prefect server. `meanwhile` checks the input while one starts.

    With no stack up, a temporary server writes to the stack's database, so the run shows later.
    """
    if use_servers():
        meanwhile()
        check_prefect()
        yield
        return
    from pixkiln.deployments._stack import services

    os.environ.update(own_prefect_environment())
    os.environ["PREFECT_UI_URL"] = Stack.read().own_address("prefect").removesuffix("/api")
    with lock("prefect"):
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            services.log_of(_TEMPORARY).open("ab") as log,
        ):
            address = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            module = [sys.executable, "-P", "-m", services.PREFECT_SERVER]
            server = subprocess.Popen(
                [*module, str(listener.fileno())],
                cwd=home(),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C must leave it time to record the run's end.
            )
        os.environ[PREFECT_VARIABLE] = address
        try:
            meanwhile()
            health = partial(services.answers, f"{address}/health")
            services.wait_until(health, _TEMPORARY, lambda: server.poll() is None)
        except BaseException:
            server.kill()
            server.wait()
            raise
    try:
        yield
    finally:
        _flush_to_prefect()
        server.communicate()


def _flush_to_prefect() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)
