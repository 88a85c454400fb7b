"""Starts and stops the stack's long-lived processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._prefect.local.startup import log_path
from pixkiln.tasks._prefect.local.state import NO_TELEMETRY, SERVICE_VARIABLE, Stack, is_this_home
from pixkiln.tasks._system.home import home

_RUN_VARIABLE = "PREFECT__FLOW_RUN_ID"
_KILL_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.2


def check_port_is_free(host: str, port: int, flag: str) -> None:
    """`flag` is the one with which the user can choose another port."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except (OSError, OverflowError) as error:
            reason = getattr(error, "strerror", error)
            raise InputError(
                f"Port {port} cannot be used on {host} ({reason}). "
                f"Stop what has it, or choose another with {flag}."
            ) from None


def start(stack: Stack, service: str, arguments: list[str], variables: Mapping[str, str]) -> None:
    """Run `python -m ARGUMENTS` in the background, and record the process in `stack.json`."""
    # A shell starts background jobs with SIGINT ignored, and a worker that inherits that ignores
    # SIGTERM too. So install a handler: unlike SIG_IGN, a handler is not inherited through exec.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    scripts_folder = Path(sys.executable).parent
    environment = {
        **os.environ,
        **NO_TELEMETRY,
        **variables,
        "PATH": os.pathsep.join([str(scripts_folder), os.environ.get("PATH", "")]),
        SERVICE_VARIABLE: f"{service} {home()}",
    }
    with log_path(service).open("ab") as log:
        process = psutil.Popen(
            [sys.executable, "-P", "-m", *arguments],
            env=environment,
            cwd=home(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    stack.processes[service] = (process.pid, process.create_time())
    stack.write()


def stop(stack: Stack, services: Collection[str], *, grace_seconds: float) -> int:
    """Stop these services and every process that they started. Returns the number of processes.

    Each gets SIGTERM first, and SIGKILL if it is still running after `grace_seconds`.
    """
    homes = _former_homes(stack)
    processes = _find_processes(services, homes)
    _send_signal(processes, signal.SIGTERM)

    kill_time = time.monotonic() + grace_seconds
    give_up_time = kill_time + _KILL_TIMEOUT_SECONDS
    while (remaining := _find_processes(services, homes)) and time.monotonic() < give_up_time:
        if time.monotonic() > kill_time:
            _send_signal(remaining, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)

    recorded = stack.processes.keys() & services
    for service in recorded:
        del stack.processes[service]
    if recorded:
        stack.write()
    return len(processes)


def _send_signal(processes: list[psutil.Process], signal_number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signal_number)


def home_has_moved(stack: Stack) -> bool:
    """Whether services still run that were started before the home was renamed."""
    return bool(_former_homes(stack))


def live_run_ids() -> set[str]:
    """The flow runs for which a worker of this home has started a process that is still alive."""
    return {
        process.info["environ"][_RUN_VARIABLE]
        for process, _, its_home in _marked_processes()
        if is_this_home(its_home) and _RUN_VARIABLE in process.info["environ"]
    }


def _former_homes(stack: Stack) -> set[str]:
    """A service works in its home, and stays in that folder when the folder is renamed."""
    recorded = {pid for pid, _ in stack.processes.values()}
    return {
        its_home
        for process, _, its_home in _marked_processes()
        if process.pid in recorded and not is_this_home(its_home) and _works_in_this_home(process)
    }


def _works_in_this_home(process: psutil.Process) -> bool:
    try:
        return is_this_home(process.cwd())
    except psutil.Error:
        return False


def _find_processes(services: Collection[str], former_homes: set[str]) -> list[psutil.Process]:
    return [
        process
        for process, service, its_home in _marked_processes()
        if service in services and (is_this_home(its_home) or its_home in former_homes)
    ]


def _marked_processes() -> Iterator[tuple[psutil.Process, str, str]]:
    """Each process of any stack on this machine, with its service and its home.

    They are found by a variable that children inherit. The process tree would miss some, because a
    flow run outlives a worker that was killed.
    """
    for process in psutil.process_iter(["environ"]):
        environment = process.info["environ"] or {}
        service, _, its_home = environment.get(SERVICE_VARIABLE, "").partition(" ")
        if its_home:
            yield process, service, its_home
