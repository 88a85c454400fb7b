"""The interface that each back end implements, and the torchrun command that it starts.

The supervisor knows nothing else about the back ends.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.stopping import GRACE_SECONDS
from pixkiln.tasks.config.targets import Target
from pixkiln.tasks.jobs.attempt_log import Failure
from pixkiln.tasks.jobs.jobs import Job

TRAINER = "pixkiln.model_zoo.trainer"
CODE_FILE = "code.zip"
_PRIVATE_TORCHRUN = ("-m", "pixkiln.model_zoo.node.network", "torch.distributed.run")

STOP_TIMEOUT_SECONDS = GRACE_SECONDS + 4
"""How long `Launcher.stop` waits for the ranks to checkpoint and end."""

Handle = dict[str, Any]
"""Plain JSON with which any process can find one attempt again. It is stored in the job's record.

Every handle has `nodes`, `gpus` (per node) and `shown` (the text that a dry run prints).
"""


def torchrun(python: str, job_folder: str, processes: int, nodes: int = 1) -> list[str]:
    """`model_zoo.node` passes the store's address and the node's rank in the environment."""
    options = ["--rdzv-backend=static", f"--nnodes={nodes}", f"--nproc-per-node={processes}"]
    return [python, *_PRIVATE_TORCHRUN, *options, "--module", TRAINER, job_folder]


@dataclass(frozen=True, kw_only=True)
class ResourceRequest:
    """What the run asked for. Where a value is None, the target's settings decide."""

    nodes: int | None = None
    processes: int | None = None
    packages: tuple[str, ...] = ()
    """The Python packages that the nodes must have."""
    needs_torchrun: bool = True
    """If not, a back end may start a single rank directly. That saves an import of torch."""

    def ranks_per_node(self, target: Target, gpus: int) -> int:
        processes = self.processes or target.processes or gpus or 1
        if 0 < gpus < processes:
            raise InputError(f"processes is {processes}, but a node has {gpus} GPU(s).")
        return processes


@dataclass(frozen=True)
class Status:
    """The state of one attempt, as its back end sees it."""

    state: Literal["waiting", "running", "ended"]
    detail: str = ""
    """Why the attempt is waiting."""
    exit_code: int | None = None
    """torchrun's exit code, if it is known. It is negative if a signal ended torchrun."""
    failure: Failure | None = None
    """Why the attempt failed, if the back end knows a cause that the log does not show."""


class Launcher(ABC):
    """Runs a job's attempts on one target.

    For each attempt, the supervisor calls `plan`, `start`, `poll` (repeatedly), `stop` and
    `collect`. It calls `release` after the last attempt.
    """

    is_remote = True
    """Whether the job runs elsewhere, so that the model that comes back must be checked."""
    is_rented = False
    """Whether the nodes belong to an untrusted party, who bills until they are released."""
    has_queue = False
    """Whether an attempt can wait in a scheduler's queue before it writes any log."""
    uses_infiniband = False
    """Whether the nodes should communicate over InfiniBand. `launcher_for` sets this."""

    @abstractmethod
    def __init__(self, target: Any) -> None:
        """`target` is the settings table of this launcher's kind."""

    @property
    @abstractmethod
    def gpus(self) -> int:
        """GPUs per node."""

    def check_ready(self) -> None:  # noqa: B027
        """Raise InputError if it is already known that a job could not start."""

    @abstractmethod
    def count_nodes(self, requested: int | None, /) -> int:
        """The number of nodes to use. Raises InputError if the target does not have so many."""

    def standing_by(self, resources: ResourceRequest, /) -> AbstractContextManager[None]:
        """Inside this, a job is likely to come. Nothing may be reserved or paid for it."""
        return nullcontext()

    @abstractmethod
    def plan(self, job: Job, resources: ResourceRequest, /) -> Handle:
        """Describe the newest attempt, but start nothing. The handle is saved before `start`."""

    def describe(self, job: Job, resources: ResourceRequest, /) -> str:
        """The text of a dry run. Like `plan`, it changes nothing on the target."""
        return str(self.plan(job, resources)["shown"])

    @abstractmethod
    def start(self, handle: Handle) -> None:
        """Send the job's files and start the attempt. The ranks' output must reach its log."""

    @abstractmethod
    def poll(self, handle: Handle) -> Status:
        """Bring the log up to date. `ended` means that no process of the attempt is left."""

    @abstractmethod
    def collect(self, handle: Handle) -> None:
        """Copy the model and the result, or else the newest checkpoint, into the job's folder."""

    @abstractmethod
    def stop(self, handle: Handle) -> None:
        """Let the ranks checkpoint, then end them, within 20 s. It is safe to call this twice."""

    @abstractmethod
    def release(self, job: Job) -> None:
        """Free what the job keeps between attempts, such as a rental. It is safe to call twice."""

    def discard(self, job: Job) -> None:  # noqa: B027
        """Delete the folders on the target of a job that is stopped and will never be resumed."""
