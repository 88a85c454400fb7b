"""Choosing and locking a run's job, and detaching a job from the target that it ran on."""

import json
import logging
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.job import MODEL_FOLDER
from pixkiln.tasks import upgrade
from pixkiln.tasks.jobs.backends.launchers import launcher_for_job
from pixkiln.tasks.jobs.backends.shell import UnreachableError
from pixkiln.tasks.jobs.jobs import (
    DamagedRecordError,
    Job,
    JobLock,
    JobRecord,
    all_jobs,
    jobs_folder,
    read_job,
    try_lock_job,
)
from pixkiln.tasks.runtime.home import lock

log = logging.getLogger(__name__)

_CHANGED_DIGESTS = {
    "dataset_digest": "the images or their labels have changed",
    "network_code": "the network's code has changed",
    "start_weights": "the starting weights have changed",
}
_LOCK_POLL_SECONDS = 0.3


@dataclass(frozen=True, kw_only=True)
class _Training:
    """One training of a flow run. A flow may hold several."""

    settings: dict[str, Any]
    flow_run_id: str
    run_count: int
    parameters_digest: str
    target_accuracy: float | None
    target_recall: dict[str, float]
    allows_cascade: bool

    def only_recalibrates(self, job: Job) -> bool:
        """Whether the job has made this model already, and only its targets differ."""
        if self.target_accuracy is None or job.record.state != "done":
            return False
        try:
            card = read_card(job.folder / MODEL_FOLDER)
        except InputError:  # The model may have been deleted.
            return False
        if card.calibration is None or (card.cascade and not self.allows_cascade):
            return False
        stored = (card.calibration.target_accuracy, card.target_recall)
        return stored != (self.target_accuracy, self.target_recall)

    def is_repeat_of(self, job: Job) -> bool:
        """Whether this flow run has had the job already, with the same data and settings."""
        return self.flow_run_id in job.record.flow_run_ids and job.record.settings == self.settings

    def is_retry_of(self, job: Job) -> bool:
        """Whether the flow run had the job for the same parameters before it was retried.

        The settings may differ, because the data or the champion may have changed since then.
        """
        if self.flow_run_id not in job.record.flow_run_ids:
            return False
        earlier = upgrade.job_claim(job.record.claims, self.flow_run_id, self.parameters_digest)
        has_same_parameters: bool = earlier.get("parameters_digest") == self.parameters_digest
        return has_same_parameters and earlier.get("run_count") != self.run_count


@contextmanager
def claim(
    settings: dict[str, Any],
    *,
    job_id: str | None,
    flow_run_id: str,
    fresh: bool,
    run_count: int = 1,
    parameters_digest: str = "",
    target_accuracy: float | None = None,
    target_recall: dict[str, float] | None = None,
    allows_cascade: bool = True,
) -> Iterator[Job]:
    """Lock the job of one training. That is the first of these that applies:

    1. the job that `job_id` names;
    2. a job of this flow run with the same settings;
    3. the job that this flow run had for the same parameters, before it was retried;
    4. an unfinished job with the same settings that no process holds, unless `fresh` is set;
    5. the newest such job if it is finished, but for another `target_accuracy` or `target_recall`;
    6. a new job.

    `run_count` is Prefect's, and grows with each retry of the flow run.
    """
    training = _Training(
        settings=json.loads(json.dumps(settings)),  # To compare them as they are stored.
        flow_run_id=flow_run_id,
        run_count=run_count,
        parameters_digest=parameters_digest,
        target_accuracy=target_accuracy,
        target_recall=target_recall or {},
        allows_cascade=allows_cascade,
    )
    with ExitStack() as stack:
        with lock("jobs"):
            chosen_id, job_lock = _choose_job(training, job_id, fresh=fresh)
            if job_lock:
                stack.enter_context(job_lock)
                job = _open_job(chosen_id, training, fresh=fresh, is_named=bool(job_id))
        if not job_lock:  # This waits outside the lock on all jobs, so other runs can start.
            stack.enter_context(_wait_for_lock(chosen_id))
            job = _open_job(chosen_id, training, fresh=False, is_named=bool(job_id))
        yield job


def resumable_jobs(job_id: str | None, *, fresh: bool) -> list[Job]:
    """The unfinished jobs that a new run resumes if it has their settings, newest first."""
    jobs = [] if fresh else all_jobs()
    return [job for job in jobs if job.record.state != "done" and job_id in (None, job.id)]


def reopen(job_id: str) -> None:
    """A winning trial is then like a job that was stopped after training, before calibration."""
    job = read_job(job_id)
    if job is None:
        raise PixkilnError(f"The winner's job {job_id} has been deleted. To start over, set fresh.")
    job.record.state = "stopped"
    job.save()


def was_claimed_with(job: Job, parameters_digest: str) -> bool:
    """Whether a run with these parameters has had the job."""
    record = job.record
    claims = (
        upgrade.job_claim(record.claims, run, parameters_digest) for run in record.flow_run_ids
    )
    return any(each.get("parameters_digest") == parameters_digest for each in claims)


