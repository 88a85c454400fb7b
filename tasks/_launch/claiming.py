"""Which job a run takes, and taking a job off the target that it ran on."""

import json
import logging
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._launch.backends.registry import launcher_for_job
from pixkiln.tasks._launch.jobs import Job, JobRecord, all_jobs, read_job, try_lock_job
from pixkiln.tasks._system.home import lock

log = logging.getLogger(__name__)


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
        return job_id, try_lock_job(job_id)
    for job in [] if fresh else jobs:
        twin = job.record.state != "done" and job.record.settings == settings
        if twin and (held := try_lock_job(job.id)):
            log.info(f"Job {job.id} is unfinished, with the same data and settings: resuming it.")
            return job.id, held
    job_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    return job_id, try_lock_job(job_id)


def _wait_for(job_id: str) -> IO[bytes]:
    log.info(f"Job {job_id} is live in another process. Attached: waiting for its result.")
    while not (held := try_lock_job(job_id)):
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
        job = job or Job(job_id, JobRecord(settings=settings))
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


def leave_target(job: Job) -> None:
    """Stop what may be left of the job on its target, and bring its checkpoint here."""
    launcher = launcher_for_job(job)
    try:
        if handle := job.record.handle:
            launcher.stop(handle)
            launcher.collect(handle)
    except PixkilnError as error:
        log.warning(f"Job {job.id} could not be fetched from its earlier target: {error}")
    finally:
        launcher.release(job)
    job.record.handle = None


def may_still_be_running(job: Job) -> bool:
    """Whether it may still be running or queued, though no flow has it."""
    record = job.record
    if record.state != "running" or not record.handle:
        return False
    if not job.log().exists():
        return launcher_for_job(job).has_queue
    return bool(time.time() - job.log().stat().st_mtime < record.target.get("reattach_seconds", 0))
