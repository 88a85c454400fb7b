"""Bringing the stack's long-lived processes up, and taking them down."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path
from typing import BinaryIO

import psutil

from pixkiln.deployments.stack.connect import check_prefect
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.settings import load_settings, settings_path
from pixkiln.tasks.orchestration.name_prefix import prefixed
from pixkiln.tasks.orchestration.servers import temporary
from pixkiln.tasks.orchestration.servers.state import (
    ADDRESS_VARIABLES,
    LOOPBACK,
    MLFLOW_VARIABLE,
    NO_TELEMETRY,
    SERVER_AUTH_VARIABLE,
    SERVERS,
    SERVICE_VARIABLE,
    WORKERS,
    Stack,
    is_this_home,
    local_prefect_environment,
)
from pixkiln.tasks.orchestration.servers.temporary import log_path
from pixkiln.tasks.registry.address import (
    local_artifacts,
    local_store,
    local_uri,
    without_credentials,
)
from pixkiln.tasks.registry.connection import check_reachable
from pixkiln.tasks.registry.relocation import follow_moved_home
from pixkiln.tasks.runtime.failures import expected_failures
from pixkiln.tasks.runtime.home import fingerprint, home, lock

_RUN_VARIABLE = "PREFECT__FLOW_RUN_ID"
_KILL_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.2

log = logging.getLogger(__name__)

_PORT_FLAGS = {"prefect": "--port", "mlflow": "--mlflow-port"}
_WORKER_POLLING_VARIABLES = ("PREFECT_WORKER_QUERY_SECONDS", "PREFECT_WORKER_PREFETCH_SECONDS")
_GRACE_SECONDS = 10
WORKER_GRACE_SECONDS = 25  # A running job needs time to write a checkpoint.
_ORPHAN_GRACE_SECONDS = 5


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
    with log_path(service).open("ab") as log:
        process = spawn(service, arguments, variables, log)
    stack.processes[service] = (process.pid, process.create_time())
    stack.write()


def spawn(
    service: str, arguments: list[str], variables: Mapping[str, str], log: BinaryIO | None = None
) -> psutil.Popen:
    """Run `python -m ARGUMENTS`, marked so that `stop` finds it and all that it starts."""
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
    return psutil.Popen(
        [sys.executable, "-P", "-m", *arguments],
        env=environment,
        cwd=home(),
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )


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


def up(
    *, prefect_port: int | None = None, mlflow_port: int | None = None, host: str | None = None
) -> Stack:
    """Start the services that are not running. If that fails, stop those services again."""
    load_settings()  # Report a mistake in pixkiln.toml before anything starts.
    with lock("stack"):
        stack = Stack.read()
        if home_has_moved(stack):
            log.info("Stopping the services that were started before this home was moved.")
            stop(stack, (*WORKERS, *SERVERS), grace_seconds=WORKER_GRACE_SECONDS)
        local_servers = [server for server in SERVERS if not stack.external_address(server)]
        requested_ports = {"prefect": prefect_port, "mlflow": mlflow_port}
        _choose_addresses(stack, local_servers, requested_ports, host)
        _check_ports(stack, local_servers)
        _set_environment(stack, local_servers)

        to_start = [name for name in (*local_servers, *WORKERS) if not stack.is_running(name)]
        try:
            _check_external_servers(local_servers)
            _start_servers_and_register(stack, local_servers, to_start)
            _end_dead_runs(stack, [worker for worker in WORKERS if worker in to_start])
            _start_workers(stack, to_start)
        except BaseException:
            stop(stack, to_start, grace_seconds=_GRACE_SECONDS)
            raise
    return stack


def down() -> int:
    """Stop the workers, and then the servers. Returns the number of processes stopped."""
    with lock("stack"):
        stack = Stack.read()
        stopped = stop(stack, WORKERS, grace_seconds=WORKER_GRACE_SECONDS)
        try:
            if stopped and stack.addresses:
                is_local = stack.is_local_address("prefect", stack.saved_address("prefect"))
                # Another stack may have the port of a local server that is not running.
                if stack.is_running("prefect") or not is_local:
                    _set_environment(stack, ["prefect"] if is_local else [])
                    _end_dead_runs(stack, WORKERS)
        finally:
            stopped += stop(stack, SERVERS, grace_seconds=_GRACE_SECONDS)
    return stopped


def _end_dead_runs(stack: Stack, stopped_workers: Collection[str]) -> None:
    """If Prefect cannot be used, that is left to the next `up`, or to the automation."""
    from prefect.settings import PREFECT_API_URL, temporary_settings  # Slow to import.

    from pixkiln.deployments.stack.dead_runs import end_dead_runs

    address = stack.saved_address("prefect")
    names = {worker_name(worker) for worker in stopped_workers}
    # A home's own server moves with it. On an external one, the original of a copy may be at work.
    if stack.is_local_address("prefect", address):
        names |= {name for worker, name in stack.worker_names.items() if worker in stopped_workers}
    try:
        with expected_failures(), temporary_settings({PREFECT_API_URL: address}):
            for run in end_dead_runs(names, live_run_ids):
                log.info(f"The run {run} was interrupted. It can be retried in Prefect.")
    except PixkilnError as error:
        log.info(f"Interrupted runs could not be looked up. {error}")


def worker_name(worker: str) -> str:
    """No other stack on the same Prefect server has a worker of this name."""
    return f"pixkiln {worker} {socket.gethostname()} {fingerprint(str(home().resolve()))[:8]}"


def workers_are_running() -> bool:
    stack = Stack.read()
    return all(stack.is_running(worker) for worker in WORKERS)


def wait_in_foreground(stack: Stack) -> None:
    """Wait until all services have exited. On Ctrl-C, stop them."""
    try:
        while stack.any_running():
            time.sleep(1)
    except KeyboardInterrupt:
        down()


def _choose_addresses(
    stack: Stack, local_servers: list[str], requested_ports: dict[str, int | None], host: str | None
) -> None:
    """Set the stack's host, ports and addresses. They cannot change while it is up."""
    is_up = stack.any_running()
    old_host = stack.host
    old_addresses = dict(stack.addresses)
    external = {server: stack.external_address(server) for server in SERVERS}

    if host:
        stack.host = host
    elif not is_up:
        stack.host = LOOPBACK
    if "prefect" in local_servers and not stack.is_running("prefect"):
        _check_host(stack.host)
    for server in local_servers:
        stack.ports[server] = requested_ports[server] or stack.port(server)
    for server, variable in ADDRESS_VARIABLES.items():
        stack.addresses[variable] = external[server] or stack.local_address(server)

    if is_up and (stack.host != old_host or stack.addresses != old_addresses):
        in_use = " and ".join(without_credentials(address) for address in old_addresses.values())
        raise InputError(f"The stack is up with {in_use}. To change that, first run: pixkiln down")


