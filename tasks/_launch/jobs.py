"""A job's folder and record, and the rule for which job a run takes."""

import fcntl
import json
import logging
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal

from pixkiln.model_zoo._atomic import write_json
from pixkiln.model_zoo._card import check_version
from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._home import home, lock
from pixkiln.tasks._targets import KINDS

if TYPE_CHECKING:
    from pixkiln.tasks._launch.launcher import Launcher

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
_RECORD_FILE = "record.json"


@dataclass(kw_only=True)
class Record:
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

    def __init__(self, job_id: str, record: Record, folder: Path | None = None) -> None:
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
    return Job(job_id, Record(**stored))


def all_jobs() -> list[Job]:
    """Newest first."""
    jobs = filter(None, (read_job(folder.name) for folder in jobs_folder().glob("[!.]*")))
    return sorted(jobs, key=lambda job: -job.record.created)


def try_lock(job_id: str) -> IO[bytes] | None:
    """An open file whose closing frees the job, or None if another process has the job."""
    (home() / "locks").mkdir(parents=True, exist_ok=True)
    file = (home() / "locks" / f"job-{job_id}.lock").open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


@contextmanager
def claim(
    settings: dict[str, Any], *, job_id: str | None, flow_run_id: str, fresh: bool
) -> Iterator[Job]:
    """Lock this run's job: the named one, its own from before, an unfinished twin, or a new one."""
    settings = json.loads(json.dumps(settings))
    with lock("jobs"):
        chosen, held = _choose(settings, job_id, flow_run_id, fresh)
        if held:
            job = _open(chosen, held, settings, flow_run_id, fresh)
    if not held:
        held = _wait_for(chosen)
        job = _open(chosen, held, settings, flow_run_id, fresh=False)
    with held:
        yield job


def _choose(
    settings: dict[str, Any], job_id: str | None, flow_run_id: str, fresh: bool
) -> tuple[str, IO[bytes] | None]:
    jobs = [] if job_id else all_jobs()
    job_id = job_id or next((j.id for j in jobs if flow_run_id in j.record.flow_run_ids), None)
    if job_id:
        return job_id, try_lock(job_id)
    for job in [] if fresh else jobs:
        twin = job.record.state != "done" and job.record.settings == settings
        if twin and (held := try_lock(job.id)):
            log.info(f"Job {job.id} is unfinished, with the same data and settings: resuming it.")
            return job.id, held
    job_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    return job_id, try_lock(job_id)


def _wait_for(job_id: str) -> IO[bytes]:
    log.info(f"Job {job_id} is live in another process. Attached: waiting for its result.")
    while not (held := try_lock(job_id)):
        time.sleep(0.3)
    return held


def _open(
    job_id: str, held: IO[bytes], settings: dict[str, Any], flow_run_id: str, fresh: bool
) -> Job:
    try:
        job = read_job(job_id)
        is_retry = job is not None and flow_run_id in job.record.flow_run_ids
        if job and fresh and not is_retry:
            leave_target(job)  # Its ranks may still be writing their last checkpoint.
            shutil.rmtree(job.folder)
            job = None
        job = job or Job(job_id, Record(settings=settings))
        old = job.record.settings
        if old != settings and not (is_retry and job.record.state == "done"):
            changes = [
                f"{k} was {old.get(k)}, is {v}" for k, v in settings.items() if old.get(k) != v
            ]
            raise InputError(
                f"Job {job_id} has other data or settings: {'; '.join(changes)}. "
                "Start a new run with another job_id, or set fresh."
            )
        if not is_retry:
            job.record.flow_run_ids.append(flow_run_id)
        job.save()
    except BaseException:
        held.close()
        raise
    return job


def launcher_of(job: Job) -> "Launcher":
    """For the target as it was when the job last ran, and with little patience."""
    from pixkiln.tasks._launch.launcher import launcher_for

    table = job.record.target
    table = table | {"start_seconds": 5} if "start_seconds" in table else table
    return launcher_for(KINDS[table["kind"]].model_validate(table))


def leave_target(job: Job) -> None:
    """Stop what may be left of the job on its target, and bring its checkpoint here."""
    launcher = launcher_of(job)
    try:
        if handle := job.record.handle:
            launcher.stop(handle)
            launcher.collect(handle)
    except PixkilnError as error:
        log.warning(f"Job {job.id} could not be fetched from its earlier target: {error}")
    finally:
        launcher.release(job)
    job.record.handle = None


def may_live_on(job: Job) -> bool:
    """Whether it may still be running or queued, though no flow has it."""
    record = job.record
    if record.state != "running" or not record.handle:
        return False
    if not job.log().exists():
        return bool(record.target["kind"] in ("slurm", "kubernetes"))
    return bool(time.time() - job.log().stat().st_mtime < record.target.get("reattach_seconds", 0))
