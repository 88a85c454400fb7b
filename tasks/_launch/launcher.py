"""What each back end does. The supervising loop knows nothing else about them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._launch.diagnosis import Ending
from pixkiln.tasks._targets import Target

if TYPE_CHECKING:
    from pixkiln.tasks._launch.jobs import Job

Handle = dict[str, Any]
"""Plain JSON that finds one attempt again, from any process.

`shown` is its text for a dry run. `nodes` and `gpus`, for each node, are what it holds.
"""


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What the run asked for. The target fills in the rest."""

    nodes: int | None = None
    processes: int | None = None
    packages: tuple[str, ...] = ()

    def ranks_per_node(self, target: Target, gpus: int) -> int:
        processes = self.processes or target.processes or gpus or 1
        if 0 < gpus < processes:
            raise InputError(f"processes is {processes}, but a node has {gpus} GPU(s).")
        return processes


@dataclass(frozen=True)
class Status:
    state: Literal["waiting", "running", "ended"]
    detail: str = ""
    """Why it waits."""
    exit_code: int | None = None
    """torchrun's, if it is known. Negative for a signal."""
    ending: Ending | None = None
    """Why it ended, where the back end knows better than the log."""


class Launcher(Protocol):
    @property
    def gpus(self) -> int:
        """GPUs per node."""

    def count_nodes(self, asked: int | None) -> int:
        """Refuses a number that the target cannot give."""

    def plan(self, job: "Job", shape: Shape) -> Handle:
        """Say what would be started, and start nothing. It is saved before `start`."""

    def start(self, handle: Handle) -> None:
        """Send the job's folder and start the attempt. The ranks' output must reach its log."""

    def poll(self, handle: Handle) -> Status:
        """Bring the log up to date. `ended` means that no process of the attempt is left."""

    def collect(self, handle: Handle) -> None:
        """Bring the model and the result, or else the newest checkpoint, into the job's folder."""

    def stop(self, handle: Handle) -> None:
        """Let the ranks checkpoint, then end them, within 20 s. Safe to repeat."""

    def release(self, job: "Job") -> None:
        """Give back what the job keeps from one attempt to the next. Safe to repeat."""


def launcher_for(target: Target) -> Launcher:
    from pixkiln.tasks._launch import local, slurm, ssh
    from pixkiln.tasks._launch.clore.launcher import CloreLauncher
    from pixkiln.tasks._launch.kubernetes.launcher import KubernetesLauncher

    by_kind: dict[str, Callable[[Any], Launcher]] = {
        "local": local.LocalLauncher,
        "ssh": ssh.SshLauncher,
        "slurm": slurm.SlurmLauncher,
        "kubernetes": KubernetesLauncher,
        "clore": CloreLauncher,
    }
    return by_kind[target.kind](target)
