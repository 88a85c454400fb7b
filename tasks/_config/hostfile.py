"""Reading a hostfile in DeepSpeed's format: one `HOST slots=N` on each line."""

import re
from pathlib import Path

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.documents import validate_model
from pixkiln.tasks._config.targets.hosts import Host
from pixkiln.tasks._system.text import read_text

_HOST_LINE = re.compile(r"(?P<login>\S+)(?:\s+slots\s*=\s*(?P<slots>[1-9]\d{0,3}))?")


def read_hostfile(path: Path) -> tuple[list[Host], int | None]:
    """The hosts, and their smallest number of slots. That is None if no line gives slots."""
    hosts = []
    slots = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        text = line.partition("#")[0].strip()
        if not text:
            continue
        match = _HOST_LINE.fullmatch(text)
        if not match:
            raise InputError(f'{path}, line {number} is not "HOST slots=N".')
        hosts.append(validate_model(Host, {"login": match["login"]}, f"{path}, line {number}: "))
        if match["slots"]:
            slots.append(int(match["slots"]))
    if not hosts:
        raise InputError(f"{path} names no host.")
    return hosts, min(slots, default=None)
