"""What jobs and the cache hold, and removing what nobody needs."""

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
from pixkiln.tasks._system.home import cache

_DAY = 86400


@dataclass(frozen=True, kw_only=True)
class JobSummary:
    id: str
    name: str
    target: str
    state: str
    checkpoint_step: int | None
    bytes: int
    log: str | None


def disk_use(path: Path) -> int:
    total = 0
    for item in (path, *path.rglob("*")):
        with suppress(OSError):
            total += item.stat().st_size if item.is_file() else 0
    return total


def list_jobs() -> list[JobSummary]:
    return [summary(job) for job in all_jobs()]


def summary(job: Job) -> JobSummary:
    state: str = "waiting" if job.record.waiting else "running"
    if held := try_lock_job(job.id):
        held.close()
        left = "detached" if may_still_be_running(job) else "interrupted"
        state = left if job.record.state == "running" else job.record.state
    newest = newest_checkpoint(job.folder)
    return JobSummary(
        id=job.id,
        name=job.record.settings["name"],
        target=job.record.target["kind"],
        state=state,
        checkpoint_step=int(newest.stem.removeprefix("step-")) if newest else None,
        bytes=disk_use(job.folder),
        log=str(job.log(job.record.attempts)) if job.record.attempts else None,
    )


def prune(unused_days: float) -> int:
    """Remove finished jobs' checkpoints, and cache entries unused for so long. Returns the bytes.

    The registry, unfinished jobs, their pixels, and all that a live process holds stay.
    """
    freed, needed = 0, set()
    for job in all_jobs():
        if job.record.state != "done":
            with suppress(FileNotFoundError):
                packs = json.loads((job.folder / JOB_FILE).read_bytes())["packs"]
                needed |= {Path(pack).parent for pack in packs}
        elif held := try_lock_job(job.id):
            with held:
                bulk = (CHECKPOINT_FOLDER, START_FOLDER, PIXELS_FILE)
                freed += sum(_remove(job.folder / name) for name in bulk)
    # Release 0.1 also cached "answers", a model's predictions on test images.
    kinds = ("downloads", "archives", "datasets", "models", "answers", "pixels/*")
    for entry in [entry for kind in kinds for entry in cache().glob(f"{kind}/[!.]*")]:
        if entry.is_dir() and entry not in needed:
            freed += _remove_if_unused(entry, time.time() - unused_days * _DAY)
    return freed


def _remove_if_unused(entry: Path, since: float) -> int:
    try:
        descriptor = os.open(entry, os.O_RDONLY)
    except FileNotFoundError:
        return 0
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(descriptor).st_mtime > since:
            return 0
        return _remove(entry.rename(entry.with_name(f".{entry.name}.partial")))
    except BlockingIOError:
        return 0
    finally:
        os.close(descriptor)


def _remove(path: Path) -> int:
    size = disk_use(path)
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
    return size
