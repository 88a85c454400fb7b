"""Weights & Biases, fed from a job's logs by a process of its own, so that it can harm nothing."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from pixkiln.model_zoo._atomic import write_json
from pixkiln.model_zoo._card import SCORES_FILE
from pixkiln.model_zoo._job import MODEL_FOLDER
from pixkiln.tasks._launch.jobs import Job, read_job
from pixkiln.tasks._launch.usage import curves_of, usage_of

log = logging.getLogger(__name__)
_SEND_SECONDS, _FINISH_SECONDS = 10, 90


@contextmanager
def mirroring(job: Job, project: str | None, title: str) -> Iterator[None]:
    if project and not find_spec("wandb"):
        log.warning("Nothing is mirrored to Weights & Biases. Run: pip install wandb")
    if not project or not find_spec("wandb"):
        yield
        return
    with (path := job.folder / "wandb.log").open("ab") as output:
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
        try:  # A cancelled run has no time to wait. The mirror then ends by itself.
            process.communicate(b"done" * succeeded, _FINISH_SECONDS if succeeded else 1)
        except subprocess.TimeoutExpired:
            if succeeded:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if process.returncode:
            log.warning(f"The mirror to Weights & Biases is incomplete. See {path}")


def _mirror(job: Job, project: str, title: str) -> None:
    import wandb

    said: list[bytes] = []
    listener = threading.Thread(target=lambda: said.append(os.read(0, 4)), daemon=True)
    listener.start()
    run = wandb.init(
        project=project,
        id=job.record.key,
        name=title,
        resume="allow",
        config=job.record.settings,
        dir=os.environ.get("WANDB_DIR") or job.folder,
        # This machine may not be the one that trains.
        settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True),
    )
    run.define_metric("*", step_metric="step")  # W&B's own step drops what comes late.
    mark = job.folder / "wandb-sent.json"
    sent: dict[str, int] = json.loads(mark.read_bytes()) if mark.exists() else {}
    last = False
    while not last:
        listener.join(_SEND_SECONDS)
        last, job = not listener.is_alive(), read_job(job.id) or job
        rows: dict[int, dict[str, float]] = {}
        for name, curve in curves_of(job).items():
            for step in (step for step in curve if step > sent.get(name, -1)):
                rows.setdefault(step, {})[name] = curve[step]
            sent[name] = max(curve)
        for step in sorted(rows):
            run.log({"step": step, **rows[step]})
        write_json(mark, sent)
    summary = usage_of(job).figures()
    with suppress(FileNotFoundError):
        scores = json.loads((job.folder / MODEL_FOLDER / SCORES_FILE).read_bytes())
        summary |= {f"test_{k}": v for k, v in scores.items() if isinstance(v, float)}
    run.summary.update(summary)
    run.finish(0 if said == [b"done"] else 1)


if __name__ == "__main__":
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    if found := read_job(sys.argv[1]):
        _mirror(found, *sys.argv[2:])
