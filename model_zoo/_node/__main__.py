"""`python -m pixkiln.model_zoo._node OPTIONS -- TORCHRUN`, in the job's folder.

It does for remote ranks what the flow does for local ones: it holds their lifeline. It lets go
when it is signalled, when another node is lost, or when the flow no longer wants the attempt.
"""

import argparse
import os
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from .._events import emit
from .._trainer.stopping import GRACE_SECONDS, PARENT_PIPE_VARIABLE, STOPPED_STATUS
from .roll_call import AbsentError, Meeting, answer, call

WARNED_FILE = "warned"


class Leash:
    """The flow touches the `wanted` file while it follows the attempt, and removes it to stop."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._stamp, self._signalled = options, 0, False
        self._began = self._heard = time.monotonic()
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _: object) -> None:
        self._signalled = True
        if number == signal.SIGUSR1:
            Path(WARNED_FILE).touch()

    def holds(self) -> bool:
        options, now = self._options, time.monotonic()
        try:
            with Path(options.wanted).open("rb") as file:  # Opening refreshes NFS's cache.
                stamp = os.fstat(file.fileno()).st_mtime_ns
        except OSError:
            return False
        if stamp != self._stamp:  # Not its age: the file server's clock may be off.
            self._stamp, self._heard = stamp, now
        if now - self._heard > options.reattach_seconds:
            emit("warning", message=f"No flow has followed the job for {now - self._heard:.0f} s.")
            return False
        if options.max_hours and now - self._began > 3600 * options.max_hours:
            fail(options, f"it reached max_hours = {options.max_hours:g}. Retry resumes it.")
            return False
        return not self._signalled


def fail(options: argparse.Namespace, message: str) -> None:
    node = options.names[options.node]
    emit("failure", node=node, message=message, traceback="", out_of_memory=False)


def meet(options: argparse.Namespace, leash: Leash) -> Meeting | None:
    if len(options.names) == 1:
        return Meeting({}, [])
    terms = options.port, options.token, options.start_seconds, leash.holds
    if options.node:
        return answer(options.node, options.first, *terms)
    return call(options.names, *terms)


def watch(options: argparse.Namespace, leash: Leash, meeting: Meeting) -> int:
    cores = len(os.sched_getaffinity(0))  # Not every Slurm binds a task to the cores it was given.
    threads = max(1, min(cores, int(os.getenv("SLURM_CPUS_PER_TASK", cores))) // options.processes)
    torchrun = subprocess.Popen(
        options.command,
        env={"OMP_NUM_THREADS": str(threads), **meeting.variables, **os.environ}
        | {PARENT_PIPE_VARIABLE: "1"},
        stdin=subprocess.PIPE,
        # Slurm's warning may reach every process, and torchrun would die of it.
        preexec_fn=lambda: signal.signal(signal.SIGUSR1, signal.SIG_IGN),
    )
    links: list[socket.socket] = meeting.links  # Nothing more is sent, so readable means closed.
    while torchrun.poll() is None and leash.holds() and not select.select(links, [], [], 0.25)[0]:
        pass
    for link in links:
        link.close()
    try:
        torchrun.communicate(timeout=GRACE_SECONDS + 1)
    except subprocess.TimeoutExpired:
        torchrun.kill()
    status = torchrun.wait()
    return status if status >= 0 else 128 - status


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--node", type=int, default=os.environ.get("SLURM_NODEID"))
    parser.add_argument("--names", type=str.split)
    for name in ("first", "token", "wanted"):
        parser.add_argument(f"--{name}")
    for name in ("port", "processes"):
        parser.add_argument(f"--{name}", type=int)
    for name in ("start-seconds", "reattach-seconds", "max-hours"):
        parser.add_argument(f"--{name}", type=float)
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    leash = Leash(options)
    emit("began", node=options.node)
    try:
        meeting = meet(options, leash)
    except AbsentError as error:
        fail(options, str(error))
        return 1
    except OSError as error:  # Most likely a busy port. The next attempt has another.
        emit("warning", message=f"The nodes could not meet on port {options.port}: {error}.")
        return 1
    return watch(options, leash, meeting) if meeting else STOPPED_STATUS


if __name__ == "__main__":
    sys.exit(main())
