"""`stack.json`: the local stack's addresses and processes, and which servers a command uses."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field

import psutil

from pixkiln.model_zoo._atomic import atomic_file
from pixkiln.tasks._system.home import home

PREFECT_VARIABLE, MLFLOW_VARIABLE = "PREFECT_API_URL", "MLFLOW_TRACKING_URI"
SERVER_LOGIN, CLIENT_LOGIN = "PREFECT_SERVER_API_AUTH_STRING", "PREFECT_API_AUTH_STRING"
LOOPBACK = "127.0.0.1"
NO_TELEMETRY = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@dataclass
class Stack:
    ports: dict[str, int] = field(default_factory=dict)
    """Of the servers that pixkiln has run here. They are kept after `down`."""
    addresses: dict[str, str] = field(default_factory=dict)
    """What the workers were started with, by variable."""
    processes: dict[str, tuple[int, float]] = field(default_factory=dict)
    """Each service's process id and start time."""
    host: str = LOOPBACK
    """Where Prefect listens. MLflow has no authentication, so it stays on loopback."""

    @classmethod
    def read(cls) -> "Stack":
        try:
            stored = json.loads((home() / "stack.json").read_bytes())
        except FileNotFoundError:
            return cls()
        return cls(
            stored["ports"], stored["addresses"], stored["processes"], stored.get("host", LOOPBACK)
        )

    def write(self) -> None:
        with atomic_file(home() / "stack.json") as draft:
            draft.touch(0o600)  # An address may hold a password.
            draft.write_text(json.dumps({"format_version": 1, **asdict(self)}, indent=1))

    def process(self, service: str) -> psutil.Process | None:
        with suppress(KeyError, psutil.Error):
            pid, started = self.processes[service]
            process = psutil.Process(pid)
            if abs(process.create_time() - started) < 2 and process.status() != "zombie":
                return process
        return None

    def port(self, server: str) -> int:
        return self.ports.get(server) or {"prefect": 4200, "mlflow": 5050}[server]

    def own_address(self, server: str) -> str:
        if server != "prefect":
            return f"http://{LOOPBACK}:{self.port(server)}"
        return f"http://{LOOPBACK if self.host == '0.0.0.0' else self.host}:{self.port(server)}/api"

    def outside_address(self, server: str) -> str | None:
        """The user's own server. What is left of our printed `export` line does not count."""
        given = os.environ.get(variable_of(server), "").rstrip("/")
        ours = server in self.ports and given == self.own_address(server)
        return None if ours or not given else given

    def address_in_use(self, server: str) -> str | None:
        """The user's server, else the one that the running stack uses, else none."""
        running = any(self.process(name) for name in (server, "gpu-worker", "cpu-worker"))
        return self.outside_address(server) or (
            self.addresses.get(variable_of(server)) if running else None
        )


def variable_of(server: str) -> str:
    return PREFECT_VARIABLE if server == "prefect" else MLFLOW_VARIABLE


def own_prefect_environment() -> dict[str, str]:
    """A Prefect home of pixkiln's own, so that the user's profiles are neither read nor changed."""
    folder = home() / "prefect"
    folder.mkdir(parents=True, exist_ok=True)
    return {
        **NO_TELEMETRY,
        **({CLIENT_LOGIN: login} if (login := os.environ.get(SERVER_LOGIN)) else {}),
        "PREFECT_HOME": str(folder),
        "PREFECT_PROFILES_PATH": str(folder / "profiles.toml"),
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{folder / 'prefect.db'}",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        # In memory, a restart would forget who holds a slot, and never free it.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",  # noqa: E501
    }
