"""The disk space that jobs and the cache use, and pruning what is no longer needed."""

import fcntl
import json
import math
import os
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pixkiln.model_zoo.job import (
    CACHED_FEATURES_FILE,
    CHECKPOINT_FOLDER,
    JOB_FILE,
    MODEL_FOLDER,
    NEW_FEATURES_FILE,
    PROBE_ROWS,
    RESULT_FILE,
    START_FOLDER,
)
from pixkiln.tasks.jobs.claiming import may_still_be_running
from pixkiln.tasks.jobs.jobs import Job, all_jobs, try_lock_job
from pixkiln.tasks.jobs.results import newest_checkpoint
from pixkiln.tasks.runtime.home import cache, checksum_file, home, stop_protecting
from pixkiln.tasks.upgrade import JOB_LEFTOVERS

_SECONDS_PER_DAY = 86400
_NEEDED_ONLY_FOR_TRAINING = (CHECKPOINT_FOLDER, START_FOLDER, *JOB_LEFTOVERS)
_CACHE_FOLDERS = (
    "downloads",
    "archives",
    "datasets",
    "models",
    "duplicates",
    "features",
    "engines",
    "speeds",
    "labels",
    "pixels/*",
)
_FOLDERS_WITH_DRAFTS = (
    *(f"cache/{folder}" for folder in _CACHE_FOLDERS),
    *(".", "cache", "cache/labels/*", "jobs/**", "networks", "predictions/**", "reviews/**"),
)
_DRAFT_PATTERNS = (
    *(f"{folder}/.*.partial" for folder in _FOLDERS_WITH_DRAFTS),
    "cache/downloads/*.part.*",  # boto3's own draft of a download.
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
    return sum(_remove(path) for _, path in _unneeded(unused_days))


def prunable_bytes(unused_days: float) -> dict[str, int]:
    """What `prune` would free, by kind, the largest first."""
    sizes: Counter[str] = Counter()
    for kind, path in _unneeded(unused_days):
        sizes[kind] += disk_usage(path)
    return {kind: size for kind, size in sizes.most_common() if size}


def discard_weights(job: Job) -> None:
    """Remove the large files of a job whose model will never be used. Its logs stay."""
    # The rows say which features the folder has, so they cannot stay without them.
    features = (PROBE_ROWS, CACHED_FEATURES_FILE, NEW_FEATURES_FILE)
    for name in (*_NEEDED_ONLY_FOR_TRAINING, *features, MODEL_FOLDER, JOB_FILE):
        _remove(job.folder / name)
    if job.record.state != "done":  # Its result could otherwise pass for that of a whole model.
        _remove(job.folder / RESULT_FILE)


def discard_cache_entry(entry: Path) -> None:
    """Remove an entry that this process is done with, unless another process uses it."""
    stop_protecting(entry)
    with _lock_if_unused(entry, cutoff=math.inf) as is_unused:
        if is_unused:
            _remove(entry)


def _unneeded(unused_days: float) -> Iterator[tuple[str, Path]]:
    """Each file or folder to prune, with its kind. It stays locked until the next is asked for."""
    needed: set[Path] = set()
    for job in all_jobs():
        if job.record.state != "done":
            needed |= _cache_entries_of(job)
            continue
        job_lock = try_lock_job(job.id)
        if job_lock:
            with job_lock:
                yield from (("jobs", job.folder / name) for name in _NEEDED_ONLY_FOR_TRAINING)

    cutoff = time.time() - unused_days * _SECONDS_PER_DAY
    for folder in _CACHE_FOLDERS:
        for entry in list(cache().glob(f"{folder}/[!.]*")):
            if entry.is_dir() and entry not in needed:
                with _lock_if_unused(entry, cutoff) as is_unused:
                    if is_unused:
                        yield folder.partition("/")[0], entry

    # A killed run leaves its drafts behind. Those of a live run are younger than this.
    yesterday = time.time() - _SECONDS_PER_DAY
    for pattern in _DRAFT_PATTERNS:
        for draft in list(home().glob(pattern)):
            if _last_change(draft) < yesterday:
                yield "drafts", draft

    for download in list(cache().glob("downloads/*.part")):  # A live download holds a lock on it.
        with _lock_if_unused(download, max(cutoff, yesterday)) as is_unused:
            if is_unused:
                yield "downloads", download


def _cache_entries_of(job: Job) -> set[Path]:
    try:
        spec = json.loads((job.folder / JOB_FILE).read_bytes())
        # The home may have moved since, so only the path inside the cache counts.
        return {cache().joinpath(*Path(pack).parts[-4:-1]) for pack in spec["packs"]}
    except (OSError, ValueError, KeyError, TypeError):  # Each attempt writes this file anew.
        return set()


@contextmanager
def _lock_if_unused(entry: Path, cutoff: float) -> Iterator[bool]:
    """A process that uses an entry holds a shared lock on it, and updates its modification time."""
    with ExitStack() as stack:
        try:
            descriptor = os.open(entry, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_unused = os.fstat(descriptor).st_mtime <= cutoff
        except (FileNotFoundError, BlockingIOError):
            is_unused = False
        yield is_unused


def _last_change(path: Path) -> float:
    try:
        return max(item.stat().st_mtime for item in (path, *path.rglob("*")))
    except FileNotFoundError:  # Its run is still at work.
        return time.time()


def _remove(path: Path) -> int:
    """Remove a file or a folder, if it exists. Returns its size."""
    size = disk_usage(path)
    checksum_file(path).unlink(missing_ok=True)
    with suppress(OSError):
        # Rename it first, so that no reader finds an entry that is partly removed.
        path = path.rename(path.with_name(f".{uuid.uuid4().hex[:12]}.partial"))
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
    return size
