"""torchrun on hosts that are reached by SSH. The job keeps running if the connection breaks."""

import shlex
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import cached_property
from typing import TypeVar

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.stopping import GRACE_SECONDS
from pixkiln.tasks.config.targets.hosts import Host, SshTarget
from pixkiln.tasks.jobs.backends import scripts
from pixkiln.tasks.jobs.backends.remote import (
    PollReply,
    RemoteJob,
    remote_handle,
    remote_location,
    with_retries,
)
from pixkiln.tasks.jobs.backends.shell import Shell, UnreachableError
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.launcher import (
    STOP_TIMEOUT_SECONDS,
    Handle,
    Launcher,
    ResourceRequest,
    Status,
)

Item = TypeVar("Item")
Output = TypeVar("Output")

_POLL_SECONDS = 1.0
_STOP_POLL_SECONDS = 0.3
_MAX_PARALLEL_HOSTS = 32
_WAITING_FOR_GPUS = Status("waiting", "another pixkiln job has the hosts' GPUs")
# The empty line separates the number from anything that was printed before it.
_PRINT_GPU_COUNT = "import torch; print(); print(torch.cuda.device_count())"


class SshLauncher(Launcher):
    def __init__(self, target: SshTarget) -> None:
        logins = [host.login for host in target.hosts]
        for login in logins:
            if logins.count(login) > 1:
                raise InputError(f"The target's hosts name {login} twice.")
        self._target = target
        self._shells: dict[str, Shell] = {}
        self._remote_jobs_by_log: dict[str, list[RemoteJob]] = {}
        self._status = Status("running")
        self._polled_at = 0.0
        self._all_replied_at = time.monotonic()

    @cached_property
    def gpus(self) -> int:
        if self._target.gpus is not None:
            return self._target.gpus
        check = scripts.python_check(self._target, ["torch"])
        print_count = scripts.python_command(self._target, _PRINT_GPU_COUNT)
        output = self._run_on(self._target.hosts[0].login, f"{check} && {print_count}")
        return int(output.split()[-1])

    def count_nodes(self, requested: int | None) -> int:
        available = len(self._target.hosts)
        if requested and requested > available:
            raise InputError(f"nodes is {requested}, but the target has {available} host(s).")
        return requested or available

    def plan(self, job: Job, resources: ResourceRequest) -> Handle:
        target = self._target
        hosts = target.hosts[: self.count_nodes(resources.nodes)]
        logins = [host.login for host in hosts]
        script = self._node_script(job, hosts, resources.ranks_per_node(target, self.gpus))
        handle = remote_handle(target, job, resources, script)
        location = f"On {', '.join(logins)}, in {target.folder}/jobs/{handle['name']}"
        shown = f"{location}, run-{job.record.attempts}.sh FOLDER NODE:\n{script}"
        return handle | {"hosts": logins, "nodes": len(hosts), "gpus": self.gpus, "shown": shown}

    def _node_script(self, job: Job, hosts: list[Host], processes: int) -> str:
        target = self._target
        names = " ".join(host.login for host in hosts)
        first, last = self._address(hosts[0]), self._address(hosts[-1])
        flags = shlex.join([f"--names={names}", f"--first={first}", f"--neighbour={last}"])
        flags += f' --node="$node" --max-hours={target.max_hours:g}'
        if self.gpus and target.exclusive_gpus:
            flags += f" --gpu-queue=waiting-{job.record.attempts}"
        lines = [
            *scripts.script_header(target, job.record.attempts),
            scripts.node_command(target, job, len(hosts), processes, flags),
        ]
        return "\n".join(lines) + "\n"

    def _address(self, host: Host) -> str:
        return host.address or self._shell(host.login).ssh_config["hostname"]

    def start(self, handle: Handle) -> None:
        remote_jobs = self._remote_jobs(handle)
        timeout = self._target.start_seconds

        def start_node(node: int) -> None:
            script = _start_script(handle["attempt"], node)
            with_retries(lambda: remote_jobs[node].run(script), timeout)

        check = scripts.python_check(self._target, handle["packages"])
        _in_parallel(lambda login: self._run_on(login, check), handle["hosts"])
        _in_parallel(lambda remote_job: with_retries(remote_job.send, timeout), remote_jobs)
        _in_parallel(start_node, range(len(remote_jobs)))
        self._polled_at = 0.0
        self._all_replied_at = time.monotonic()

    def poll(self, handle: Handle) -> Status:
        if time.monotonic() - self._polled_at >= _POLL_SECONDS:
            self._status = self._poll_hosts(handle)
            self._polled_at = time.monotonic()
        return self._status

    def _poll_hosts(self, handle: Handle) -> Status:
        # This prints nothing once the log is unlocked, which means that the node has ended.
        attempt = handle["attempt"]
        print_activity = f"[ -e waiting-{attempt} ] && echo waiting || echo running"
        state_command = f"flock -ns attempt-{attempt}.log true || {{ {print_activity}; }}"

        def poll_host(remote_job: RemoteJob) -> PollReply | UnreachableError:
            try:
                return remote_job.poll(state_command)
            except UnreachableError as error:
                return error

        remote_jobs = self._remote_jobs(handle)
        outcomes = _in_parallel(poll_host, remote_jobs)
        replies = [outcome for outcome in outcomes if isinstance(outcome, PollReply)]
        if len(replies) == len(outcomes):
            self._all_replied_at = time.monotonic()

        ended = [reply for reply in replies if not reply.state]
        if ended and len(ended) == len(replies):
            return Status("ended", exit_code=_combined_exit_code(ended))
        if ended:  # The other nodes may still be waiting for one that has ended.
            _in_parallel(_request_stop, remote_jobs)

        first_node = outcomes[0]
        if isinstance(first_node, PollReply):
            return _WAITING_FOR_GPUS if first_node.state == "waiting" else Status("running")
        # A node that no flow has reached for this long has stopped by itself.
        silent_seconds = time.monotonic() - self._all_replied_at
        if silent_seconds > self._target.reattach_seconds + GRACE_SECONDS:
            return Status("ended")
        return Status("waiting", str(first_node))

    def collect(self, handle: Handle) -> None:
        remote_jobs = self._remote_jobs(handle)
        has_result = with_retries(remote_jobs[0].collect, self._target.start_seconds)
        if has_result:
            with suppress(PixkilnError):  # A host that has just been lost must not cost the model.
                _in_parallel(RemoteJob.remove, remote_jobs)

    def stop(self, handle: Handle) -> None:
        _in_parallel(_request_stop, self._remote_jobs(handle))
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        live_statuses = (Status("running"), _WAITING_FOR_GPUS)
        while self._poll_hosts(handle) in live_statuses and time.monotonic() < deadline:
            time.sleep(_STOP_POLL_SECONDS)
        self._polled_at = 0.0

    def release(self, job: Job) -> None:
        """There is nothing to free, because the hosts belong to the user."""

    def discard(self, job: Job) -> None:
        hosts = self._target.hosts[: job.most_nodes]
        handle = remote_location(self._target, job) | {"hosts": [host.login for host in hosts]}
        _in_parallel(RemoteJob.remove, self._remote_jobs(handle))

    def _shell(self, login: str) -> Shell:
        return self._shells.setdefault(login, Shell(login, self._target.ssh_options))

    def _run_on(self, login: str, script: str) -> bytes:
        return with_retries(lambda: self._shell(login).run(script), self._target.start_seconds)

    def _remote_jobs(self, handle: Handle) -> list[RemoteJob]:
        """One for each node. They are kept, because one may be downloading a checkpoint."""
        log = handle["log"]
        if log not in self._remote_jobs_by_log:
            self._remote_jobs_by_log[log] = [
                RemoteJob(self._shell(login), handle, node)
                for node, login in enumerate(handle["hosts"])
            ]
        return self._remote_jobs_by_log[log]


