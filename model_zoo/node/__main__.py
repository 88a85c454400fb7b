"""`python -m pixkiln.model_zoo.node OPTIONS -- TORCHRUN`: the watchdog, run in the job's folder.

It holds the parent pipe of a remote node's ranks, as the flow does for local ranks. It closes the
pipe, and so stops them, when it gets a signal, when another node is lost, or when the flow no
longer wants this attempt.
"""

import argparse
import math
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

from ..events import emit
from ..stopping import GRACE_SECONDS, PARENT_PIPE_VARIABLE, STOP_SIGNALS, STOPPED_STATUS
from . import infiniband, rendezvous
from .gpus import GpuQueue, errors_in_subprocess
from .rendezvous import Rendezvous, RendezvousTimeoutError

_WARNED_FILE = "warned"
"""Tells the Slurm script that Slurm's warning signal came, so that it requeues the job."""

_POLL_SECONDS = 0.25


class Watchdog:
    """The flow touches the `wanted` file as its heartbeat, and removes it to stop the node."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._deadline = math.inf
        self._last_heartbeat_time = time.monotonic()
        self._last_mtime = 0
        self._got_signal = False
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, self._on_signal)

    def start_time_limit(self) -> None:
        if self._options.max_hours:
            self._deadline = time.monotonic() + 3600 * self._options.max_hours

    def should_continue(self) -> bool:
        options = self._options
        now = time.monotonic()
        try:
            with Path(options.wanted).open("rb") as file:  # Opening it refreshes NFS's cache.
                mtime = os.fstat(file.fileno()).st_mtime_ns
        except OSError:
            return False
        # Look for a change, and not at the file's age: the file server's clock may be wrong.
        if mtime != self._last_mtime:
            self._last_mtime = mtime
            self._last_heartbeat_time = now
        silent_seconds = now - self._last_heartbeat_time
        if silent_seconds > options.reattach_seconds:
            message = f"No flow run has monitored the job for {silent_seconds:.0f} s, so it stops."
            emit("warning", message=message)
            return False
        if now > self._deadline:
            message = f"it reached max_hours = {options.max_hours:g}. Retry the run to resume it."
            emit_node_failure(options, message)
            return False
        return not self._got_signal

    def _on_signal(self, signal_number: int, _frame: object) -> None:
        self._got_signal = True
        if signal_number == signal.SIGUSR1:
            Path(_WARNED_FILE).touch()


def emit_node_failure(options: argparse.Namespace, message: str) -> None:
    name = options.names[options.node]
    emit("failure", node=name, message=message, traceback="", out_of_memory=False)


def main() -> int:
    options = _parse_options()
    watchdog = Watchdog(options)
    emit("began", node=options.node)
    try:
        peers = _meet_other_nodes(options, watchdog)
    except RendezvousTimeoutError as error:
        emit_node_failure(options, str(error))
        return 1
    except OSError as error:  # The port is probably in use. The next attempt uses another.
        emit("warning", message=f"The rendezvous on port {options.port} failed: {error}.")
        return 1
    if peers is None:
        return STOPPED_STATUS
    locks = _wait_for_gpus(options, watchdog, peers) if options.gpu_queue else {}
    if locks is None:
        return STOPPED_STATUS
    return _run_torchrun(options, watchdog, peers, locks)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    add = parser.add_argument
    add("--node", type=int, default=os.environ.get("SLURM_NODEID"), help="this node's index")
    add("--names", type=str.split, help="the names of all nodes, separated by spaces")
    add("--first", help="the address of the first node")
    add("--neighbour", help="another address on the nodes' network; by default the last name")
    add("--port", type=int, help="the port of the rendezvous on the first node")
    add("--token", help="identifies this attempt's nodes at the rendezvous")
    add("--wanted", help="the file that the flow touches as its heartbeat")
    add("--processes", type=int, help="the number of ranks on this node")
    add("--start-seconds", type=float, help="how long to wait for the other nodes")
    add("--reattach-seconds", type=float, help="how long to continue without a heartbeat")
    add("--max-hours", type=float, help="the time limit of this attempt")
    add("--gpu-queue", type=Path, help="lock GPUs first, and make this file while waiting for them")
    add("--infiniband", action="store_true", help="limit NCCL to the InfiniBand ports")
    add("command", nargs="+", help="the torchrun command")
    return parser.parse_args()


def _meet_other_nodes(options: argparse.Namespace, watchdog: Watchdog) -> Rendezvous | None:
    """Return None if the attempt was stopped first."""
    if len(options.names) == 1:
        return Rendezvous(environment={}, connections=[])
    settings = rendezvous.Settings(
        port=options.port,
        token=options.token,
        timeout_seconds=options.start_seconds,
        should_continue=watchdog.should_continue,
    )
    # A Slurm site may hide its nodes' addresses. srun runs on the first node.
    first_address = options.first or os.environ["SLURM_LAUNCH_NODE_IPADDR"]
    if options.node:
        return rendezvous.join(options.node, first_address, settings)
    address = rendezvous.listening_address(first_address, options.neighbour or options.names[-1])
    return rendezvous.host(options.names, address, settings)


def _wait_for_gpus(
    options: argparse.Namespace, watchdog: Watchdog, peers: Rendezvous
) -> dict[str, int] | None:
    """The locks on this node's GPUs, or None if the attempt was stopped first."""
    try:
        gpus = [uuid for uuid, error in errors_in_subprocess({}).items() if not error]
    except RuntimeError:  # The ranks report why CUDA cannot start.
        gpus = []
    count = min(options.processes, len(gpus))  # The ranks report it if there are too few.
    queue = GpuQueue(options.node, peers.connections, watchdog.should_continue)
    locks = queue.acquire(gpus, count, options.gpu_queue)
    if locks is not None and queue.has_waited:  # The wait does not count as use of the node.
        emit("began", node=options.node)
    return locks


