"""A job's runs in MLflow and in Weights & Biases.

The mirror is a process of its own that reads the job's logs, so a fault in it cannot harm the job.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from pixkiln.model_zoo.card import SCORES_FILE
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.job import MODEL_FOLDER
from pixkiln.tasks.jobs.claiming import may_still_be_running
from pixkiln.tasks.jobs.jobs import Job, all_jobs, read_job, try_lock_job
from pixkiln.tasks.jobs.usage import job_usage, read_curves
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.runs import Runs
from pixkiln.tasks.registry.wandb_run import WandbRun

_MLFLOW_STATUS = {"done": "FINISHED", "failed": "FAILED"}

log = logging.getLogger(__name__)

_SEND_SECONDS = 10
_FINISH_SECONDS = 90
_SUCCESS = b"done"
"""The flow writes this to the mirror's standard input, before it closes that."""


def close_run_and_save(job: Job) -> None:
    """If MLflow is down, the run stays open until `close_abandoned_runs` finds it."""
    record = job.record
    if record.mlflow_open and record.mlflow_run_id:
        with suppress(PixkilnError):
            now = time.time()
            usage = job_usage(job).figures()
            points = [(name, value, record.attempts, now) for name, value in usage.items()]
            Runs(timeout_seconds=0).log_points(record.mlflow_run_id, points)
            Runs().close(record.mlflow_run_id, _MLFLOW_STATUS.get(record.state, "KILLED"))
            record.mlflow_open = False
            Registry().refresh_snapshot()  # This was the run's last write to MLflow.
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


@contextmanager
def mirror_to_wandb(job: Job, project: str | None, title: str) -> Iterator[None]:
    if project and not find_spec("wandb"):
        log.warning("Nothing is logged to Weights & Biases. Run: pip install wandb")
        project = None
    if not project:
        yield
        return

    log_path = job.folder / "wandb.log"
    with log_path.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, job.id, project, title],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    succeeded = False
    try:
        yield
        succeeded = True
    finally:
        _stop_mirror(process, succeeded=succeeded)
        if process.returncode:
            log.warning(f"Logging to Weights & Biases did not finish. See {log_path}")


def _stop_mirror(process: "subprocess.Popen[bytes]", *, succeeded: bool) -> None:
    try:
        if succeeded:
            process.communicate(_SUCCESS, _FINISH_SECONDS)
        else:  # A cancelled run has no time to wait. The mirror then ends by itself.
            process.communicate(b"", 1)
    except subprocess.TimeoutExpired:
        if succeeded:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _mirror_until_stdin_closes(job: Job, project: str, title: str) -> None:
    received: list[bytes] = []
    listener = threading.Thread(
        target=lambda: received.append(os.read(0, len(_SUCCESS))), daemon=True
    )
    listener.start()
    run = WandbRun(project, job.record.key, title, job.record.settings, job.folder)
    is_last_round = False
    while not is_last_round:
        listener.join(_SEND_SECONDS)
        is_last_round = not listener.is_alive()
        job = read_job(job.id) or job
        run.log_new_points(read_curves(job))
    run.finish(job_usage(job).figures() | _test_scores(job), succeeded=received == [_SUCCESS])


def _test_scores(job: Job) -> dict[str, float]:
    path = job.folder / MODEL_FOLDER / SCORES_FILE
    if not path.exists():
        return {}
    scores = json.loads(path.read_bytes())
    return {f"test_{name}": value for name, value in scores.items() if isinstance(value, float)}


if __name__ == "__main__":
    mirrored_job = read_job(sys.argv[1])
    if mirrored_job:
        _mirror_until_stdin_closes(mirrored_job, *sys.argv[2:])