def _check_host(host: str) -> None:
    """Refuse to let other machines reach a Prefect server that has no password."""
    try:
        is_loopback = IPv4Address(host).is_loopback
    except ValueError:
        raise InputError(f'--host is "{host}". Give an IPv4 address, such as 0.0.0.0.') from None
    has_credentials = re.fullmatch(".+:.+", os.environ.get(SERVER_AUTH_VARIABLE, ""))
    if not is_loopback and not has_credentials:
        raise InputError(
            f"Whoever reaches {host} could run any code on this machine. To listen there, "
            f"set {SERVER_AUTH_VARIABLE} to USER:PASSWORD."
        )


def _check_ports(stack: Stack, local_servers: list[str]) -> None:
    distinct_ports = {stack.ports[server] for server in local_servers}
    if len(distinct_ports) < len(local_servers):
        raise InputError("--port and --mlflow-port must differ.")
    for server in local_servers:
        if stack.is_running(server):
            continue
        # If the server was killed, its child processes may still hold the port.
        stop(stack, [server], grace_seconds=_ORPHAN_GRACE_SECONDS)
        host = stack.listen_host(server)
        check_port_is_free(host, stack.ports[server], _PORT_FLAGS[server])


def _set_environment(stack: Stack, local_servers: list[str]) -> None:
    """Set the variables that this process uses, and that the services inherit."""
    os.environ.update(NO_TELEMETRY | stack.addresses)
    if "prefect" in local_servers:
        os.environ.update(local_prefect_environment())
    use_absolute_paths()


