"""torchrun on hosts that are reached by SSH. The job does not depend on the connection."""

import shlex
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import cached_property
from typing import TypeVar

from pixkiln.model_zoo._errors import InputError
from pixkiln.model_zoo._trainer.stopping import GRACE_SECONDS
from pixkiln.tasks._config.targets.hosts import SshTarget
from pixkiln.tasks._launch.backends.common import scripts
from pixkiln.tasks._launch.backends.common.remote import (
    RemoteJob,
    Sight,
    remote_handle,
    with_retries,
)
from pixkiln.tasks._launch.backends.common.shell import Shell, UnreachableError
from pixkiln.tasks._launch.jobs import Job
from pixkiln.tasks._launch.launcher import Handle, Launcher, ResourceRequest, Status

A = TypeVar("A")
B = TypeVar("B")
_POLL_SECONDS = 1.0
_COUNT_GPUS = "import torch; print(); print(torch.cuda.device_count())"


def _on_each(work: Callable[[A], B], items: Iterable[A]) -> list[B]:
    with ThreadPoolExecutor(32) as pool:
        futures = [pool.submit(copy_context().run, work, item) for item in items]
    return [future.result() for future in futures]


class SshLauncher(Launcher):
    def __init__(self, target: SshTarget) -> None:
        self._target, self._hosts = target, target.hosts
        logins = [host.login for host in self._hosts]
        if twice := [login for login in logins if logins.count(login) > 1]:
            raise InputError(f"The target's hosts name {twice[0]} twice.")
        self._shells: dict[str, Shell] = {}
        self._attempts: dict[str, list[RemoteJob]] = {}
        self._status, self._polled, self._answered = Status("running"), 0.0, time.monotonic()

    def _shell(self, login: str) -> Shell:
        return self._shells.setdefault(login, Shell(login, self._target.ssh_options))

    def _ask(self, login: str, script: str) -> bytes:
        return with_retries(lambda: self._shell(login).run(script), self._target.start_seconds)

    @cached_property
    def gpus(self) -> int:
        if self._target.gpus is not None:
            return self._target.gpus
        script = f"{scripts.python_check(self._target, ['torch'])} && "
        script += scripts.in_python(self._target, _COUNT_GPUS)
        return int(self._ask(self._hosts[0].login, script).split()[-1])

    def count_nodes(self, asked: int | None) -> int:
        if asked and asked > len(self._hosts):
            raise InputError(f"nodes is {asked}, but the target has {len(self._hosts)} host(s).")
        return asked or len(self._hosts)

    def plan(self, job: Job, shape: ResourceRequest) -> Handle:
        target, attempt = self._target, job.record.attempts
        hosts = self._hosts[: self.count_nodes(shape.nodes)]
        processes = shape.ranks_per_node(target, self.gpus)
        logins = [host.login for host in hosts]
        first = hosts[0].address or self._shell(logins[0]).settings["hostname"]
        more = shlex.join([f"--names={' '.join(logins)}", f"--first={first}"])
        more += f' --node="$node" --max-hours={target.max_hours:g}'
        command = scripts.node_command(target, job, len(hosts), processes, more)
        script = "\n".join([*scripts.opening(target, attempt), command, ""])
        handle = remote_handle(target, job, shape, script)
        where = f"On {', '.join(logins)}, in {target.folder}/jobs/{handle['name']}"
        shown = f"{where}, run-{attempt}.sh FOLDER NODE:\n{script}"
        return handle | {"hosts": logins, "nodes": len(hosts), "gpus": self.gpus, "shown": shown}

    def _jobs(self, handle: Handle) -> list[RemoteJob]:
        if handle["log"] not in self._attempts:
            shells = map(self._shell, handle["hosts"])
            self._attempts[handle["log"]] = [RemoteJob(s, handle, n) for n, s in enumerate(shells)]
        return self._attempts[handle["log"]]

    def start(self, handle: Handle) -> None:
        jobs, seconds, attempt = self._jobs(handle), self._target.start_seconds, handle["attempt"]
        check = scripts.python_check(self._target, handle["packages"])
        _on_each(lambda login: self._ask(login, check), handle["hosts"])
        _on_each(lambda job: with_retries(job.send, seconds), jobs)

        def begin(number: int) -> None:
            # The job inherits the log's lock, which is free again when its last process is gone.
            # Earlier attempts that were out of reach are waited for, and a repeat starts nothing.
            script = (
                f"[ -e began-{attempt} ] && exit; "
                'for log in attempt-*.log; do [ ! -e "$log" ] || flock -w 25 "$log" true; done; '
                f"exec 9>>attempt-{attempt}.log && flock 9 && touch began-{attempt} && "
                f'setsid -f bash -l "$PWD/run-{attempt}.sh" "$PWD" {number} </dev/null >&9 2>&9'
            )
            with_retries(lambda: jobs[number].run(script), seconds)

        _on_each(begin, range(len(jobs)))
        self._polled, self._answered = 0.0, time.monotonic()

    def poll(self, handle: Handle) -> Status:
        if time.monotonic() - self._polled >= _POLL_SECONDS:
            self._status, self._polled = self._look(handle), time.monotonic()
        return self._status

    def _look(self, handle: Handle) -> Status:
        def look(job: RemoteJob) -> Sight | str:
            try:
                return job.look(f"flock -ns attempt-{handle['attempt']}.log true || echo running")
            except UnreachableError as error:
                return str(error)

        found = _on_each(look, jobs := self._jobs(handle))
        sights = [sight for sight in found if isinstance(sight, Sight)]
        ended = [sight for sight in sights if not sight.answer]
        if len(sights) == len(found):
            self._answered = time.monotonic()
        if ended and len(ended) == len(sights):
            codes = [sight.exit_code for sight in ended]
            return Status("ended", exit_code=next(filter(None, codes), codes[0]))
        if ended:  # The others may still be waiting for it.
            _on_each(_unwant, jobs)
        if isinstance(found[0], Sight):
            return Status("running")
        is_over = time.monotonic() - self._answered > self._target.reattach_seconds + GRACE_SECONDS
        return Status("ended") if is_over else Status("waiting", found[0])

    def collect(self, handle: Handle) -> None:
        jobs = self._jobs(handle)
        if with_retries(jobs[0].collect, self._target.start_seconds):
            _on_each(RemoteJob.remove, jobs)

    def stop(self, handle: Handle) -> None:
        _on_each(_unwant, self._jobs(handle))
        deadline = time.monotonic() + GRACE_SECONDS + 4
        while self._look(handle).state == "running" and time.monotonic() < deadline:
            time.sleep(0.3)
        self._polled = 0.0

    def release(self, job: Job) -> None:
        """The hosts are the site's own."""


def _unwant(job: RemoteJob) -> None:
    with suppress(UnreachableError):  # It then stops by itself, after reattach_seconds.
        job.unwant()
