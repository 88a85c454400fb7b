"""An attempt's log: its events while it grows, and why it ended without a model."""

import re
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pixkiln.model_zoo.events import Event, parse, strip_control_characters

# These are the errors that the other ranks raise when one rank is gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|DistNetworkError|DistStoreError|gloo/transport"
    r"|remote process exited|Failed to recv",
    re.I,
)
# NCCL raises no error when a rank is gone. Its watchdog logs this and aborts the other ranks.
_NCCL_LOST_PEER = re.compile(r"Watchdog caught collective|ncclRemoteError|remote process exited")
# torchrun reports a rank that a signal ended like this. The groups are the rank and the signal.
_RANK_SIGNALLED = re.compile(r"rank\s+: (\d{1,6}) \(local_rank: \d+\)\s+exitcode\s+: -(\d{1,3})")
_EVENTS_BEFORE_TORCHRUN = ("began", "fetched")
_SIGNAL_NAMES = {int(member): member.name for member in signal.Signals}
_EXTERNAL_SIGNALS = {signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP}
_LOG_TAIL_CHARACTERS = 3000


def parse_events(text: str) -> list[Event]:
    """The events in a log's text. All other lines are skipped."""
    parsed = map(parse, text.splitlines())
    return [event for event in parsed if event]


class EventReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> list[Event]:
        """The events that were added since the last call. An incomplete line is left for later."""
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            added = file.read()
        complete_lines = added[: added.rfind(b"\n") + 1]
        self._offset += len(complete_lines)
        return parse_events(complete_lines.decode(errors="replace"))


@dataclass(frozen=True)
class Failure:
    """Why an attempt ended without a model."""

    kind: Literal["preempted", "out_of_memory", "error"]
    """The supervisor may retry the first two kinds. It never retries an error."""
    message: str


def diagnose(log: str, exit_code: int | None) -> Failure:
    """Try the possible causes in order, from the most specific to the least."""
    events = [event for event in parse_events(log) if event["kind"] not in _EVENTS_BEFORE_TORCHRUN]
    failure_events = [event for event in events if event["kind"] == "failure"]
    stop_events = [event for event in events if event["kind"] == "stopped"]

    root_cause = _reported_failure(failure_events) or _signalled_rank(log)
    if root_cause:
        return root_cause
    if stop_events:
        return Failure("preempted", f"The job was told to stop at step {stop_events[-1]['step']}.")
    if exit_code is not None and exit_code < 0:
        return Failure("preempted", f"torchrun was ended by {_signal_name(-exit_code)}.")
    if failure_events:  # Each of these says that a peer was lost.
        first = failure_events[0]
        return Failure("preempted", f"{_reporter(first)}: {first['message']}")
    if exit_code is None or events or "SignalException" in log:
        return Failure("preempted", "The job was interrupted.")
    log_tail = strip_control_characters(log[-_LOG_TAIL_CHARACTERS:]).strip()
    return Failure("error", f"The job ended with status {exit_code}:\n{log_tail}")


def _reported_failure(failure_events: list[Event]) -> Failure | None:
    """The first failure that is not just a rank's reaction to the loss of another rank."""
    for event in failure_events:
        is_from_rank = "node" not in event
        if is_from_rank and _LOST_PEER.search(event["message"]):
            continue
        message = f"{_reporter(event)} failed: {event['message']}\n{event['traceback']}".strip()
        return Failure("out_of_memory" if event["out_of_memory"] else "error", message)
    return None


def _signalled_rank(log: str) -> Failure | None:
    signalled = [(rank, int(number)) for rank, number in _RANK_SIGNALLED.findall(log)]
    if _NCCL_LOST_PEER.search(log):
        signalled = [(rank, number) for rank, number in signalled if number != signal.SIGABRT]
    if not signalled:
        return None

    # torchrun ends the surviving ranks with SIGTERM, so any other signal is the cause.
    causes = [(rank, number) for rank, number in signalled if number != signal.SIGTERM]
    rank, number = causes[0] if causes else signalled[0]
    return ended_by_signal(int(rank), number)


def ended_by_signal(rank: int, number: int) -> Failure:
    """A signal from outside is a preemption. Any other is a crash."""
    message = f"Rank {rank} was ended by {_signal_name(number)}."
    if number == signal.SIGKILL:
        message += " If nobody killed it, the machine ran out of memory: raise accumulation."
    return Failure("preempted" if number in _EXTERNAL_SIGNALS else "error", message)


def _reporter(event: Event) -> str:
    return f"Node {event['node']}" if "node" in event else f"Rank {event.get('rank')}"


def _signal_name(number: int) -> str:
    return _SIGNAL_NAMES.get(number, str(number))