def use_absolute_paths() -> None:
    """The services run in another folder than this process."""
    os.environ["PIXKILN_HOME"] = str(home())
    if os.environ.get("PIXKILN_CONFIG"):
        os.environ["PIXKILN_CONFIG"] = str(settings_path())


def _check_external_servers(local_servers: list[str]) -> None:
    if "prefect" not in local_servers:
        check_prefect()
    if "mlflow" not in local_servers:
        check_reachable()


def _start_servers_and_register(
    stack: Stack, local_servers: list[str], to_start: list[str]
) -> None:
    # A command that runs without a stack may be creating the same databases' tables just now.
    with lock("prefect"), lock("mlflow"):
        follow_moved_home()
        if "prefect" in to_start:
            _start_prefect(stack)
        if "mlflow" in to_start:
            _start_mlflow(stack)

        # This imports Prefect, which takes seconds, so do it while the servers start.
        from pixkiln.deployments.register import register_all

        for server in local_servers:
            temporary.wait_until_ready(
                server,
                is_ready=partial(temporary.is_healthy, f"{stack.local_address(server)}/health"),
                is_alive=partial(stack.is_running, server),
            )
    # An external server may have workers on other machines, with other interpreters.
    worker_python = sys.executable if "prefect" in local_servers else None
    register_all(worker_python, starts_workers=True)


def _start_prefect(stack: Stack) -> None:
    port = str(stack.ports["prefect"])
    log.info(f"Starting prefect on port {port}.")
    start(stack, "prefect", [temporary.PREFECT_SERVER_MODULE, stack.host, port], {})


def _start_mlflow(stack: Stack) -> None:
    port = str(stack.ports["mlflow"])
    log.info(f"Starting mlflow on port {port}.")
    local_store().mkdir(parents=True, exist_ok=True)
    arguments = ["mlflow", "server", "--host", stack.listen_host("mlflow"), "--port", port]
    arguments += ["--backend-store-uri", local_uri()]
    # Clients read artifacts as plain files, so that models also load while the server is down.
    arguments += ["--no-serve-artifacts"]
    arguments += ["--default-artifact-root", local_artifacts().as_uri()]
    arguments += ["--workers", "1"]
    variables = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", MLFLOW_VARIABLE: local_uri()}
    start(stack, "mlflow", arguments, variables)


def _start_workers(stack: Stack, to_start: list[str]) -> None:
    for worker in WORKERS:
        if worker in to_start:
            _start_worker(stack, worker)
    for worker in WORKERS:
        temporary.wait_until_ready(
            worker,
            is_ready=partial(_log_says_started, worker),
            is_alive=partial(stack.is_running, worker),
        )


def _start_worker(stack: Stack, worker: str) -> None:
    pool = prefixed(worker.removesuffix("-worker"))
    arguments = ["prefect", "worker", "start", "--pool", pool, "--type", "process"]
    stack.worker_names[worker] = worker_name(worker)
    arguments += ["--install-policy", "never", "--name", stack.worker_names[worker]]
    # Unless the user has set these, poll every second, so that a run starts at once. An external
    # server may limit the rate of requests, so there the workers keep Prefect's own interval.
    variables = {}
    if stack.is_local_address("prefect", stack.saved_address("prefect")):
        variables = {name: os.environ.get(name, "1") for name in _WORKER_POLLING_VARIABLES}
    temporary.log_path(worker).write_bytes(b"")  # An earlier worker's log also says "started".
    start(stack, worker, arguments, variables)


def _log_says_started(worker: str) -> bool:
    with temporary.log_path(worker).open("rb") as file:
        return b"started" in file.read(2**16)
