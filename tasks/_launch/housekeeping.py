"""The disk space that jobs and the cache use, and pruning what is no longer needed."""

import fcntl
import json
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pixkiln.model_zoo._job import CHECKPOINT_FOLDER, JOB_FILE, START_FOLDER
from pixkiln.tasks._launch.claiming import may_still_be_running
from pixkiln.tasks._launch.jobs import Job, all_jobs, try_lock_job
from pixkiln.tasks._launch.results import newest_checkpoint
from pixkiln.tasks._launch.staging import PIXELS_FILE
from pixkiln.tasks._system.checksums import checksum_file
from pixkiln.tasks._system.home import cache

_SECONDS_PER_DAY = 86400
_NEEDED_ONLY_FOR_TRAINING = (CHECKPOINT_FOLDER, START_FOLDER, PIXELS_FILE)
# Only release 0.1 wrote "answers", which held a model's predictions on test images.
_CACHE_FOLDERS = (
    "downloads",
    "archives",
    "datasets",
    "models",
    "features",
    "speeds",
    "answers",
    "pixels/*",
)


@dataclass(frozen=True, kw_only=True)
class JobSummary:
    """One row of `pixkiln jobs`."""

    id: str
    name: str
    target: str
    state: str
    checkpoint_step: int | None
    bytes: int
    log: str | None


def disk_usage(path: Path) -> int:
    """The bytes in a file or a folder. Files may be removed while they are being counted."""
    total = 0
    for item in (path, *path.rglob("*")):
        with suppress(OSError):
            if item.is_file():
                total += item.stat().st_size
    return total


def list_jobs() -> list[JobSummary]:
    return [summarise_job(job) for job in all_jobs()]


def summarise_job(job: Job) -> JobSummary:
    checkpoint = newest_checkpoint(job.folder)
    return JobSummary(
        id=job.id,
        name=job.record.settings["name"],
        target=job.record.target["kind"],
        state=_current_state(job),
        checkpoint_step=int(checkpoint.stem.removeprefix("step-")) if checkpoint else None,
        bytes=disk_usage(job.folder),
        log=str(job.log()) if job.record.attempts else None,
    )


def _current_state(job: Job) -> str:
    """The record of a job whose flow was killed still says "running", but its lock is free."""
    job_lock = try_lock_job(job.id)
    if not job_lock:
        return "waiting" if job.record.waiting else "running"
    job_lock.close()
    if job.record.state != "running":
        return job.record.state
    return "detached" if may_still_be_running(job) else "interrupted"


def prune(unused_days: float) -> int:
    """Remove finished jobs' checkpoints and old cache entries. Returns the bytes that were freed.

    It keeps the registry, unfinished jobs and their pixels, and all that a live process uses.
    """
    freed = 0
    needed: set[Path] = set()
    for job in all_jobs():
        if job.record.state == "done":
            freed += _prune_finished_job(job)
        else:
            needed |= _cache_entries_of(job)

    cutoff = time.time() - unused_days * _SECONDS_PER_DAY
    for folder in _CACHE_FOLDERS:
        for entry in list(cache().glob(f"{folder}/[!.]*")):
            if entry.is_dir() and entry not in needed:
                freed += _remove_if_unused(entry, cutoff)
    return freed


def _prune_finished_job(job: Job) -> int:
    job_lock = try_lock_job(job.id)
    if not job_lock:
        return 0
    with job_lock:
        return sum(_remove(job.folder / name) for name in _NEEDED_ONLY_FOR_TRAINING)


def _cache_entries_of(job: Job) -> set[Path]:
    try:
        spec = json.loads((job.folder / JOB_FILE).read_bytes())
        return {Path(pack).parent for pack in spec["packs"]}
    except (OSError, ValueError, KeyError, TypeError):  # Each attempt writes this file anew.
        return set()


def _remove_if_unused(entry: Path, cutoff: float) -> int:
    """A process that uses an entry holds a shared lock on it, and updates its modification time."""
    try:
        descriptor = os.open(entry, os.O_RDONLY)
    except FileNotFoundError:
        return 0
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(descriptor).st_mtime > cutoff:
            return 0
        checksum_file(entry).unlink(missing_ok=True)
        # Rename it first, so that no reader finds an entry that is partly removed.
        hidden = entry.rename(entry.with_name(f".{entry.name}.partial"))
        return _remove(hidden)
    except BlockingIOError:
        return 0
    finally:
        os.close(descriptor)


def _remove(path: Path) -> int:
    """Remove a file or a folder, if it exists. Returns its size."""
    size = disk_usage(path)
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
    return size
