"""Starting a service, and a Prefect server that lasts for one command or one call of a flow."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.orchestration.servers.prefect_internals import flush_logs_and_events
from pixkiln.tasks.orchestration.servers.state import LOOPBACK, local_prefect_environment
from pixkiln.tasks.runtime.failures import explain_full_home
from pixkiln.tasks.runtime.home import home, lock

PREFECT_SERVER_MODULE = "pixkiln.tasks.orchestration.servers.prefect_server"
_START_TIMEOUT_SECONDS = 240
_POLL_SECONDS = 0.2
_LOG_TAIL_CHARACTERS = 1500

_SERVICE = "prefect-temporary"


def log_path(service: str) -> Path:
    folder = home() / "logs"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{service}.log"


def is_healthy(url: str) -> bool:
    """Whether a GET request to `url` succeeds. It uses no proxy."""
    try:
        return httpx.get(url, timeout=5, trust_env=False).is_success
    except httpx.HTTPError:
        return False


def wait_until_ready(
    service: str, *, is_ready: Callable[[], bool], is_alive: Callable[[], bool]
) -> None:
    """Fail with the end of the service's log if it dies, or takes too long to start."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while not is_ready():
        if not is_alive() or time.monotonic() > deadline:
            path = log_path(service)
            tail = path.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]
            reason = explain_full_home() or f"The end of {path}:\n{tail}"
            raise PixkilnError(f"{service} did not start. {reason}")
        time.sleep(_POLL_SECONDS)


@contextmanager
def temporary_server(while_starting: Callable[[str], object] = lambda _: None) -> Iterator[str]:
    """Run a server inside this context, and yield its address.

    `while_starting` is called with the address, without waiting for the server. The server writes
    to the stack's database, so a later `up` shows its runs.
    """
    server, address = _start_server(while_starting)
    try:
        yield address
    finally:
        flush_logs_and_events()
        server.communicate()  # This closes the server's stdin, which tells it to exit.


def _start_server(while_starting: Callable[[str], object]) -> tuple[subprocess.Popen[bytes], str]:
    with lock("prefect"):  # Only one server at a time may create the database's tables.
        with socket.create_server((LOOPBACK, 0)) as listener:
            address = f"http://{LOOPBACK}:{listener.getsockname()[1]}/api"
            server = _spawn_server(listener)
        try:
            while_starting(address)
            wait_until_ready(
                _SERVICE,
                is_ready=lambda: is_healthy(f"{address}/health"),
                is_alive=lambda: server.poll() is None,
            )
        except BaseException:
            server.kill()
            server.wait()
            raise
    return server, address


def _spawn_server(listener: socket.socket) -> subprocess.Popen[bytes]:
    descriptor = listener.fileno()
    with log_path(_SERVICE).open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", PREFECT_SERVER_MODULE, str(descriptor)],
            env=os.environ | local_prefect_environment(),
            cwd=home(),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[descriptor],
            # Ctrl-C must not reach the server, which still has to record the end of the run.
            start_new_session=True,
        )
