"""DeepSpeed's hostfile."""

import re
from pathlib import Path

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.documents import validate_model
from pixkiln.tasks._config.targets.hosts import Host
from pixkiln.tasks._system.text import read_text


def read_hostfile(path: Path) -> tuple[list[Host], int | None]:
    """Its hosts, and the fewest slots that any has."""
    hosts, slots = [], []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if text := line.partition("#")[0].strip():
            if not (found := re.fullmatch(r"(\S+)(?:\s+slots\s*=\s*([1-9]\d{0,3}))?", text)):
                raise InputError(f'{path}, line {number} is not "HOST slots=N".')
            hosts.append(validate_model(Host, {"login": found[1]}, f"{path}, line {number}: "))
            slots += [int(found[2])] if found[2] else []
    if not hosts:
        raise InputError(f"{path} names no host.")
    return hosts, min(slots, default=None)
