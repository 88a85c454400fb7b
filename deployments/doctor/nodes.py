"""Checks of a target's nodes, and of the network between them."""

import re
from typing import Any

from pixkiln.deployments.doctor.checks import MIN_DISK_GB, Check, failed_job_check, make_check
from pixkiln.deployments.doctor.trial import run_trial
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.events import Event
from pixkiln.model_zoo.node.infiniband import is_active, is_infiniband, selected_by
from pixkiln.tasks.jobs.launcher import Launcher

_MIN_TORCH_VERSION = (2, 5)
_MIN_SHARED_MEMORY_GB = 1
_MIN_LOCKED_MEMORY_MB = 1000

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
    # On an SSH host, the ranks see only the GPUs that they have locked.
    gpus = min(launcher.gpus, ranks_per_node or launcher.gpus)
    checks = []
    for node, facts in sorted(facts_by_node.items()):
        checks += check_node(f"node {node}", facts, gpus, infiniband=launcher.uses_infiniband)
    if len(facts_by_node) > 1:
        checks.append(_check_reachability(list(facts_by_node.values()), nodes))
    checks.append(job_check)
    return checks, ranks_per_node


def check_node(node: str, facts: Facts, gpus: int, *, infiniband: bool) -> list[Check]:
    """`gpus` and `infiniband` are what the target's settings lead one to expect."""
    checks = [
        _check_versions(node, facts),
        _check_gpus(node, facts, gpus),
        _check_disk(node, facts),
        _check_shared_memory(node, facts, gpus),
        _check_infiniband(node, facts, required=infiniband),
    ]
    if facts["gpus"]:
        checks.append(_check_kernels(node, facts))
    if infiniband and facts["rdma_ports"]:
        checks += [_check_adapters(node, facts), _check_locked_memory(node, facts)]
    return checks


def check_all_reduce(result: dict[str, Any], *, infiniband: bool) -> Check:
    finding = (
        f"{result['megabytes']:.0f} MB over {result['ranks']} rank(s) in "
        f"{1000 * result['seconds']:.1f} ms, by {result['transport']}"
    )
    if not result["is_right"]:
        advice = "Ask the administrator to check the nodes."
        return Check("all-reduce", False, f"{finding}, with a wrong sum. {advice}")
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
        f"{len(all_facts)} of {nodes} nodes connected, with torch {' and '.join(versions)}",
        ok=len(versions) == 1,
        advice="Install the same version of torch on all nodes.",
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
        return make_check(
            name,
            finding,
            ok=len(gpus) >= expected_gpus,
            advice=f"The target expects {expected_gpus}. Lower its gpus, or ask the site for more.",
        )
    return make_check(
        name,
        "torch finds no GPU",
        ok=expected_gpus == 0 and not facts["has_driver"],
        advice="Check nvidia-smi there, and install a torch that is built for its driver's CUDA.",
    )


def _check_kernels(node: str, facts: Facts) -> Check:
    kernels = facts["kernels"]
    capabilities = sorted({(major, minor) for major, minor in facts["capabilities"]})
    listing = " and ".join(f"{major}.{minor}" for major, minor in capabilities)
    return make_check(
        f"{node} CUDA kernels",
        f"compute capability {listing}; torch has {' '.join(kernels)}",
        ok=all(_has_kernel(capability, kernels) for capability in capabilities),
        advice="Install a torch that is built for this GPU, or choose other nodes.",
    )


def _has_kernel(capability: tuple[int, int], kernels: list[str]) -> bool:
    """sm_80 runs on any 8.x. compute_80 is PTX, which runs on anything from 8.0 on."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(kernels))
    for kind, major, minor in built:
        is_old_enough = (int(major), int(minor)) <= capability
        if is_old_enough and (kind == "compute" or int(major) == capability[0]):
            return True
    return not built  # A build for AMD's GPUs names its kernels in another way.


def _check_disk(node: str, facts: Facts) -> Check:
    return make_check(
        f"{node} disk",
        f"{facts['disk_gb']:,.1f} GB free",
        ok=facts["disk_gb"] >= MIN_DISK_GB,
        advice="Free some space, or point the target's folder at a larger disk.",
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
    ports = [port for port in facts["rdma_ports"] if is_infiniband(port)]
    active_ports = [port for port in ports if is_active(port)]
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


def _check_adapters(node: str, facts: Facts) -> Check:
    """NCCL hangs or fails if it pairs an InfiniBand port with an Ethernet port."""
    hca = facts["nccl_ib_hca"]
    ports = [port for port in selected_by(hca, facts["rdma_ports"]) if is_active(port)]
    listing = ", ".join(f"{port['adapter']} ({port['link_layer']})" for port in ports)
    return make_check(
        f"{node} NCCL adapters",
        f"NCCL_IB_HCA={hca} selects {listing or 'none'}",
        ok=bool(ports) and all(is_infiniband(port) for port in ports),
        advice="Remove NCCL_IB_HCA from env and setup, so that pixkiln selects the ports.",
    )


def _check_locked_memory(node: str, facts: Facts) -> Check:
    limit = facts["locked_memory_mb"]
    return make_check(
        f"{node} locked memory",
        "no limit" if limit is None else f"limited to {limit:,.2f} MB",
        ok=limit is None or limit >= _MIN_LOCKED_MEMORY_MB,
        advice="RDMA needs more. Raise ulimit -l; in a pod_template, add the capability IPC_LOCK.",
    )