def _run_torchrun(
    options: argparse.Namespace, watchdog: Watchdog, peers: Rendezvous, locks: dict[str, int]
) -> int:
    """Run torchrun until it exits or has to stop, and return its exit status as a shell would."""
    nccl_variables = (
        infiniband.nccl_variables(infiniband.rdma_ports()) if options.infiniband else {}
    )
    environment = {
        "OMP_NUM_THREADS": str(_threads_per_rank(options.processes)),
        **peers.environment,
        **nccl_variables,
        **os.environ,
        PARENT_PIPE_VARIABLE: "1",
    }
    if locks:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(locks)
    watchdog.start_time_limit()
    torchrun = subprocess.Popen(
        options.command,
        env=environment,
        stdin=subprocess.PIPE,
        pass_fds=list(locks.values()),
        # Slurm's warning signal may reach every process, and it would kill torchrun.
        preexec_fn=lambda: signal.signal(signal.SIGUSR1, signal.SIG_IGN),
    )
    while torchrun.poll() is None and watchdog.should_continue():
        # The nodes send nothing more, so a connection is readable only once it is closed.
        closed, _, _ = select.select(peers.connections, [], [], _POLL_SECONDS)
        if closed:
            break
    for connection in peers.connections:
        connection.close()
    try:
        torchrun.communicate(timeout=GRACE_SECONDS + 1)  # This closes the parent pipe.
    except subprocess.TimeoutExpired:
        torchrun.kill()
    status = torchrun.wait()
    return status if status >= 0 else 128 - status  # A negative status is a signal's number.


def _threads_per_rank(processes: int) -> int:
    visible_cores = len(os.sched_getaffinity(0))
    # Not every Slurm cluster binds a task to the cores that it was granted.
    granted_cores = int(os.getenv("SLURM_CPUS_PER_TASK", visible_cores))
    return max(1, min(visible_cores, granted_cores) // processes)


if __name__ == "__main__":
    sys.exit(main())
