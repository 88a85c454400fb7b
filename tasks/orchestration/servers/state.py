"""`stack.json`, which holds the stack's addresses and processes, and the stack's environment."""

import json
import os
import shlex
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Self

import psutil

from pixkiln.model_zoo.atomic import atomic_file
from pixkiln.tasks.registry.address import without_credentials
from pixkiln.tasks.runtime.home import home, prefect_database

SERVERS = ("prefect", "mlflow")
WORKERS = ("gpu-worker", "cpu-worker")
LOOPBACK = "127.0.0.1"

PREFECT_VARIABLE = "PREFECT_API_URL"
MLFLOW_VARIABLE = "MLFLOW_TRACKING_URI"
ADDRESS_VARIABLES = {"prefect": PREFECT_VARIABLE, "mlflow": MLFLOW_VARIABLE}
SERVER_AUTH_VARIABLE = "PREFECT_SERVER_API_AUTH_STRING"
CLIENT_AUTH_VARIABLE = "PREFECT_API_AUTH_STRING"
SERVICE_VARIABLE = "PIXKILN_SERVICE"
"""Marks a service and all that it starts, with the service's name, a space, and its home."""
NO_TELEMETRY = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

_DEFAULT_PORTS = {"prefect": 4200, "mlflow": 5050}
_START_TIME_TOLERANCE_SECONDS = 2
_LEASES_ON_DISK = "prefect.server.concurrency.lease_storage.filesystem"


@dataclass
class Stack:
    """The contents of `stack.json`. The field names are its keys."""

    ports: dict[str, int] = field(default_factory=dict)
    """The port of each server that pixkiln has run here. Ports are kept after `down`."""
    addresses: dict[str, str] = field(default_factory=dict)
    """The servers' addresses that the workers were started with, by environment variable."""
    processes: dict[str, tuple[int, float]] = field(default_factory=dict)
    """Each service's process id and start time."""
    host: str = LOOPBACK
    """Where Prefect listens. MLflow has no authentication, so it always listens on loopback."""
    worker_names: dict[str, str] = field(default_factory=dict)
    """The name in Prefect with which each worker was last started. Its runs carry that name."""

    @classmethod
    def read(cls) -> Self:
        try:
            stored = json.loads(_state_file().read_bytes())
        except FileNotFoundError:
            return cls()
        return cls(
            ports=stored["ports"],
            addresses=stored["addresses"],
            processes=stored["processes"],
            host=stored.get("host", LOOPBACK),
            worker_names=stored.get("worker_names", {}),
        )

    def write(self) -> None:
        with atomic_file(_state_file()) as temporary:
            temporary.touch(0o600)  # An address may contain a password.
            temporary.write_text(json.dumps({"format_version": 1, **asdict(self)}, indent=1))

    def is_running(self, service: str) -> bool:
        if service not in self.processes:
            return False
        pid, start_time = self.processes[service]
        try:
            process = psutil.Process(pid)
            # The system reuses process ids, so the start time must match too.
            is_same = abs(process.create_time() - start_time) < _START_TIME_TOLERANCE_SECONDS
            if not is_same or process.status() == psutil.STATUS_ZOMBIE:
                return False
            # A copied home has its original's file. A process shows no variables while it starts.
            mark = process.environ().get(SERVICE_VARIABLE)
            return mark is None or is_this_home(mark.partition(" ")[2])
        except psutil.Error:
            return False

    def any_running(self) -> bool:
        return any(self.is_running(service) for service in self.processes)

    def port(self, server: str) -> int:
        return self.ports.get(server) or _DEFAULT_PORTS[server]

    def listen_host(self, server: str) -> str:
        return self.host if server == "prefect" else LOOPBACK

    def local_address(self, server: str) -> str:
        """The address that a server has if pixkiln runs it."""
        host = self.listen_host(server)
        if host == "0.0.0.0":
            host = LOOPBACK
        path = "/api" if server == "prefect" else ""
        return f"http://{host}:{self.port(server)}{path}"

    def is_local_address(self, server: str, address: str | None) -> bool:
        return server in self.ports and address == self.local_address(server)

    def external_address(self, server: str) -> str | None:
        """The address of the user's own server, if the environment names one.

        The environment may still hold a local server's address from the `export` line that `up`
        printed. That does not count.
        """
        address = os.environ.get(ADDRESS_VARIABLES[server], "").rstrip("/")
        if not address or self.is_local_address(server, address):
            return None
        return address

    def saved_address(self, server: str) -> str | None:
        """The address that the last `up` used, even if the stack is down now."""
        return self.addresses.get(ADDRESS_VARIABLES[server])

    def address_in_use(self, server: str) -> str | None:
        """The external server's address, or else the one that the running stack uses."""
        external = self.external_address(server)
        if external:
            return external
        if any(self.is_running(service) for service in (server, *WORKERS)):
            return self.saved_address(server)
        return None

    @property
    def prefect_ui_url(self) -> str:
        return self.addresses[PREFECT_VARIABLE].removesuffix("/api")

    @property
    def mlflow_url(self) -> str:
        return self.addresses[MLFLOW_VARIABLE]

    def export_line(self) -> str:
        """The shell line that points Prefect's and MLflow's own commands at this stack.

        It leaves out an address with a password. Such an address came from the user's
        environment, so it is set already.
        """
        assignments = [
            f"{variable}={shlex.quote(address)}"
            for variable, address in self.addresses.items()
            if address == without_credentials(address)
        ]
        return "export " + " ".join(assignments)


def ui_address(address: str) -> str:
    """Where links into a Prefect server's UI start, given the address of its API or its UI.

    Release 3.9 opens its old UI for any link outside /v2. Prefect Cloud has only one UI.
    """
    root = address.rstrip("/").removesuffix("/api")
    has_two = version("prefect").startswith("3.9.") and "/workspace" not in root
    return f"{root.removesuffix('/v2')}/v2" if has_two else root


def is_this_home(path: str) -> bool:
    """Links can give one home several paths."""
    return Path(path).resolve() == home().resolve()


def _state_file() -> Path:
    return home() / "stack.json"


def local_prefect_environment() -> dict[str, str]:
    """The variables for the local Prefect server and its clients.

    They set a separate Prefect home, so that the user's profiles are neither read nor changed.
    """
    folder = prefect_database().parent
    folder.mkdir(parents=True, exist_ok=True)
    environment = {
        **NO_TELEMETRY,
        "PREFECT_HOME": str(folder),
        "PREFECT_PROFILES_PATH": str(folder / "profiles.toml"),
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{prefect_database()}",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        # With leases in memory, a restarted server would forget who holds a concurrency slot,
        # and would never free that slot.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": _LEASES_ON_DISK,
    }
    credentials = os.environ.get(SERVER_AUTH_VARIABLE)
    if credentials:
        environment[CLIENT_AUTH_VARIABLE] = credentials
    return environment
