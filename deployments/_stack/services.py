"""Starting and ending the stack's long-lived processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from pixkiln.deployments._stack.state import NO_TELEMETRY, Stack
from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._system.home import home

PREFECT_SERVER = "pixkiln.deployments._stack.prefect_server"
_MARK = "PIXKILN_SERVICE"
_START_SECONDS = 240


def log_of(service: str) -> Path:
    (home() / "logs").mkdir(parents=True, exist_ok=True)
    return home() / "logs" / f"{service}.log"


def check_port(host: str, port: int, flag: str) -> None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except (OSError, OverflowError) as error:
            raise InputError(
                f"Port {port} cannot be used on {host} ({getattr(error, 'strerror', error)}). "
                f"Stop what has it, or choose another with {flag}."
            ) from None


def start(stack: Stack, service: str, module: list[str], environment: Mapping[str, str]) -> None:
    # A shell starts background jobs with SIGINT ignored, and a worker that inherits that ignores
    # SIGTERM too. A handler, unlike SIG_IGN, does not survive exec.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    with log_of(service).open("ab") as log:
        process = psutil.Popen(
            [sys.executable, "-P", "-m", *module],
            env={**os.environ, **NO_TELEMETRY, **environment, "PATH": path, _MARK: _mark(service)},
            cwd=home(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    stack.processes[service] = process.pid, process.create_time()
    stack.write()


def answers(url: str) -> bool:
    try:
        return httpx.get(url, timeout=5, trust_env=False).is_success
    except httpx.HTTPError:
        return False


def wait_until(ready: Callable[[], bool], service: str, is_alive: Callable[[], object]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not ready():
        if not is_alive() or time.monotonic() > deadline:
            tail = log_of(service).read_text(errors="replace")[-1500:]
            raise PixkilnError(f"{service} did not start. The end of {log_of(service)}:\n{tail}")
        time.sleep(0.2)


def end(stack: Stack, services: Collection[str], grace_seconds: float) -> int:
    """End these services and all that they started. Returns the number of processes."""
    found = _started_by(services)
    for process in found:
        with suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + grace_seconds
    while (left := _started_by(services)) and time.monotonic() < deadline + 10:
        for process in left if time.monotonic() > deadline else ():
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.2)
    for service in services:
        stack.processes.pop(service, None)
    stack.write()
    return len(found)


def _mark(service: str) -> str:
    return f"{service} {home()}"


def _started_by(services: Collection[str]) -> list[psutil.Process]:
    """By a variable that they inherit, since a run outlives a worker that was killed."""
    marks = {_mark(service) for service in services}
    every = psutil.process_iter(["environ"])
    return [p for p in every if (p.info["environ"] or {}).get(_MARK) in marks]
