"""Measuring how training throughput grows with the number of ranks."""

import logging
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from pixkiln.deployments._doctor.trial import run_trial
from pixkiln.model_zoo._events import Event
from pixkiln.tasks._launch.launcher import Launcher

log = logging.getLogger(__name__)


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
