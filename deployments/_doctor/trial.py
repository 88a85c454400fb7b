"""A temporary job on random images, which is launched in the same way as a real job."""

import json
import tempfile
from dataclasses import dataclass, replace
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

_DISTINCT_IMAGES = 64
_STEPS = 20
_PACK_FILE = "pixels"
_POLICY = JobSettings(preemption_retries=0, stall_seconds=300)


@dataclass(frozen=True, kw_only=True)
class Workload:
    network: str
    image_size: int
    batch_size_per_rank: int


def workload_for(launcher: Launcher) -> Workload:
    if launcher.gpus > 0:
        return Workload(network="resnet50", image_size=224, batch_size_per_rank=64)
    return Workload(network="simple_cnn", image_size=32, batch_size_per_rank=128)


def run_trial(
    launcher: Launcher, nodes: int, processes: int | None, events: list[Event], *, checkup: bool
) -> dict[str, Any]:
    """Returns the job's result. Its events are appended to `events`, even if it fails.

    With `checkup`, the ranks report on their nodes and time an all-reduce, instead of training.
    """
    workload = workload_for(launcher)
    batch_size = workload.batch_size_per_rank * nodes * (processes or 1)
    recipe = replace(
        RECIPES["resnet"], network=workload.network, epochs=1, batch_size=batch_size, lr=1e-3
    )
    preprocessing = Preprocessing(size=workload.image_size)
    card = ModelCard(network=workload.network, classes=("a", "b"), preprocessing=preprocessing)

    with tempfile.TemporaryDirectory() as scratch:
        job = Job("doctor", JobRecord(settings={}), Path(scratch))
        _write_random_dataset(job.folder, batch_size * _STEPS, workload.image_size)
        write_code(job.folder)
        spec = JobSpec(
            recipe=recipe,
            card=card,
            packs=[_PACK_FILE],
            identity=job.record.key,
            use_gpu=launcher.gpus > 0,
            log_every=_STEPS // 4,
            checkup=checkup,
        )
        Supervisor(
            job=job,
            launcher=launcher,
            spec=spec,
            resources=ResourceRequest(
                nodes=nodes, processes=processes, packages=tuple(spec.packages)
            ),
            policy=_POLICY,
            on_event=events.append,
            is_cancelled=lambda: False,
        ).run()
        return dict(json.loads((job.folder / RESULT_FILE).read_bytes()))


def _write_random_dataset(folder: Path, row_count: int, image_size: int) -> None:
    """The rows repeat a few images, so that little has to be sent to the nodes."""
    shape = (_DISTINCT_IMAGES, image_size, image_size, 3)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    pixels.tofile(folder / _PACK_FILE)
    rows = np.zeros(row_count, ROW)
    rows["row"] = np.arange(row_count) % _DISTINCT_IMAGES
    rows["label"] = rows["row"] % 2
    np.save(folder / TRAIN_ROWS, rows)
    np.save(folder / VAL_ROWS, rows[:0])
    (folder / SEEN_FILE).touch()
