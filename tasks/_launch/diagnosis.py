"""Why an attempt ended without a model."""

import re
import signal
from dataclasses import dataclass
from typing import Literal

from pixkiln.model_zoo._events import Event, parse, strip_control_characters

# What the other ranks report when one of them is gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|DistNetworkError|DistStoreError|gloo/transport"
    r"|remote process exited|Failed to recv",
    re.I,
)
# NCCL raises nothing then: its watchdog aborts the rank.
_NCCL_GAVE_UP = re.compile(r"Watchdog caught collective|ncclRemoteError|remote process exited")
_SIGNALLED = re.compile(r"rank\s+: (\d{1,6}) \(local_rank: \d+\)\s+exitcode\s+: -(\d{1,3})")
_BEFORE_TORCHRUN = ("began", "fetched")
_SIGNALS = {int(known): known.name for known in signal.Signals}
_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP}


@dataclass(frozen=True)
class Failure:
    kind: Literal["preempted", "out_of_memory", "error"]
    message: str


def _who(failure: Event) -> str:
    return f"Node {failure['node']}" if "node" in failure else f"Rank {failure.get('rank')}"


def diagnose(log: str, exit_code: int | None) -> Failure:
    events = [e for e in map(parse, log.splitlines()) if e and e["kind"] not in _BEFORE_TORCHRUN]
    failures = [event for event in events if event["kind"] == "failure"]
    if first := next(
        (f for f in failures if "node" in f or not _LOST_PEER.search(f["message"])), None
    ):
        message = f"{_who(first)} failed: {first['message']}\n{first['traceback']}".strip()
        return Failure("out_of_memory" if first["out_of_memory"] else "error", message)
    # torchrun ends the survivors with SIGTERM, so any other signal is the cause.
    signalled = sorted(_SIGNALLED.findall(log), key=lambda found: int(found[1]) == signal.SIGTERM)
    if _NCCL_GAVE_UP.search(log):
        signalled = [found for found in signalled if int(found[1]) != signal.SIGABRT]
    if signalled:
        rank, number = signalled[0][0], int(signalled[0][1])
        message = f"Rank {rank} was ended by {_SIGNALS.get(number, number)}."
        if number == signal.SIGKILL:
            message += " If nobody sent that, the machine ran out of memory: raise accumulation."
        return Failure("preempted" if number in _FROM_OUTSIDE else "error", message)
    if stopped := [event for event in events if event["kind"] == "stopped"]:
        return Failure("preempted", f"The job was told to stop at step {stopped[-1]['step']}.")
    if exit_code is not None and exit_code < 0:
        return Failure(
            "preempted", f"torchrun was ended by {_SIGNALS.get(-exit_code, -exit_code)}."
        )
    if failures:
        return Failure("preempted", f"{_who(failures[0])}: {failures[0]['message']}")
    if exit_code is None or events or "SignalException" in log:
        return Failure("preempted", "The job was interrupted.")
    return Failure(
        "error",
        f"torchrun ended with status {exit_code}:\n{strip_control_characters(log[-3000:]).strip()}",
    )
