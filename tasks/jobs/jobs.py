"""A job's folder, its lock, and its record, which may be damaged.

A job is the training of one model. Each start of its ranks is an attempt, with a log of its own.
"""

import fcntl
import json
import logging
import time
import uuid
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

from pydantic import TypeAdapter

from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.card import check_version
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.runtime.home import home

Record = TypeVar("Record")

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RECORD_FILE = "record.json"

JobLock = IO[bytes]
"""An open lock file. Closing it unlocks the job."""


class DamagedRecordError(InputError):
    """A record's file exists, but is empty, unreadable or not a record."""


def read_record(path: Path, record_type: type[Record], max_version: int, advice: str) -> Record:
    """`advice` ends the message for a damaged file. A missing file raises what `open` raises."""
    try:
        stored = json.loads(path.read_bytes())
        check_version(f"record, {path},", stored.pop("format_version"), max_version)
        _move_handle_here(stored.get("handle"))
        record: Record = _validator(record_type).validate_python(stored)  # type: ignore[arg-type]
    except (FileNotFoundError, NotADirectoryError, InputError):
        raise
    except OSError as error:
        raise DamagedRecordError(f"Cannot read {path} ({error.strerror}). {advice}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedRecordError(f"{path} is damaged. {advice}") from None
    return record


def _move_handle_here(handle: dict[str, Any] | None) -> None:
    """The home may have been moved or copied since the handle was stored."""
    if not handle or "job" not in handle or Path(handle["job"]).parent.name != "jobs":
        return
    before = Path(handle["job"])
    now = home() / "jobs" / before.name
    if before.resolve() != now.resolve():
        handle["job"] = str(now)
        handle["log"] = str(now / Path(handle["log"]).name)


@cache
def _validator(record_type: type) -> TypeAdapter[Any]:
    return TypeAdapter(record_type)


@dataclass(kw_only=True)
class JobRecord:
    """The content of `record.json`. The field names are its keys."""

    settings: dict[str, Any]
    """Everything that decides the weights. A job is resumed only with equal settings."""
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Unlike the job's id, this is never used twice."""
    created: float = field(default_factory=time.time)
    state: Literal["running", "stopped", "failed", "done"] = "running"
    target: dict[str, Any] = field(default_factory=lambda: {"kind": "local"})
    """A copy of the target's settings, so that the job is found even if pixkiln.toml changes."""
    flow_run_ids: list[str] = field(default_factory=list)
    claims: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By flow run: its `run_count` and `parameters_digest` when it last claimed this job.

    Release 0.1 stored none.
    """
    mlflow_run_id: str | None = None
    mlflow_open: bool = False
    """Whether the MLflow run still has to be closed."""
    attempts: int = 0
    handle: dict[str, Any] | None = None
    """The launcher's handle of the newest attempt, until that attempt has been collected."""
    waiting: str = ""
    """Why the newest attempt was waiting when it was last polled. Empty if it was not."""
    held: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each attempt's resources: the kind of target, the nodes, and a node's GPUs and price."""
    batch_splits: int = 1
    """The factor on gradient accumulation. It doubles whenever the ranks run out of memory."""
    label_batch: int = 0
    """The number of the newest batch in the model's label store that the job's data has."""


class Job:
    """One training job on this worker."""

    def __init__(self, job_id: str, record: JobRecord, folder: Path | None = None) -> None:
        self.id = job_id
        self.record = record
        self.folder = folder or jobs_folder() / job_id

    @property
    def most_nodes(self) -> int | None:
        """The largest number of nodes that an attempt had, if any recorded it."""
        return max((held["nodes"] for held in self.record.held.values()), default=None)

    def save(self) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(self.record)}
        write_json(self.folder / _RECORD_FILE, stored)

    def log(self, attempt: int | None = None) -> Path:
        """The path of an attempt's log, by default the newest. Attempts are numbered from 1."""
        return self.folder / f"attempt-{attempt or self.record.attempts}.log"


def jobs_folder() -> Path:
    return home() / "jobs"


def read_job(job_id: str) -> Job | None:
    """Returns None if there is no such job. Raises InputError if its record cannot be used."""
    folder = jobs_folder() / job_id
    advice = f"Job {job_id} cannot be resumed or shown. Delete its folder, or run it with fresh."
    try:
        return Job(job_id, read_record(folder / _RECORD_FILE, JobRecord, FORMAT_VERSION, advice))
    except (FileNotFoundError, NotADirectoryError):
        return None


def all_jobs() -> list[Job]:
    """This worker's jobs, newest first. One whose record cannot be used is left out."""
    jobs = []
    for folder in jobs_folder().glob("[!.]*"):
        try:
            job = read_job(folder.name)
        except InputError as error:
            _warn_once(str(error))
            continue
        if job:
            jobs.append(job)
    return sorted(jobs, key=lambda job: job.record.created, reverse=True)


@cache
def _warn_once(message: str) -> None:
    """One command lists the jobs several times."""
    log.warning(message)


def try_lock_job(job_id: str) -> JobLock | None:
    """Returns None if another process holds the lock."""
    locks_folder = home() / "locks"
    locks_folder.mkdir(parents=True, exist_ok=True)
    file = (locks_folder / f"job-{job_id}.lock").open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
