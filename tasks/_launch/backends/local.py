"""torchrun on this machine. The ranks checkpoint and end when their flow does."""

import fcntl
import os
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import psutil

from pixkiln.model_zoo import _events
from pixkiln.model_zoo._errors import InputError
from pixkiln.model_zoo._trainer.stopping import GRACE_SECONDS, PARENT_PIPE_VARIABLE
from pixkiln.tasks._config.targets.base import LocalTarget
from pixkiln.tasks._launch import gpus
from pixkiln.tasks._launch.command import CODE_FILE, TRAINER, torchrun
from pixkiln.tasks._launch.jobs import Job
from pixkiln.tasks._launch.launcher import Handle, Launcher, ResourceRequest, Status
from pixkiln.tasks._system.cores import cores


class LocalLauncher(Launcher):
    is_remote = False

    def __init__(self, target: LocalTarget) -> None:
        self._target = target
        self._torchrun: subprocess.Popen[bytes] | None = None
        self._waiting = False
        self._reserved: dict[str, int] = {}

    @cached_property
    def _gpus(self) -> list[str]:
        return gpus.visible_gpus(self._target.env)

    @cached_property
    def gpus(self) -> int:
        return len(self._gpus)

    def count_nodes(self, asked: int | None) -> int:
        if (asked or 1) > 1:
            raise InputError(f"nodes is {asked}, but a local target is one machine. Set target.")
        return 1

    def plan(self, job: Job, shape: ResourceRequest) -> Handle:
        if missing := [name for name in shape.packages if not find_spec(name)]:
            raise InputError(f"This job needs {missing[0]}. Run: pip install {missing[0]}")
        processes = shape.ranks_per_node(self._target, self.gpus)
        command = torchrun(sys.executable, str(job.folder), processes)
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores() // processes))
        return {
            "job": str(job.folder),
            "log": str(job.log()),
            "nodes": 1,
            "gpus": min(processes, self.gpus),
            "processes": processes,
            "command": command,
            "shown": f"On this machine, with {threads} thread(s) a rank:\n{shlex.join(command)}",
            "threads": threads,  # torchrun would give each of several ranks one thread.
        }

    def start(self, handle: Handle) -> None:
        reserved = gpus.reserve(self._gpus, handle["gpus"])
        self._waiting = reserved is None
        if reserved is None:
            return
        self._reserved = reserved
        code = [str(Path(handle["job"]) / CODE_FILE), os.environ.get("PYTHONPATH", "")]
        environment = {
            **os.environ,
            "OMP_NUM_THREADS": handle["threads"],
            **self._target.env,
            "PYTHONPATH": os.pathsep.join(filter(None, code)),
            PARENT_PIPE_VARIABLE: "1",
            **({"CUDA_VISIBLE_DEVICES": ",".join(reserved)} if reserved else {}),
        }
        with Path(handle["log"]).open("ab") as log:
            # torchrun and the ranks inherit this lock with their output. It is free again when
            # the last of them is gone, however it went.
            fcntl.flock(log, fcntl.LOCK_EX)
            _events.emit("began", log.fileno(), node=0)
            self._torchrun = subprocess.Popen(
                handle["command"],
                cwd=handle["job"],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=list(reserved.values()),
                start_new_session=True,
            )
        handle["pid"] = self._torchrun.pid

    def poll(self, handle: Handle) -> Status:
        if self._waiting:
            self.start(handle)
            return Status("waiting", "another job on this machine has the GPUs")
        exit_code = self._torchrun.poll() if self._torchrun else None
        if _in_use(Path(handle["log"])) or (self._torchrun and exit_code is None):
            if exit_code is not None:
                self._cut_lifeline()
            return Status("running")
        self._cut_lifeline()
        while self._reserved:
            os.close(self._reserved.popitem()[1])
        return Status("ended", exit_code=exit_code)

    def collect(self, handle: Handle) -> None:
        """The ranks wrote straight into the job's folder."""

    def stop(self, handle: Handle) -> None:
        self._waiting = False
        self._cut_lifeline()
        if not self._torchrun:  # Started by another process, which may still hold the lifeline.
            for process in _processes(handle):
                with suppress(psutil.Error):
                    process.terminate()
        deadline = time.monotonic() + GRACE_SECONDS + 1
        while self.poll(handle).state != "ended" and time.monotonic() < deadline + 3:
            for process in _processes(handle) if time.monotonic() > deadline else ():
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.05)

    def release(self, job: Job) -> None:
        """An attempt's GPUs are free once it has ended."""

    def _cut_lifeline(self) -> None:
        if self._torchrun and self._torchrun.stdin:
            self._torchrun.stdin.close()


def _in_use(log: Path) -> bool:
    try:
        with log.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def _processes(handle: Handle) -> list[psutil.Process]:
    """The attempt's torchrun and ranks. An id that now belongs to another program is left alone."""
    log = Path(handle["log"])
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    pids = {e["pid"] for e in map(_events.parse, lines) if e and e["kind"] == "rank"}
    found = []
    for pid in filter(None, (handle.get("pid"), *pids)):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.cmdline()[-2:] == [TRAINER, handle["job"]]:
                found += [process, *process.children()]
    return list(dict.fromkeys(found))
