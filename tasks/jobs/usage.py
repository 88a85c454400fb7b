"""What a job has used and cost, over all of its attempts."""

import statistics
from dataclasses import dataclass

from pixkiln.model_zoo.events import Event
from pixkiln.tasks.jobs.attempt_log import EventReader
from pixkiln.tasks.jobs.backends.clore.ledger import rentals
from pixkiln.tasks.jobs.backends.launchers import LAUNCHERS
from pixkiln.tasks.jobs.jobs import Job

Curves = dict[str, dict[int, float]]
"""Each metric's values, by step."""

_TITLES_AND_FORMATS = {
    "node_hours": ("Node-hours", "{:.3g}"),
    "gpu_hours": ("GPU-hours", "{:.3g}"),
    "gpu_utilisation": ("GPU utilisation", "{:.0%}"),
    "data_wait_share": ("Waiting for data", "{:.1%}"),
    "cost_usd": ("Cost", "${:.2f}"),
}


@dataclass(frozen=True, kw_only=True)
class Usage:
    node_hours: float
    gpu_hours: float
    gpu_utilisation: float | None
    data_wait_share: float | None
    cost_usd: float | None

    def figures(self) -> dict[str, float]:
        """The figures that are known, by field name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def formatted(self) -> dict[str, str]:
        """The figures that are known, as text, by title."""
        formatted = {}
        for name, value in self.figures().items():
            title, template = _TITLES_AND_FORMATS[name]
            formatted[title] = template.format(value)
        return formatted


@dataclass(frozen=True, kw_only=True)
class _Allocation:
    """The nodes of one rental, or of one attempt on a target that is not rented."""

    node_hours: float
    gpus_per_node: float
    cost_usd: float | None


def job_usage(job: Job) -> Usage:
    allocations = _allocations(job)
    costs = [each.cost_usd for each in allocations if each.cost_usd is not None]
    curves = read_curves(job)
    return Usage(
        node_hours=sum(each.node_hours for each in allocations),
        gpu_hours=sum(each.node_hours * each.gpus_per_node for each in allocations),
        gpu_utilisation=_mean(curves, "gpu_busy"),
        data_wait_share=_mean(curves, "data_wait"),
        cost_usd=sum(costs) if costs else None,
    )


def read_curves(job: Job) -> Curves:
    """A resumed job repeats the steps since its checkpoint. Each step keeps its first value."""
    curves: Curves = {}
    for attempt in range(1, job.record.attempts + 1):
        for event in EventReader(job.log(attempt)).read():
            if event["kind"] != "metrics":
                continue
            for name, value in event["values"].items():
                curve = curves.setdefault(name, {})
                curve.setdefault(event["step"], value)
    return curves


def _mean(curves: Curves, name: str) -> float | None:
    return statistics.fmean(curves[name].values()) if name in curves else None


def _allocations(job: Job) -> list[_Allocation]:
    allocations = [
        _Allocation(node_hours=rental.hours, gpus_per_node=rental.gpus, cost_usd=rental.cost)
        for rental in rentals(job.record.key)
    ]
    for attempt in range(1, job.record.attempts + 1):
        resources = job.record.held.get(str(attempt))
        if not resources or LAUNCHERS[resources["kind"]].is_rented:  # Rentals are counted above.
            continue
        events = EventReader(job.log(attempt)).read()
        node_hours = _hours_running(events) * resources["nodes"]
        price = resources["price_per_hour"]
        cost = None if price is None else node_hours * price
        allocations.append(
            _Allocation(node_hours=node_hours, gpus_per_node=resources["gpus"], cost_usd=cost)
        )
    return allocations


def _hours_running(events: list[Event]) -> float:
    """An attempt that is requeued starts several times, and its time in the queue does not count.

    Each period lasts from a start of the first node to the last event before the next start.
    """
    periods: list[list[float]] = []
    for event in events:
        if event["kind"] == "began" and event["node"] == 0:
            periods.append([])
        if periods:
            periods[-1].append(event["time"])
    return sum(max(times) - times[0] for times in periods) / 3600
