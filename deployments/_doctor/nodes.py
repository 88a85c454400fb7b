"""Checks of a target's nodes, and of the network between them."""

import re
from typing import Any

from pixkiln.deployments._doctor.check import MIN_DISK_GB, Check, failed_job_check, make_check
from pixkiln.deployments._doctor.trial import run_trial
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._events import Event
from pixkiln.tasks._launch.launcher import Launcher

_MIN_TORCH_VERSION = (2, 5)
_MIN_SHARED_MEMORY_GB = 1

Facts = dict[str, Any]
"""What one node reports about its software and hardware."""


def check_nodes(launcher: Launcher, nodes: int) -> tuple[list[Check], int]:
    """Run a small job. Returns the checks, and the ranks per node, which is 0 if the job failed."""
    events: list[Event] = []
    try:
        result = run_trial(launcher, nodes, None, events, checkup=True)
    except PixkilnError as error:
        job_check = failed_job_check("job", error)
        ranks_per_node = 0
    else:
        job_check = check_all_reduce(result, infiniband=launcher.uses_infiniband and nodes > 1)
        ranks_per_node = result["ranks"] // nodes

    facts_by_node = {event["node"]: event["facts"] for event in events if event["kind"] == "facts"}
    checks = []
    for node, facts in sorted(facts_by_node.items()):
        checks += check_node(
            f"node {node}", facts, launcher.gpus, infiniband=launcher.uses_infiniband
        )
    if len(facts_by_node) > 1:
        checks.append(_check_reachability(list(facts_by_node.values()), nodes))
    checks.append(job_check)
    return checks, ranks_per_node


def check_node(node: str, facts: Facts, gpus: int, *, infiniband: bool) -> list[Check]:
    """`gpus` and `infiniband` are what the target's settings lead one to expect."""
    return [
        _check_versions(node, facts),
        _check_gpus(node, facts, gpus),
        _check_disk(node, facts),
        _check_shared_memory(node, facts, gpus),
        _check_infiniband(node, facts, required=infiniband),
    ]


def check_all_reduce(result: dict[str, Any], *, infiniband: bool) -> Check:
    finding = (
        f"{result['megabytes']:.0f} MB over {result['ranks']} rank(s) in "
        f"{1000 * result['seconds']:.1f} ms, by {result['transport']}"
    )
    if not result["is_right"]:
        return Check("all-reduce", False, f"{finding}, with a wrong sum. Have the nodes checked.")
    return make_check(
        "all-reduce",
        finding,
        ok=not infiniband or "NET/IB" in result["transport"],
        advice="That is not InfiniBand. Check NCCL_IB_HCA, and that libibverbs is installed.",
    )


def _check_reachability(all_facts: list[Facts], nodes: int) -> Check:
    versions = sorted({str(facts["packages"]["torch"]) for facts in all_facts})
    return make_check(
        "reachability",
        f"{len(all_facts)} of {nodes} nodes met, with torch {' and '.join(versions)}",
        ok=len(versions) == 1,
        advice="Install one version on all.",
    )


def _check_versions(node: str, facts: Facts) -> Check:
    packages = facts["packages"]
    listing = ", ".join(f"{name} {version or 'is missing'}" for name, version in packages.items())
    numbers = re.findall(r"\d+", packages["torch"] or "")
    torch_version = tuple(int(number) for number in numbers[:2])
    return make_check(
        f"{node} versions",
        f"{facts['host']}: Python {facts['python']}, {listing}",
        ok=torch_version >= _MIN_TORCH_VERSION and None not in packages.values(),
        advice="Install torch 2.5 or later, torchvision, numpy and pillow.",
    )


def _check_gpus(node: str, facts: Facts, expected_gpus: int) -> Check:
    name = f"{node} GPUs"
    gpus = facts["gpus"]
    if gpus:
        models = " and ".join(sorted(set(gpus)))
        finding = f"{len(gpus)} x {models}, CUDA {facts['cuda']}, NCCL {facts['nccl']}"
        return Check(name, True, finding)
    return make_check(
        name,
        "torch sees none",
        ok=expected_gpus == 0 and not facts["has_driver"],
        advice="Check nvidia-smi there, and install a torch that is built for its driver's CUDA.",
    )


def _check_disk(node: str, facts: Facts) -> Check:
    return make_check(
        f"{node} disk",
        f"{facts['disk_gb']:,.1f} GB free",
        ok=facts["disk_gb"] >= MIN_DISK_GB,
        advice="Free some, or point the target's folder at a larger disk.",
    )


def _check_shared_memory(node: str, facts: Facts, gpus: int) -> Check:
    """NCCL uses shared memory only between the GPUs of one node."""
    return make_check(
        f"{node} shared memory",
        f"{facts['shared_memory_gb']:,.2f} GB free",
        ok=gpus <= 1 or facts["shared_memory_gb"] >= _MIN_SHARED_MEMORY_GB,
        advice="NCCL needs more. Enlarge /dev/shm; in Docker, with --shm-size.",
    )


def _check_infiniband(node: str, facts: Facts, *, required: bool) -> Check:
    ports = facts["infiniband"]
    active_ports = [port for port in ports if "ACTIVE" in port["state"]]
    finding = f"{len(active_ports)} of {len(ports)} ports active"
    rates = " and ".join(sorted({port["rate"] for port in active_ports}))
    if rates:
        finding += f", at {rates}"
    return make_check(
        f"{node} InfiniBand",
        finding,
        ok=bool(active_ports) or not required,
        advice="Check ibstat and the node's partition, or set infiniband = false.",
    )
