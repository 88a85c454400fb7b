"""A throw-away job on noise, which takes the way that a real one takes."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pixkiln.model_zoo._card import SEEN_FILE, ModelCard, Preprocessing
from pixkiln.model_zoo._events import Event
from pixkiln.model_zoo._job import RESULT_FILE, TRAIN_ROWS, VAL_ROWS, JobSpec
from pixkiln.model_zoo._packs import ROW
from pixkiln.model_zoo._recipes import RECIPES
from pixkiln.tasks._config.settings import JobSettings
from pixkiln.tasks._launch.jobs import Job, JobRecord
from pixkiln.tasks._launch.launcher import Launcher, ResourceRequest
from pixkiln.tasks._launch.staging import write_code
from pixkiln.tasks._launch.supervisor import Supervisor

_IMAGES, _STEPS = 64, 20
_POLICY = JobSettings(preemption_retries=0, stall_seconds=300)


def workload(gpu: bool) -> tuple[str, int, int]:
    """The network, the image size and each rank's batch."""
    return ("resnet50", 224, 64) if gpu else ("simple_cnn", 32, 128)


def run_trial(
    launcher: Launcher, nodes: int, processes: int | None, events: list[Event], *, checkup: bool
) -> dict[str, Any]:
    """Returns the result. `events` is filled even if the job fails."""
    network, size, each = workload(launcher.gpus > 0)
    batch = each * nodes * (processes or 1)
    with tempfile.TemporaryDirectory() as scratch:
        job = Job("doctor", JobRecord(settings={}), Path(scratch))
        random, rows = np.random.default_rng(0), np.zeros(batch * _STEPS, ROW)
        random.integers(0, 256, (_IMAGES, size, size, 3), np.uint8).tofile(job.folder / "pixels")
        rows["row"] = np.arange(len(rows)) % _IMAGES
        rows["label"] = rows["row"] % 2
        np.save(job.folder / TRAIN_ROWS, rows)
        np.save(job.folder / VAL_ROWS, rows[:0])
        (job.folder / SEEN_FILE).touch()
        write_code(job.folder)
        spec = JobSpec(
            recipe=replace(RECIPES["resnet"], network=network, epochs=1, batch_size=batch, lr=1e-3),
            card=ModelCard(
                network=network, classes=("a", "b"), preprocessing=Preprocessing(size=size)
            ),
            packs=["pixels"],
            identity=job.record.key,
            use_gpu=launcher.gpus > 0,
            log_every=_STEPS // 4,
            checkup=checkup,
        )
        Supervisor(
            job=job,
            launcher=launcher,
            spec=spec,
            shape=ResourceRequest(nodes=nodes, processes=processes, packages=tuple(spec.packages)),
            policy=_POLICY,
            on_event=events.append,
            is_cancelled=lambda: False,
        ).run()
        return dict(json.loads((job.folder / RESULT_FILE).read_bytes()))
