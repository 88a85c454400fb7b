"""torchrun under `sbatch`. The job keeps running if the connection or the flow is lost."""

import logging
import shlex
import time
from contextlib import suppress
from pathlib import Path

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.config.targets.hosts import SlurmTarget
from pixkiln.tasks.jobs.attempt_log import Failure
from pixkiln.tasks.jobs.backends import scripts
from pixkiln.tasks.jobs.backends.remote import (
    PollReply,
    RemoteJob,
    remote_handle,
    remote_location,
    with_retries,
)
from pixkiln.tasks.jobs.backends.shell import Shell, UnreachableError
from pixkiln.tasks.jobs.backends.slurm import sbatch
from pixkiln.tasks.jobs.backends.slurm.sbatch import batch_script, sbatch_options
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.launcher import (
    STOP_TIMEOUT_SECONDS,
    Handle,
    Launcher,
    ResourceRequest,
    Status,
)

log = logging.getLogger(__name__)

_LOG_POLL_SECONDS = 1.0
_STOP_POLL_SECONDS = 1.0
_NO_OP_COMMAND = ":"

# A state that is in neither of these tables counts as waiting, and so does no answer.
_RUNNING_STATES = {"RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT"}
_ENDED_STATES = {
    # For these three, the cause of a failure is read from the log.
    "COMPLETED": None,
    "FAILED": None,
    sbatch.NOT_FOUND_STATE: None,
    "CANCELLED": Failure("error", "Somebody cancelled the job in Slurm."),
    "OUT_OF_MEMORY": Failure(
        "error", "The job ran out of memory in Slurm. Raise the target's memory."
    ),
    "DEADLINE": Failure("error", "The job missed its deadline in Slurm."),
    "TIMEOUT": Failure("preempted", "The job reached Slurm's time limit."),
    "PREEMPTED": Failure("preempted", "Slurm preempted the job."),
    "NODE_FAIL": Failure("preempted", "Slurm lost a node."),
    "BOOT_FAIL": Failure("preempted", "Slurm could not boot a node."),
}


