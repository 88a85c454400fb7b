"""Checks of a target's nodes, of the network between them, and of how training scales there."""

import logging
import re
import statistics
from collections.abc import Iterator
from typing import Any

from pixkiln.deployments._doctor.check import Check, judged
from pixkiln.deployments._doctor.services import LEAST_DISK_GB
from pixkiln.deployments._doctor.trial import run_trial
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._events import Event
from pixkiln.tasks._launch.launcher import Launcher

log = logging.getLogger(__name__)
_LEAST_TORCH, _LEAST_SHARED_GB = (2, 5), 1


def check_nodes(launcher: Launcher, nodes: int, *, infiniband: bool) -> tuple[list[Check], int]:
    """Also returns the ranks per node, or 0 if they could not meet."""
    events: list[Event] = []
    try:
        result = run_trial(launcher, nodes, None, events, checkup=True)
        last, ranks = judge_all_reduce(result, infiniband and nodes > 1), result["ranks"]
    except PixkilnError as error:
        last, ranks = failed_job("job", error), 0
    facts = dict(sorted({e["node"]: e["facts"] for e in events if e["kind"] == "facts"}.items()))
    checks = [
        check
        for number, found in facts.items()
        for check in judge_node(f"node {number}", found, launcher.gpus, infiniband=infiniband)
    ]
    if len(facts) > 1:
        versions = {str(found["packages"]["torch"]) for found in facts.values()}
        met = f"{len(facts)} of {nodes} nodes met, with torch {' and '.join(sorted(versions))}"
        checks.append(judged("reachability", met, len(versions) > 1, "Install one version on all."))
    return [*checks, last], ranks // nodes


def failed_job(name: str, error: PixkilnError) -> Check:
    return Check(name, False, str(error).partition("\nThe full log")[0])  # That is gone by now.


def judge_node(node: str, facts: dict[str, Any], gpus: int, *, infiniband: bool) -> Iterator[Check]:
    packages = facts["packages"]
    listed = ", ".join(f"{name} {version or 'is missing'}" for name, version in packages.items())
    torch = tuple(map(int, re.findall(r"\d+", packages["torch"] or "")[:2]))
    yield judged(
        f"{node} versions",
        f"{facts['host']}: Python {facts['python']}, {listed}",
        torch < _LEAST_TORCH or None in packages.values(),
        "Install torch 2.5 or later, torchvision, numpy and pillow.",
    )
    cards = f"{len(facts['gpus'])} x {' and '.join(sorted(set(facts['gpus'])))}"
    yield judged(
        f"{node} GPUs",
        f"{cards}, CUDA {facts['cuda']}, NCCL {facts['nccl']}"
        if facts["gpus"]
        else "torch sees none",
        (gpus or facts["has_driver"]) and not facts["gpus"],
        "Check nvidia-smi there, and install a torch that is built for its driver's CUDA.",
    )
    yield judged(
        f"{node} disk",
        f"{facts['disk_gb']:,.1f} GB free",
        facts["disk_gb"] < LEAST_DISK_GB,
        "Free some, or point the target's folder at a larger disk.",
    )
    yield judged(
        f"{node} shared memory",
        f"{facts['shared_memory_gb']:,.2f} GB free",
        gpus > 1 and facts["shared_memory_gb"] < _LEAST_SHARED_GB,
        "NCCL needs more. Enlarge /dev/shm; in Docker, with --shm-size.",
    )
    active = [port for port in facts["infiniband"] if "ACTIVE" in port["state"]]
    rates = " and ".join(sorted({port["rate"] for port in active}))
    yield judged(
        f"{node} InfiniBand",
        f"{len(active)} of {len(facts['infiniband'])} ports active" + (rates and f", at {rates}"),
        infiniband and not active,
        "Check ibstat and the node's partition, or set infiniband = false.",
    )


def judge_all_reduce(result: dict[str, Any], wants_infiniband: bool) -> Check:
    found = (
        f"{result['megabytes']:.0f} MB over {result['ranks']} rank(s) in "
        f"{1000 * result['seconds']:.1f} ms, by {result['transport']}"
    )
    if not result["is_right"]:
        return Check("all-reduce", False, f"{found}, with a wrong sum. Have the nodes checked.")
    slow = wants_infiniband and "NET/IB" not in result["transport"]
    remedy = "That is not InfiniBand. Check NCCL_IB_HCA, and that libibverbs is installed."
    return judged("all-reduce", found, slow, remedy)


def _doubling(most: int) -> list[int]:
    return sorted({most, *(2**n for n in range(most.bit_length()))})


def measure_scaling(launcher: Launcher, nodes: int, processes: int) -> Iterator[dict[str, float]]:
    """Each rank keeps its batch, so perfect scaling multiplies the rate by the ranks."""
    shapes = [(1, p) for p in _doubling(processes)] + [(n, processes) for n in _doubling(nodes)[1:]]
    alone = 0.0
    for count, each in shapes:
        log.info(f"Timing {count} node(s) with {each} rank(s) each.")
        events: list[Event] = []
        run_trial(launcher, count, each, events, checkup=False)
        rates = [e["values"]["images_per_second"] for e in events if e["kind"] == "metrics"]
        rate, ranks = statistics.median(rates[1:]), count * each  # The first is warm-up.
        alone = alone or rate
        efficiency = rate / ranks / alone
        yield {"nodes": count, "ranks": ranks, "images_per_second": rate, "efficiency": efficiency}