def _start_script(attempt: int, node: int) -> str:
    return (
        # If this is a retry after a lost reply, start nothing.
        f"[ -e began-{attempt} ] && exit; "
        # Wait for earlier attempts, which may have been unreachable when they were stopped.
        'for log in attempt-*.log; do [ ! -e "$log" ] || flock -w 25 "$log" true; done; '
        # The job inherits the lock on its log, which is released when its last process has ended.
        f"exec 9>>attempt-{attempt}.log && flock 9 && touch began-{attempt} && "
        f'setsid -f bash -l "$PWD/run-{attempt}.sh" "$PWD" {node} </dev/null >&9 2>&9'
    )


def _combined_exit_code(replies: list[PollReply]) -> int | None:
    """The first exit code that shows a failure, or else that of the first node."""
    for reply in replies:
        if reply.exit_code:
            return reply.exit_code
    return replies[0].exit_code


def _request_stop(remote_job: RemoteJob) -> None:
    with suppress(UnreachableError):  # The node then stops by itself, after reattach_seconds.
        remote_job.request_stop()


def _in_parallel(function: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
    """Each thread gets a copy of the context, so that its log lines reach the flow run."""
    with ThreadPoolExecutor(_MAX_PARALLEL_HOSTS) as pool:
        futures = [pool.submit(copy_context().run, function, item) for item in items]
    return [future.result() for future in futures]
