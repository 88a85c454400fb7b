"""The ranks' one channel to the flow: marked JSON lines on standard output."""

import json
import os
import re
import time
from contextlib import suppress
from typing import Any

_MARK = "@pixkiln "
Event = dict[str, Any]
_FIELDS: dict[str, dict[str, type]] = {
    "began": {"node": int},  # The job holds this node from now on.
    "fetched": {},  # A pod has one more of its files.
    "rank": {"rank": int, "pid": int},
    "start": {
        **dict.fromkeys(("step", "steps", "steps_per_epoch", "ranks", "micro_batch_size"), int),
        **dict.fromkeys(("device", "precision"), str),
    },
    "pulse": {},  # Progress, about once a second.
    "metrics": {"step": int, "values": dict},
    "checkpoint": {"step": int},
    "warning": {"message": str},
    "stopped": {"step": int},
    "failure": {"message": str, "traceback": str, "out_of_memory": bool},  # Of a rank or a node.
    "facts": {"node": int, "facts": dict},
    "done": {},
}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def emit(kind: str, descriptor: int = 1, /, **fields: Any) -> None:
    line = _MARK + json.dumps({"kind": kind, "time": time.time(), **fields}) + "\n"
    with suppress(OSError):  # A full disk must not stop the job through its log.
        os.write(descriptor, line.encode())  # One write, so that ranks' lines do not mix.


def strip_control_characters(text: str) -> str:
    """Without what would steer a terminal."""
    return _CONTROL.sub("", text)


def parse(line: str) -> Event | None:
    """None for any other line. A node may be a stranger's, so an event's form is checked."""
    _, mark, text = line.rpartition(_MARK)
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        if mark and _is_well_formed(event := json.loads(text)):
            return {
                k: strip_control_characters(v) if isinstance(v, str) else v
                for k, v in event.items()
            }
    return None


def _is_well_formed(event: Event) -> bool:
    values = event.get("values", {})
    return (
        all(isinstance(event[name], kind) for name, kind in _FIELDS[event["kind"]].items())
        and 0 <= event["time"] < 2**32
        and isinstance(step := event.get("step", 0), int)
        and 0 <= step < 2**40
        and min(event.get("steps", 1), event.get("steps_per_epoch", 1)) > 0
        and all(re.fullmatch(r"[a-z0-9_]{1,40}", name) for name in values)
        and all(isinstance(value, int | float) for value in values.values())
    )
