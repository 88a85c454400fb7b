"""A job's folder and record, and its lock."""

import fcntl
import json
import time
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

from pixkiln.model_zoo._atomic import write_json
from pixkiln.model_zoo._card import check_version
from pixkiln.tasks._system.home import home

FORMAT_VERSION = 1
_RECORD_FILE = "record.json"


@dataclass(kw_only=True)
class JobRecord:
    settings: dict[str, Any]
    """All that decides the weights. A job is resumed only with the same."""
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Unlike the id, this is never used twice."""
    created: float = field(default_factory=time.time)
    state: Literal["running", "stopped", "failed", "done"] = "running"
    target: dict[str, Any] = field(default_factory=lambda: {"kind": "local"})
    """Its settings as they were, which find the job again whatever pixkiln.toml says by then."""
    flow_run_ids: list[str] = field(default_factory=list)
    mlflow_run_id: str | None = None
    mlflow_open: bool = False
    attempts: int = 0
    handle: dict[str, Any] | None = None
    waiting: str = ""
    """Why the newest attempt was last seen waiting."""
    held: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By attempt: its kind of target, its nodes, and each one's GPUs and price."""
    batch_splits: int = 1


class Job:
    """One training job on this worker."""

    def __init__(self, job_id: str, record: JobRecord, folder: Path | None = None) -> None:
        self.id, self.record, self.folder = job_id, record, folder or jobs_folder() / job_id

    def save(self) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(self.record)}
        write_json(self.folder / _RECORD_FILE, stored)

    def log(self, attempt: int | None = None) -> Path:
        """By default the newest attempt's."""
        return self.folder / f"attempt-{attempt or self.record.attempts}.log"


def jobs_folder() -> Path:
    return home() / "jobs"


def read_job(job_id: str) -> Job | None:
    try:
        stored = json.loads((jobs_folder() / job_id / _RECORD_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    check_version("job", stored.pop("format_version"), FORMAT_VERSION)
    return Job(job_id, JobRecord(**stored))


def all_jobs() -> list[Job]:
    """Newest first."""
    jobs = filter(None, (read_job(folder.name) for folder in jobs_folder().glob("[!.]*")))
    return sorted(jobs, key=lambda job: -job.record.created)


def try_lock_job(job_id: str) -> IO[bytes] | None:
    """An open file whose closing frees the job, or None if another process has the job."""
    (home() / "locks").mkdir(parents=True, exist_ok=True)
    file = (home() / "locks" / f"job-{job_id}.lock").open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
