"""The ranks' one channel to the flow: marked JSON lines on standard output.

Kinds: `rank` (a process is up), `start`, `pulse` (progress, about once a second), `metrics`,
`checkpoint`, `warning`, `stopped`, `failure` (of a rank or a node), `facts` and `done`.
"""

import json
import os
import time
from contextlib import suppress
from typing import Any

_MARK = "@pixkiln "
Event = dict[str, Any]


def emit(kind: str, **fields: Any) -> None:
    line = _MARK + json.dumps({"kind": kind, "time": time.time(), **fields}) + "\n"
    with suppress(OSError):  # A full disk must not stop the job through its log.
        os.write(1, line.encode())  # One write, so that ranks' lines do not mix.


def parse(line: str) -> Event | None:
    _, mark, text = line.rpartition(_MARK)
    with suppress(ValueError):
        if mark and isinstance(event := json.loads(text), dict) and "kind" in event:
            return event
    return None
