"""What a job has used and cost, over all of its attempts."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from pixkiln.model_zoo._events import Event
from pixkiln.tasks._launch.backends.clore.ledger import rentals
from pixkiln.tasks._launch.backends.registry import LAUNCHERS
from pixkiln.tasks._launch.jobs import Job
from pixkiln.tasks._launch.supervisor import EventReader

Curves = dict[str, dict[int, float]]
"""Each metric's values, by step."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    node_hours: float
    gpu_hours: float
    gpu_utilisation: float | None
    data_wait_share: float | None
    cost_usd: float | None

    def figures(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def formatted(self) -> dict[str, str]:
        forms = {
            "node_hours": ("Node-hours", "{:.3g}"),
            "gpu_hours": ("GPU-hours", "{:.3g}"),
            "gpu_utilisation": ("GPU utilisation", "{:.0%}"),
            "data_wait_share": ("Waiting for data", "{:.1%}"),
            "cost_usd": ("Cost", "${:.2f}"),
        }
        return {forms[k][0]: forms[k][1].format(value) for k, value in self.figures().items()}


def _attempts(job: Job) -> Iterator[tuple[int, list[Event]]]:
    return ((n, EventReader(job.log(n)).read()) for n in range(1, job.record.attempts + 1))


def read_curves(job: Job) -> Curves:
    """Steps since a checkpoint are done twice, and count once."""
    curves: Curves = {}
    for event in (e for _, events in _attempts(job) for e in events if e["kind"] == "metrics"):
        for name, value in event["values"].items():
            curves.setdefault(name, {}).setdefault(event["step"], value)
    return curves


def _hours_held(events: list[Event]) -> float:
    """From each start of the first node to its last event. Time in a queue lies between those."""
    stints: list[list[float]] = []
    for event in events:
        if event["kind"] == "began" and event["node"] == 0:
            stints.append([])
        if stints:
            stints[-1].append(event["time"])
    return sum(max(times) - times[0] for times in stints) / 3600


def job_usage(job: Job) -> Usage:
    rented = rentals(job.record.key)
    # Hours of one node, its GPUs, and the cost if it is known.
    parts: list[tuple[float, float, float | None]] = [(r.hours, r.gpus, r.cost) for r in rented]
    for attempt, events in _attempts(job):
        held = job.record.held.get(str(attempt))
        if held and not LAUNCHERS[held["kind"]].is_rented:  # The ledger has counted a rental.
            hours, price = _hours_held(events) * held["nodes"], held["price_per_hour"]
            parts.append((hours, held["gpus"], None if price is None else hours * price))
    costs, curves = [cost for *_, cost in parts if cost is not None], read_curves(job)

    def mean(name: str) -> float | None:
        return statistics.fmean(curves[name].values()) if name in curves else None

    return Usage(
        node_hours=sum(hours for hours, *_ in parts),
        gpu_hours=sum(hours * gpus for hours, gpus, _ in parts),
        gpu_utilisation=mean("gpu_busy"),
        data_wait_share=mean("data_wait"),
        cost_usd=sum(costs) if costs else None,
    )
