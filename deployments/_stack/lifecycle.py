"""`up` and `down`."""

import logging
import os
import re
import shlex
import sys
from functools import partial
from ipaddress import IPv4Address

from pixkiln.deployments._stack import services
from pixkiln.deployments._stack.connect import check_prefect
from pixkiln.deployments._stack.state import (
    LOOPBACK,
    MLFLOW_VARIABLE,
    NO_TELEMETRY,
    SERVER_LOGIN,
    Stack,
    own_prefect_environment,
    variable_of,
)
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.settings import load_settings, settings_path
from pixkiln.tasks._system.home import home, lock
from pixkiln.tasks._tracking.address import local_store, local_uri, without_credentials

log = logging.getLogger(__name__)
SERVERS, WORKERS = ("prefect", "mlflow"), ("gpu-worker", "cpu-worker")
_POLLING = ("PREFECT_WORKER_QUERY_SECONDS", "PREFECT_WORKER_PREFETCH_SECONDS")
_FLAGS = {"prefect": "--port", "mlflow": "--mlflow-port"}


def up(ports: dict[str, int | None], host: str | None = None) -> Stack:
    """Start whatever is not running. If that fails, what it started is ended again."""
    load_settings()
    with lock("stack"):
        stack = Stack.read()
        own = _settle_addresses(stack, ports, host)
        os.environ.update(NO_TELEMETRY | stack.addresses)
        if "prefect" in own:
            os.environ.update(own_prefect_environment())
        os.environ["PIXKILN_HOME"] = str(home())
        if os.environ.get("PIXKILN_CONFIG"):
            os.environ["PIXKILN_CONFIG"] = str(settings_path())
        missing = [name for name in (*own, *WORKERS) if not stack.process(name)]
        try:
            _start(stack, own, missing)
        except BaseException:
            services.end(stack, missing, 10)
            raise
    return stack


def down() -> int:
    """Running jobs get the time to checkpoint. Returns the number of processes ended."""
    with lock("stack"):
        stack = Stack.read()
        return services.end(stack, WORKERS, 25) + services.end(stack, SERVERS, 10)


def _settle_addresses(stack: Stack, ports: dict[str, int | None], host: str | None) -> list[str]:
    """Returns the servers that are pixkiln's to run."""
    before, is_up = dict(stack.addresses), any(map(stack.process, stack.processes))
    outside = {server: stack.outside_address(server) for server in SERVERS}
    own, host_before = [], stack.host
    stack.host = host or (stack.host if is_up else LOOPBACK)
    if not outside["prefect"] and not stack.process("prefect"):
        _check_host(stack.host)
    for server, address in outside.items():
        if address is None:
            stack.ports[server] = ports[server] or stack.port(server)
            address = stack.own_address(server)
            own.append(server)
        stack.addresses[variable_of(server)] = address
    if is_up and (stack.addresses, stack.host) != (before, host_before):
        raise InputError(
            f"The stack is up with {' and '.join(map(without_credentials, before.values()))}. "
            "To change that, first run: pixkiln down"
        )
    if len({stack.ports[server] for server in own}) < len(own):
        raise InputError("--port and --mlflow-port must differ.")
    for server in own:
        if not stack.process(server):
            services.end(stack, [server], 5)  # What a killed server left may still have the port.
            services.check_port(_host_of(stack, server), stack.ports[server], _FLAGS[server])
    return own


def _check_host(host: str) -> None:
    try:
        is_loopback = IPv4Address(host).is_loopback
    except ValueError:
        raise InputError(f'--host is "{host}". Give an IPv4 address, such as 0.0.0.0.') from None
    if not is_loopback and not re.fullmatch(".+:.+", os.environ.get(SERVER_LOGIN, "")):
        raise InputError(
            f"Whoever reaches {host} could run any code on this machine. To listen there, "
            f"set {SERVER_LOGIN} to USER:PASSWORD."
        )


def _host_of(stack: Stack, server: str) -> str:
    return stack.host if server == "prefect" else LOOPBACK


def _start(stack: Stack, own: list[str], missing: list[str]) -> None:
    if "prefect" not in own:
        check_prefect()
    if "mlflow" not in own:
        from pixkiln.tasks._tracking.connection import check_reachable

        check_reachable()
    # A new database's tables are made once, even while a command without a stack is starting.
    with lock("prefect"), lock("mlflow"):
        for server in (server for server in own if server in missing):
            log.info(f"Starting {server} on port {stack.ports[server]}.")
            services.start(stack, server, *_server(stack, server))

        from pixkiln.deployments._register import register_all  # Slow, so while they start.

        for server in own:
            health = partial(services.answers, f"{stack.own_address(server)}/health")
            services.wait_until(health, server, partial(stack.process, server))
    register_all(sys.executable if "prefect" in own else None)
    for worker in (worker for worker in WORKERS if worker in missing):
        pool = worker.removesuffix("-worker")
        command = ["prefect", "worker", "start", "--pool", pool, "--type", "process"]
        quick = {name: os.environ.get(name, "1") for name in _POLLING}
        services.log_of(worker).write_bytes(b"")
        services.start(stack, worker, [*command, "--install-policy", "never"], quick)
    for worker in WORKERS:
        services.wait_until(partial(_has_started, worker), worker, partial(stack.process, worker))


def _has_started(worker: str) -> bool:
    with services.log_of(worker).open("rb") as file:
        return b"started" in file.read(2**16)


def _server(stack: Stack, server: str) -> tuple[list[str], dict[str, str]]:
    host, port = _host_of(stack, server), str(stack.ports[server])
    if server == "prefect":
        return [services.PREFECT_SERVER, host, port], {}
    local_store().mkdir(parents=True, exist_ok=True)
    # Artifacts are plain files, so that models also load while the server is down.
    store = ["--backend-store-uri", local_uri(), "--no-serve-artifacts"]
    store += ["--default-artifact-root", (local_store() / "artifacts").as_uri()]
    lean = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", MLFLOW_VARIABLE: local_uri()}
    return ["mlflow", "server", "--host", host, "--port", port, *store, "--workers", "1"], lean


def export_line(stack: Stack) -> str:
    """An address with a password is the user's own, and is set already."""
    plain = {name: url for name, url in stack.addresses.items() if url == without_credentials(url)}
    return "export " + " ".join(f"{name}={shlex.quote(url)}" for name, url in plain.items())
