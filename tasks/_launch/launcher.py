"""What each back end does. The supervising loop knows nothing else about them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from pixkiln.tasks._settings import Target

Handle = dict[str, Any]
"""Plain JSON that finds one attempt again, from any process."""


@dataclass(frozen=True)
class Status:
    state: Literal["waiting", "running", "ended"]
    detail: str = ""
    """Why it waits."""
    exit_code: int | None = None
    """torchrun's, if it is known. Negative for a signal."""


class Launcher(Protocol):
    gpus: int
    """GPUs per node."""

    def plan(self, job: Path, log: Path, processes: int | None) -> Handle:
        """Say what would be started, and start nothing. It is saved before `start`."""

    def start(self, handle: Handle) -> None:
        """Send the job's folder and start the attempt. The ranks' output must reach its log."""

    def poll(self, handle: Handle) -> Status:
        """Bring the log up to date. `ended` means that no process of the attempt is left."""

    def collect(self, handle: Handle) -> None:
        """Bring the model folder and the result into the job's folder."""

    def stop(self, handle: Handle) -> None:
        """Let the ranks checkpoint, then end them, within 20 s. Safe to repeat."""


def launcher_for(target: Target) -> Launcher:
    from pixkiln.tasks._launch.local import LocalLauncher

    return {"local": LocalLauncher}[target.kind](target)
