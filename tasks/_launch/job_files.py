"""The files that a job needs on a node, each with a digest of its content."""

import hashlib
import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pixkiln.model_zoo._card import SEEN_FILE
from pixkiln.model_zoo._job import JOB_FILE, OPTIONAL_INPUTS, START_FOLDER, TRAIN_ROWS, VAL_ROWS
from pixkiln.tasks._launch.command import CODE_FILE
from pixkiln.tasks._storage.store import describe_file


@dataclass(frozen=True)
class JobFile:
    name: str
    """Its path in the job's folder on the node."""
    path: Path
    size: int
    digest: str


def job_files(folder: Path) -> tuple[list[JobFile], str]:
    """Returns the files, and the text of a `job.json` that has the packs' names on the node."""
    spec = json.loads((folder / JOB_FILE).read_bytes())
    paths = {name: folder / name for name in (CODE_FILE, TRAIN_ROWS, VAL_ROWS, SEEN_FILE)}
    paths.update({name: folder / name for name in OPTIONAL_INPUTS if (folder / name).exists()})
    for path in sorted(folder.glob(f"{START_FOLDER}/*")):
        paths[f"{START_FOLDER}/{path.name}"] = path
    packs = {f"pack-{number}": folder / pack for number, pack in enumerate(spec["packs"])}
    paths.update(packs)

    files = []
    for name, path in paths.items():
        metadata = describe_file(str(path), name)
        files.append(JobFile(name, path, metadata.size, _digest(path, metadata.stamp)))
    spec["packs"] = list(packs)
    return files, json.dumps(spec, indent=1) + "\n"


@lru_cache(4096)
def _digest(path: Path, _stamp: str) -> str:
    """`_stamp` is part of the cache key, so that a file that has changed is read again."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