class SlurmLauncher(Launcher):
    has_queue = True

    def __init__(self, target: SlurmTarget) -> None:
        self._target = target
        self._shell = Shell(target.login, target.ssh_options)
        self._remote_jobs_by_log: dict[str, RemoteJob] = {}
        self._status = Status("running")
        self._log_read_at = 0.0
        self._slurm_queried_at = 0.0

    @property
    def gpus(self) -> int:
        return sbatch.gpus_per_node(self._target)

    def count_nodes(self, requested: int | None) -> int:
        return requested or self._target.nodes

    def plan(self, job: Job, resources: ResourceRequest) -> Handle:
        target = self._target
        attempt = job.record.attempts
        nodes = self.count_nodes(resources.nodes)
        processes = resources.ranks_per_node(target, self.gpus)
        script = batch_script(target, job, nodes, processes, list(resources.packages))
        handle = remote_handle(target, job, resources, script)
        job_name = f"pixkiln-{handle['name']}-{attempt}"
        flags = shlex.join(sbatch_options(target, job_name, attempt, nodes))
        command = f'sbatch {flags} run-{attempt}.sh "$PWD"'
        location = f"On {self._shell.name}, in {target.folder}/jobs/{handle['name']}"
        return handle | {
            "nodes": nodes,
            "gpus": self.gpus,
            "job_name": job_name,
            "command": command,
            "shown": f"{location}:\n{command}\n\nrun-{attempt}.sh:\n{script}",
        }

    def start(self, handle: Handle) -> None:
        remote_job = self._remote_job(handle)
        timeout = self._target.start_seconds
        with_retries(remote_job.send, timeout)
        self._warn_of_missing_packages(handle)
        try:
            slurm_id = with_retries(lambda: self._submit(handle), timeout)
            log.info(f"Submitted Slurm job {slurm_id}.")
            self._check_visible(handle, slurm_id)
        except UnreachableError:
            handle["may_be_queued"] = True  # A retry must look for it, and not submit another.
            raise
        self._expire_status()

    def _warn_of_missing_packages(self, handle: Handle) -> None:
        """This can save a wait in the queue. The batch script has the check that counts."""
        try:
            self._shell.run(scripts.python_check(self._target, handle["packages"]))
        except PixkilnError as error:
            log.warning(f"{error}\nSubmitting anyway, because the compute nodes may differ.")

    def _submit(self, handle: Handle) -> str:
        output = self._remote_job(handle).run(self._in_login_shell(sbatch.submit_once(handle)))
        slurm_id = sbatch.parse_job_id(output)
        if slurm_id is None:
            raise UnreachableError(f"sbatch on {self._shell.name} has not printed a job id")
        return slurm_id

    def _check_visible(self, handle: Handle, slurm_id: str) -> None:
        """A job that squeue hides would look lost, and each retry would submit another."""
        remote_job = self._remote_job(handle)
        state_command = self._state_command(handle)
        reply = with_retries(lambda: remote_job.poll(state_command), self._target.start_seconds)
        if reply.state == sbatch.NOT_FOUND_STATE and reply.exit_code is None:
            raise PixkilnError(
                f"Slurm accepted job {slurm_id}, but neither squeue nor sacct on "
                f"{self._shell.name} lists it, so it cannot be monitored and is cancelled. If the "
                "site sends jobs to another cluster, add --clusters=NAME to the options."
            )

    def poll(self, handle: Handle) -> Status:
        """Slurm's controller is shared by all users, so it is asked less often than the log."""
        now = time.monotonic()
        if now - self._log_read_at >= _LOG_POLL_SECONDS:
            is_query_due = now - self._slurm_queried_at >= self._target.poll_seconds
            self._refresh(handle, query_slurm=is_query_due)
        return self._status

    def _refresh(self, handle: Handle, *, query_slurm: bool) -> None:
        """Read the log's new lines and, with `query_slurm`, the job's state."""
        state_command = self._state_command(handle) if query_slurm else _NO_OP_COMMAND
        try:
            reply = self._remote_job(handle).poll(state_command)
        except UnreachableError as error:
            self._status = Status("waiting", str(error))
            self._slurm_queried_at = 0.0
        else:
            if query_slurm:
                self._status = _parse_status(reply, handle)
                self._slurm_queried_at = time.monotonic()
            elif reply.exit_code is not None and self._status.state == "running":
                self._slurm_queried_at = 0.0  # The script has just ended, so ask at the next poll.
        self._log_read_at = time.monotonic()

    def _state_command(self, handle: Handle) -> str:
        return self._in_login_shell(sbatch.print_state(handle, sbatch.clusters(self._target)))

    def collect(self, handle: Handle) -> None:
        remote_job = self._remote_job(handle)
        has_result = with_retries(remote_job.collect, self._target.start_seconds)
        if has_result:
            with suppress(PixkilnError):  # A connection that breaks now must not cost the model.
                remote_job.remove()

    def stop(self, handle: Handle) -> None:
        remote_job = self._remote_job(handle)
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        with suppress(UnreachableError):  # The job then stops by itself, after reattach_seconds.
            # Try without scancel first: some sites give a cancelled job no time to checkpoint.
            remote_job.request_stop()
            self._refresh(handle, query_slurm=True)
            while self._status.state == "running" and time.monotonic() < deadline:
                time.sleep(_STOP_POLL_SECONDS)
                self._refresh(handle, query_slurm=True)
            # A job that Slurm does not list counts as ended, but may only be hidden.
            if self._status.state != "ended" or self._status.exit_code is None:
                cancel = sbatch.cancel(handle, sbatch.clusters(self._target))
                remote_job.run(self._in_login_shell(cancel))
        self._expire_status()

    def release(self, job: Job) -> None:
        """There is nothing to free, because Slurm takes the nodes back when an attempt ends."""

    def discard(self, job: Job) -> None:
        self._remote_job(remote_location(self._target, job)).remove()

    def _remote_job(self, handle: Handle) -> RemoteJob:
        return self._remote_jobs_by_log.setdefault(handle["log"], RemoteJob(self._shell, handle))

    def _expire_status(self) -> None:
        """Make the next poll read the log and query Slurm."""
        self._log_read_at = 0.0
        self._slurm_queried_at = 0.0

    def _in_login_shell(self, script: str) -> str:
        """Over SSH, Slurm's commands may be on the PATH of a login shell only."""
        if not self._target.login:
            return script
        # Descriptor 3 carries the script's output. What the login profile prints is discarded.
        inner = shlex.quote(f'exec >&3; cd "$0" || exit; {script}')
        return f'bash -lc {inner} "$PWD" 3>&1 >/dev/null'


def _parse_status(reply: PollReply, handle: Handle) -> Status:
    state, _, reason = reply.state.partition("|")
    state, _, _ = state.partition(" ")  # sacct prints, for example, "CANCELLED by 1000".
    if state in _RUNNING_STATES:
        return Status("running")
    if state not in _ENDED_STATES:
        detail = f"the Slurm job is {state or 'UNKNOWN'}"
        if reason not in ("", "None"):
            detail += f" ({reason})"
        return Status("waiting", detail)

    failure = _ENDED_STATES[state]
    if state == "FAILED" and not Path(handle["log"]).exists():
        failure = Failure(
            "error",
            f"The Slurm job failed ({reason}) and wrote no log. Can the compute nodes write to "
            f"the target's folder, {handle['folder']}?",
        )
    return Status("ended", exit_code=reply.exit_code, failure=failure)
