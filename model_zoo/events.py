"""Events from the ranks and nodes to the flow. Each is a marked line of JSON on standard output."""

import json
import os
import re
import time
from contextlib import suppress
from typing import Any

Event = dict[str, Any]

_PREFIX = "@pixkiln "
_REQUIRED_FIELDS: dict[str, dict[str, type]] = {
    "began": {"node": int},  # The job occupies this node from now on.
    "fetched": {},  # A pod has downloaded one more of its files.
    "rank": {"rank": int, "pid": int},
    "features": {"done": int, "total": int},  # Progress of the features, in images.
    "fitting": {"done": int, "total": int},  # Progress of a probe's head, in steps.
    "start": {
        "step": int,
        "steps": int,
        "steps_per_epoch": int,
        "ranks": int,
        "micro_batch_size": int,
        "device": str,
        "precision": str,
    },
    "pulse": {},  # The heartbeat, about once a second.
    "metrics": {"step": int, "values": dict},
    "checkpoint": {"step": int},
    "plan": {"steps": int},  # A time limit has changed the number of steps.
    "compiling": {},  # `compile = "auto"` has chosen to compile the steps.
    "note": {"message": str},
    "warning": {"message": str},
    "stopped": {"step": int},
    "failure": {"message": str, "traceback": str, "out_of_memory": bool},  # Of a rank or a node.
    "facts": {"node": int, "facts": dict},  # Of the machine, for `doctor` and `reproduce`.
    "done": {},
}
_MAX_TIME = 2**32
_MAX_STEP = 2**40
_MAX_IMAGES = 2**32
_METRIC_NAME = re.compile(r"[a-z0-9_]{1,40}")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def emit(kind: str, descriptor: int = 1, /, **fields: Any) -> None:
    """Write an event to a file descriptor, by default standard output."""
    line = _PREFIX + json.dumps({"kind": kind, "time": time.time(), **fields}) + "\n"
    with suppress(OSError):  # The job must not fail because the disk of its log is full.
        os.write(descriptor, line.encode())  # A single write, so that ranks' lines do not mix.


def strip_control_characters(text: str) -> str:
    """Remove the characters that a terminal would take as commands. Tabs and newlines stay."""
    return _CONTROL_CHARACTERS.sub("", text)


def parse(line: str) -> Event | None:
    """The event on this line, or None. It is validated, because a rented node is not trusted."""
    _, prefix, text = line.rpartition(_PREFIX)
    if not prefix:
        return None
    try:
        event: Event = json.loads(text)
        if not _is_valid(event):
            return None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    for name, value in event.items():
        if isinstance(value, str):
            event[name] = strip_control_characters(value)
    return event


def _is_valid(event: Event) -> bool:
    """For JSON that does not have the shape of an event, this may raise instead."""
    for name, field_type in _REQUIRED_FIELDS[event["kind"]].items():
        if not isinstance(event[name], field_type):
            return False
    for name, value in event.get("values", {}).items():
        if not _METRIC_NAME.fullmatch(name) or not isinstance(value, int | float):
            return False
    step = event.get("step", 0)
    is_step_valid = isinstance(step, int) and 0 <= step < _MAX_STEP
    is_time_valid: bool = 0 <= event["time"] < _MAX_TIME
    has_steps: bool = min(event.get("steps", 1), event.get("steps_per_epoch", 1)) > 0
    is_count_valid: bool = 0 <= event.get("done", 0) <= event.get("total", 0) < _MAX_IMAGES
    has_batch_size = isinstance(event.get("micro_batch_size", 0), int)
    return is_step_valid and is_time_valid and has_steps and is_count_valid and has_batch_size
