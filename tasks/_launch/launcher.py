"""What each back end does. The supervising loop knows nothing else about them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.targets import Target
from pixkiln.tasks._launch.diagnosis import Failure
from pixkiln.tasks._launch.jobs import Job

Handle = dict[str, Any]
"""Plain JSON that finds one attempt again, from any process.

`shown` is its text for a dry run. `nodes` and `gpus`, for each node, are what it holds.
"""


@dataclass(frozen=True, kw_only=True)
class ResourceRequest:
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
    ending: Failure | None = None
    """Why it ended, where the back end knows better than the log."""


class Launcher(ABC):
    is_remote = True
    """Whether the job runs elsewhere, so that the model that comes back must be checked."""
    is_rented = False
    """Whether a stranger owns the nodes, and bills for them until they are released."""
    has_queue = False
    """Whether an attempt can wait in a scheduler's queue before it writes any log."""

    @abstractmethod
    def __init__(self, target: Any) -> None:
        """`target` is the settings table of this launcher's kind."""

    @property
    @abstractmethod
    def gpus(self) -> int:
        """GPUs per node."""

    def check_ready(self) -> None:  # noqa: B027
        """Raise InputError if a job could not start, for a reason that is known already."""

    @abstractmethod
    def count_nodes(self, asked: int | None) -> int:
        """Refuses a number that the target cannot give."""

    @abstractmethod
    def plan(self, job: Job, shape: ResourceRequest) -> Handle:
        """Say what would be started, and start nothing. It is saved before `start`."""

    @abstractmethod
    def start(self, handle: Handle) -> None:
        """Send the job's folder and start the attempt. The ranks' output must reach its log."""

    @abstractmethod
    def poll(self, handle: Handle) -> Status:
        """Bring the log up to date. `ended` means that no process of the attempt is left."""

    @abstractmethod
    def collect(self, handle: Handle) -> None:
        """Bring the model and the result, or else the newest checkpoint, into the job's folder."""

    @abstractmethod
    def stop(self, handle: Handle) -> None:
        """Let the ranks checkpoint, then end them, within 20 s. Safe to repeat."""

    @abstractmethod
    def release(self, job: Job) -> None:
        """Give back what the job keeps from one attempt to the next. Safe to repeat."""
