"""A temporary job on random images, and how its throughput grows with the number of ranks."""

import json
import logging
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pixkiln.model_zoo.card import SEEN_FILE, ModelCard, Preprocessing
from pixkiln.model_zoo.events import Event
from pixkiln.model_zoo.images.packs import ROW
from pixkiln.model_zoo.job import RESULT_FILE, TRAIN_ROWS, VAL_ROWS, JobSpec
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.tasks.config.settings import JobSettings
from pixkiln.tasks.jobs.jobs import Job, JobRecord
from pixkiln.tasks.jobs.launcher import Launcher, ResourceRequest
from pixkiln.tasks.jobs.staging import write_code
from pixkiln.tasks.jobs.supervisor import Supervisor

_DISTINCT_IMAGES = 64
_STEPS = 20
_PACK_FILE = "pixels"
_POLICY = JobSettings(preemption_retries=0, stall_seconds=300)

log = logging.getLogger(__name__)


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


@dataclass(frozen=True, kw_only=True)
class Throughput:
    nodes: int
    ranks: int
    images_per_second: float
    efficiency: float
    """The throughput per rank, as a share of the throughput of a single rank."""


def measure_scaling(launcher: Launcher, max_nodes: int, max_processes: int) -> Iterator[Throughput]:
    """Double the ranks on one node, and then the nodes. The batch size per rank stays the same."""
    one_node = [(1, processes) for processes in _doubling_up_to(max_processes)]
    several_nodes = [(nodes, max_processes) for nodes in _doubling_up_to(max_nodes) if nodes > 1]
    single_rank_speed = 0.0
    for nodes, processes in one_node + several_nodes:
        log.info(f"Timing {nodes} node(s) with {processes} rank(s) each.")
        speed = _images_per_second(launcher, nodes, processes)
        ranks = nodes * processes
        if ranks == 1:
            single_rank_speed = speed
        efficiency = speed / ranks / single_rank_speed
        yield Throughput(nodes=nodes, ranks=ranks, images_per_second=speed, efficiency=efficiency)


def _doubling_up_to(limit: int) -> list[int]:
    """For example, 6 gives 1, 2, 4 and 6."""
    powers_of_two = {2**exponent for exponent in range(limit.bit_length())}
    return sorted(powers_of_two | {limit})


def _images_per_second(launcher: Launcher, nodes: int, processes: int) -> float:
    events: list[Event] = []
    run_trial(launcher, nodes, processes, events, checkup=False)
    metrics = [event["values"] for event in events if event["kind"] == "metrics"]
    speeds: list[float] = [values["images_per_second"] for values in metrics]
    return statistics.median(speeds[1:])  # The first value includes the warm-up.
