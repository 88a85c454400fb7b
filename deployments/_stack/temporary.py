"""A Prefect server that lasts for one command, for when no other server is in use."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pixkiln.deployments._stack import services
from pixkiln.deployments._stack.connect import check_prefect, use_servers
from pixkiln.deployments._stack.state import (
    LOOPBACK,
    PREFECT_VARIABLE,
    Stack,
    local_prefect_environment,
)
from pixkiln.tasks._system.home import home, lock

_SERVICE = "prefect-temporary"
_FLUSH_TIMEOUT_SECONDS = 10


@contextmanager
def ensure_prefect_server(while_starting: Callable[[], object]) -> Iterator[None]:
    """Connect to the Prefect server in use, or else run a temporary one inside this context.

    `while_starting` is called once the environment is set, without waiting for the server.
    Prefect must not be imported before then.

    The temporary server writes to the stack's database, so a later `up` shows its runs.
    """
    if use_servers():
        while_starting()
        check_prefect()
        yield
        return

    server = _start_server(while_starting)
    try:
        yield
    finally:
        _flush_logs_and_events()
        server.communicate()  # This closes the server's stdin, which tells it to exit.


def _start_server(while_starting: Callable[[], object]) -> subprocess.Popen[bytes]:
    os.environ.update(local_prefect_environment())
    # Links to the run must lead to the stack's UI, because the temporary server has none.
    os.environ["PREFECT_UI_URL"] = Stack.read().local_address("prefect").removesuffix("/api")

    with lock("prefect"):  # Only one server at a time may create the database's tables.
        with socket.create_server((LOOPBACK, 0)) as listener:
            address = f"http://{LOOPBACK}:{listener.getsockname()[1]}/api"
            server = _spawn_server(listener)
        os.environ[PREFECT_VARIABLE] = address
        try:
            while_starting()
            services.wait_until_ready(
                _SERVICE,
                is_ready=lambda: services.is_healthy(f"{address}/health"),
                is_alive=lambda: server.poll() is None,
            )
        except BaseException:
            server.kill()
            server.wait()
            raise
    return server


def _spawn_server(listener: socket.socket) -> subprocess.Popen[bytes]:
    descriptor = listener.fileno()
    with services.log_path(_SERVICE).open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", services.PREFECT_SERVER_MODULE, str(descriptor)],
            cwd=home(),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[descriptor],
            # Ctrl-C must not reach the server, which still has to record the end of the run.
            start_new_session=True,
        )


def _flush_logs_and_events() -> None:
    # Prefect may only be imported once the server's address is set.
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=_FLUSH_TIMEOUT_SECONDS)
    EventsWorker.drain_all(timeout=_FLUSH_TIMEOUT_SECONDS)
