"""Mirroring a job's metrics to Weights & Biases.

The mirror is a process of its own that reads the job's logs, so a fault in it cannot harm the job.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from pixkiln.model_zoo._card import SCORES_FILE
from pixkiln.model_zoo._job import MODEL_FOLDER
from pixkiln.tasks._launch.jobs import Job, read_job
from pixkiln.tasks._launch.usage import job_usage, read_curves
from pixkiln.tasks._tracking.wandb_run import WandbRun

log = logging.getLogger(__name__)

_SEND_SECONDS = 10
_FINISH_SECONDS = 90
_SUCCESS = b"done"
"""The flow writes this to the mirror's standard input, before it closes that."""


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
