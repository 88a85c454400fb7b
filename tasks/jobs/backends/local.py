"""torchrun on this machine, or a single rank without it.

The ranks' standard input is a pipe from the flow. When that closes, they checkpoint and stop, so
they never outlive the flow for long.
"""

import fcntl
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import psutil

from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.events import emit
from pixkiln.model_zoo.node.gpus import reserve
from pixkiln.model_zoo.stopping import GRACE_SECONDS, PARENT_PIPE_VARIABLE
from pixkiln.tasks.config.targets.base import LocalTarget
from pixkiln.tasks.jobs.attempt_log import ended_by_signal, parse_events
from pixkiln.tasks.jobs.backends.standby import Standby
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.launcher import (
    CODE_FILE,
    STOP_TIMEOUT_SECONDS,
    TRAINER,
    Handle,
    Launcher,
    ResourceRequest,
    Status,
    torchrun,
)
from pixkiln.tasks.runtime import machine
from pixkiln.tasks.runtime.machine import cores

_KILL_AFTER_SECONDS = GRACE_SECONDS + 1
_STOP_POLL_SECONDS = 0.05
_SINGLE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}


class LocalLauncher(Launcher):
    is_remote = False

    def __init__(self, target: LocalTarget) -> None:
        self._target = target
        self._process: subprocess.Popen[bytes] | None = None
        self._standby: Standby | None = None
        self._is_waiting_for_gpus = False
        self._gpu_locks: dict[str, int] = {}

    @cached_property
    def _gpu_uuids(self) -> list[str]:
        return machine.visible_gpus(self._target.env)

    @property
    def gpus(self) -> int:
        return len(self._gpu_uuids)

    def count_nodes(self, requested: int | None) -> int:
        if requested and requested > 1:
            raise InputError(
                f"nodes is {requested}, but a local target is one machine. Set target to a cluster."
            )
        return 1

    @contextmanager
    def standing_by(self, resources: ResourceRequest) -> Iterator[None]:
        if self._runs_directly(resources):
            self._standby = Standby(TRAINER, self._environment(_threads_per_rank(1)))
        try:
            yield
        finally:
            if self._standby:
                self._standby.dismiss()
                self._standby = None

    def _runs_directly(self, resources: ResourceRequest) -> bool:
        if resources.needs_torchrun:
            return False
        return resources.ranks_per_node(self._target, self.gpus) == 1

    def plan(self, job: Job, resources: ResourceRequest) -> Handle:
        for package in resources.packages:
            if not find_spec(package):
                raise InputError(f"This job needs {package}. Run: pip install {package}")
        processes = resources.ranks_per_node(self._target, self.gpus)
        command = torchrun(sys.executable, str(job.folder), processes)
        if is_direct := self._runs_directly(resources):
            command = [sys.executable, "-u", "-m", TRAINER, str(job.folder)]
        threads = _threads_per_rank(processes)
        return {
            "job": str(job.folder),
            "log": str(job.log()),
            "nodes": 1,
            "gpus": min(processes, self.gpus),
            "processes": processes,
            "command": command,
            "is_direct": is_direct,
            "shown": f"On this machine, with {threads} thread(s) a rank:\n{shlex.join(command)}",
            "threads": threads,
        }

    def start(self, handle: Handle) -> None:
        """If other jobs have the GPUs, this starts nothing, and `poll` tries again."""
        gpu_locks = reserve(self._gpu_uuids, handle["gpus"])
        self._is_waiting_for_gpus = gpu_locks is None
        if gpu_locks is None:
            return
        self._gpu_locks = gpu_locks
        with Path(handle["log"]).open("ab") as log:
            # torchrun and the ranks inherit this lock with their standard output. It is released
            # when the last of them has ended, even if that one was killed.
            fcntl.flock(log, fcntl.LOCK_EX)
            emit("began", log.fileno(), node=0)
            self._process = self._spawn(handle, log.fileno())
        handle["pid"] = self._process.pid

    def _spawn(self, handle: Handle, log: int) -> subprocess.Popen[bytes]:
        code = str(Path(handle["job"]) / CODE_FILE)
        environment = self._environment(handle["threads"], code)
        locks = list(self._gpu_locks.values())
        if handle["is_direct"]:
            environment |= _SINGLE_RANK
            waiting, self._standby = self._standby, None
            if waiting and waiting.assign(handle["job"], code, environment, log, locks):
                return waiting.process
        return subprocess.Popen(
            handle["command"],
            cwd=handle["job"],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=locks,
            start_new_session=True,
        )

    def _environment(self, threads: str, code: str = "") -> dict[str, str]:
        python_path = os.pathsep.join(filter(None, [code, os.environ.get("PYTHONPATH")]))
        environment = {
            **os.environ,
            "OMP_NUM_THREADS": threads,
            **self._target.env,
            "PYTHONPATH": python_path,
            PARENT_PIPE_VARIABLE: "1",
        }
        if self._gpu_locks:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpu_locks)
        return environment

    def poll(self, handle: Handle) -> Status:
        if self._is_waiting_for_gpus:
            self.start(handle)
            return Status("waiting", "another job on this machine has the GPUs")

        exit_code = None
        if self._process:
            exit_code = self._process.poll()
            if exit_code is None:
                return Status("running")
            self._close_pipe()  # This stops any rank that has outlived torchrun.
        if _is_locked(Path(handle["log"])):
            return Status("running")
        while self._gpu_locks:
            _, descriptor = self._gpu_locks.popitem()
            os.close(descriptor)
        if exit_code and exit_code < 0 and handle.get("is_direct"):
            return Status("ended", exit_code=exit_code, failure=ended_by_signal(0, -exit_code))
        return Status("ended", exit_code=exit_code)

    def collect(self, handle: Handle) -> None:
        """There is nothing to copy, because the ranks write directly into the job's folder."""

    def stop(self, handle: Handle) -> None:
        self._is_waiting_for_gpus = False
        self._close_pipe()
        if not self._process:  # Another process started the attempt, and may still hold the pipe.
            _signal_attempt(handle, signal.SIGTERM)
        requested_at = time.monotonic()
        while self.poll(handle).state != "ended":
            waited = time.monotonic() - requested_at
            if waited >= STOP_TIMEOUT_SECONDS:
                break
            if waited > _KILL_AFTER_SECONDS:
                _signal_attempt(handle, signal.SIGKILL)
            time.sleep(_STOP_POLL_SECONDS)

    def release(self, job: Job) -> None:
        """There is nothing to free, because an attempt's GPUs are unlocked when it ends."""

    def _close_pipe(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()


def _threads_per_rank(processes: int) -> str:
    """Without this setting, torchrun would give each of several ranks only one thread."""
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, cores() // processes))


def _is_locked(log: Path) -> bool:
    try:
        with log.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def _signal_attempt(handle: Handle, signal_number: int) -> None:
    for process in _attempt_processes(handle):
        with suppress(psutil.Error):
            process.send_signal(signal_number)


def _attempt_processes(handle: Handle) -> list[psutil.Process]:
    """The attempt's torchrun and ranks, with their children, each listed once."""
    pids = [handle.get("pid")]
    log = Path(handle["log"])
    if log.exists():
        events = parse_events(log.read_text(errors="replace"))
        pids += [event["pid"] for event in events if event["kind"] == "rank"]

    processes = []
    for pid in filter(None, pids):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if _runs_job(process, handle["job"]):  # The id may belong to another program by now.
                processes += [process, *process.children()]
    return list(dict.fromkeys(processes))


def _runs_job(process: psutil.Process, job: str) -> bool:
    module, argument = ["", "", *process.cmdline()][-2:]
    # A job runs the copy of model_zoo that it began with, whose names may differ.
    if not module.startswith("pixkiln.model_zoo."):
        return False
    # A standby's command names no job.
    return argument == job or Path(process.cwd()) == Path(job).resolve()
