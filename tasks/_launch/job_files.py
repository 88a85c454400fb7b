"""The files that a job needs on a node, each named by its content."""

import hashlib
import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pixkiln.model_zoo._card import SEEN_FILE
from pixkiln.model_zoo._job import JOB_FILE, START_FOLDER, TRAIN_ROWS, VAL_ROWS
from pixkiln.tasks._launch.command import CODE_FILE
from pixkiln.tasks._storage.store import describe_file


@dataclass(frozen=True)
class JobFile:
    name: str
    """Its path in the job's folder on the node."""
    path: Path
    size: int
    digest: str


@lru_cache(4096)
def _digest(path: Path, _stamp: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def job_files(folder: Path) -> tuple[list[JobFile], str]:
    """The files, and the text of the node's `job.json`."""
    spec = json.loads((folder / JOB_FILE).read_bytes())
    packs = {f"pack-{number}": folder / pack for number, pack in enumerate(spec["packs"])}
    start = (f"{START_FOLDER}/{path.name}" for path in sorted(folder.glob(f"{START_FOLDER}/*")))
    own = {name: folder / name for name in (CODE_FILE, TRAIN_ROWS, VAL_ROWS, SEEN_FILE, *start)}
    items = []
    for name, path in (own | packs).items():
        file = describe_file(str(path), name)
        items.append(JobFile(name, path, file.size, _digest(path, file.stamp)))
    return items, json.dumps(spec | {"packs": list(packs)}, indent=1) + "\n"