def _choose_job(
    training: _Training, job_id: str | None, *, fresh: bool
) -> tuple[str, JobLock | None]:
    """Returns the job's id and its lock. The lock is None if another process holds it."""
    if job_id:
        return job_id, try_lock_job(job_id)

    jobs = all_jobs()
    for job in jobs:
        if training.is_repeat_of(job):
            return job.id, try_lock_job(job.id)

    for job in reversed(jobs):  # A retry repeats its trainings in the order in which they began.
        if training.is_retry_of(job):
            return job.id, try_lock_job(job.id)

    for job in resumable_jobs(None, fresh=fresh):
        if job.record.settings != training.settings:
            continue
        job_lock = try_lock_job(job.id)
        if job_lock:
            log.info(f"Job {job.id} is unfinished, with the same data and settings: resuming it.")
            return job.id, job_lock

    newest = next((job for job in jobs if job.record.settings == training.settings), None)
    if newest and not fresh and training.only_recalibrates(newest):
        log.info(f"Job {newest.id} differs only in its targets, so its weights are reused.")
        return newest.id, try_lock_job(newest.id)

    new_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    return new_id, try_lock_job(new_id)


def _wait_for_lock(job_id: str) -> JobLock:
    log.info(f"Job {job_id} is running in another process. Waiting for its result.")
    while not (job_lock := try_lock_job(job_id)):
        time.sleep(_LOCK_POLL_SECONDS)
    return job_lock


def _open_job(job_id: str, training: _Training, *, fresh: bool, is_named: bool) -> Job:
    """Read or create the job, and add this flow run to it. The caller holds the job's lock."""
    try:
        job = read_job(job_id)
    except DamagedRecordError:
        if not fresh:
            raise
        shutil.rmtree(jobs_folder() / job_id)
        job = None
    is_retry = job is not None and (training.is_repeat_of(job) or training.is_retry_of(job))
    if job and fresh and not is_retry:
        leave_target(job)  # Its ranks may still be writing their last checkpoint.
        discard_from_target(job)
        shutil.rmtree(job.folder)
        job = None
    if job is None:
        job = Job(job_id, JobRecord(settings=training.settings))

    # The retry of a finished job trains nothing, so it does not matter if the data has changed.
    is_finished_retry = is_retry and job.record.state == "done"
    if not is_finished_retry:
        _check_same_settings(job, training.settings, is_named=is_named)
    if training.flow_run_id not in job.record.flow_run_ids:
        job.record.flow_run_ids.append(training.flow_run_id)
    job.record.claims[training.flow_run_id] = {
        "run_count": training.run_count,
        "parameters_digest": training.parameters_digest,
    }
    job.save()
    return job


def _check_same_settings(job: Job, settings: dict[str, Any], *, is_named: bool) -> None:
    """A job that the run has not named is that of its own earlier attempt."""
    stored = job.record.settings
    if stored == settings:
        return
    changes = []
    for key in settings | stored:
        before = stored.get(key, "unset")
        now = settings.get(key, "unset")
        if before != now:
            changes.append(_CHANGED_DIGESTS.get(key) or f"{key} was {before}, is {now}")
    remedy = "Start a new run, instead of retrying this one."
    if is_named:
        remedy = "Start a new run with another job_id, or set fresh."
    raise InputError(f"Job {job.id} has other data or settings: {'; '.join(changes)}. {remedy}")


def leave_target(job: Job, *, must_leave_queue: bool = False) -> None:
    """Stop whatever still runs of the job on its target, and copy its checkpoint here.

    With `must_leave_queue`, it is an error if a target with a queue does not answer.
    """
    launcher = launcher_for_job(job)
    handle = job.record.handle
    try:
        if handle:
            launcher.stop(handle)
            launcher.collect(handle)
    except PixkilnError as error:
        if must_leave_queue and launcher.has_queue and isinstance(error, UnreachableError):
            raise PixkilnError(f"Job {job.id} may still be queued. Try again. {error}") from None
        log.warning(f"Job {job.id} could not be fetched from its earlier target: {error}")
    finally:
        launcher.release(job)
    job.record.handle = None


def discard_from_target(job: Job) -> None:
    """Delete what a job has left on its target. The job must be stopped, and is never resumed."""
    if job.record.state == "done" or not job.record.attempts:
        return
    try:
        launcher_for_job(job).discard(job)
    except PixkilnError as error:
        log.warning(f"The folder of job {job.id} stays on its target: {error}")
    job.record.handle = None
    job.save()


def may_still_be_running(job: Job) -> bool:
    """Whether a job that no flow follows may still be running or queued on its target."""
    record = job.record
    if record.state != "running" or not record.handle:
        return False
    if not job.log().exists():
        return launcher_for_job(job).has_queue
    # Remote ranks stop by themselves after this time without a flow. Local ranks stop at once.
    reattach_seconds: float = record.target.get("reattach_seconds", 0)
    return time.time() - job.log().stat().st_mtime < reattach_seconds
