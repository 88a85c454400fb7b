"""Closing a job's MLflow run, with the job's usage and final state."""

import time
from contextlib import suppress

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._launch.claiming import may_still_be_running
from pixkiln.tasks._launch.jobs import Job, all_jobs, read_job, try_lock_job
from pixkiln.tasks._launch.usage import job_usage

_MLFLOW_STATUS = {"done": "FINISHED", "failed": "FAILED"}


def close_run_and_save(job: Job) -> None:
    """If MLflow is down, the run stays open until `close_abandoned_runs` finds it."""
    from pixkiln.tasks._tracking import registry, runs  # Imports mlflow.

    record = job.record
    if record.mlflow_open and record.mlflow_run_id:
        with suppress(PixkilnError):
            now = time.time()
            usage = job_usage(job).figures()
            points = [(name, value, record.attempts, now) for name, value in usage.items()]
            runs.log_points(record.mlflow_run_id, points)
            runs.close_run(record.mlflow_run_id, _MLFLOW_STATUS.get(record.state, "KILLED"))
            record.mlflow_open = False
            registry.refresh_snapshot()  # This was the run's last write to MLflow.
    with suppress(OSError):  # A full disk must not hide the error that it caused.
        job.save()


def close_abandoned_runs() -> None:
    """Close the runs that were left open because their flow was killed or MLflow was down."""
    for job in all_jobs():
        # A remote job outlives its flow, and a later run may reattach to it.
        if not job.record.mlflow_open or may_still_be_running(job):
            continue
        job_lock = try_lock_job(job.id)
        if job_lock:
            with job_lock:
                close_run_and_save(read_job(job.id) or job)
