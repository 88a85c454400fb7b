"""What `pixkiln doctor` runs on the ranks: a description of each node, and a timed all-reduce."""

import os
import platform
import re
import resource
import shutil
import time
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from ..atomic import write_json
from ..events import emit
from ..job import RESULT_FILE, JobSpec
from ..node.infiniband import rdma_ports
from .ranks import Ranks

_TIMED_ROUNDS = 5
_CAP_IPC_LOCK = 1 << 14
_PACKAGES = ("torch", "torchvision", "numpy", "pillow")


def run_checkup(folder: Path) -> None:
    job = JobSpec.read(folder)
    if os.environ["LOCAL_RANK"] == "0":  # This comes first, because the all-reduce may fail.
        emit("facts", node=int(os.environ["GROUP_RANK"]), facts=_node_facts(folder))
    nccl_log = folder.absolute() / f"nccl-{os.environ['RANK']}.log"
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(nccl_log))
    ranks = Ranks(job.use_gpu, needs_group=True)
    ones = torch.ones(2**26 if job.use_gpu else 2**22, device=ranks.device)
    seconds, is_correct = _time_all_reduce(ones, ranks)
    if ranks.is_first:
        result = {
            "ranks": ranks.world_size,
            "is_right": is_correct,
            "megabytes": ones.nbytes / 1e6,
            "seconds": seconds,
            "transport": nccl_transport(nccl_log.read_text()) if job.use_gpu else "gloo over TCP",
        }
        write_json(folder / RESULT_FILE, result)
    ranks.barrier()


def _time_all_reduce(values: Tensor, ranks: Ranks) -> tuple[float, bool]:
    """Return the seconds per all-reduce of a tensor of ones, and whether the sums were correct."""
    dist.all_reduce(values)  # The first one also opens the connections, so it is not timed.
    ranks.barrier()
    start_time = time.monotonic()
    for _ in range(_TIMED_ROUNDS):
        dist.all_reduce(values.div_(ranks.world_size))
    is_correct = bool((values == ranks.world_size).all())  # This also waits for the GPU.
    seconds = (time.monotonic() - start_time) / _TIMED_ROUNDS
    return seconds, is_correct


def nccl_transport(log: str) -> str:
    """Describe the transports that NCCL's debug log says it used."""
    transports = sorted(set(re.findall(r" via (NET/\w+|P2P|SHM)", log)))
    return f"NCCL over {', '.join(transports)}" if transports else "NCCL"


def _node_facts(folder: Path) -> dict[str, Any]:
    has_gpu = torch.cuda.is_available()
    num_gpus = torch.cuda.device_count() if has_gpu else 0
    shared_memory = Path("/dev/shm")
    return {
        "host": platform.node(),
        "python": platform.python_version(),
        "packages": {name: _package_version(name) for name in _PACKAGES},
        "cuda": torch.version.cuda,
        "nccl": _nccl_version() if has_gpu else None,
        "gpus": [torch.cuda.get_device_name(index) for index in range(num_gpus)],
        "capabilities": [torch.cuda.get_device_capability(index) for index in range(num_gpus)],
        "kernels": torch.cuda.get_arch_list(),
        "has_driver": _has_unrestricted_gpu_driver(),
        "disk_gb": _free_gb(folder),
        "shared_memory_gb": _free_gb(shared_memory) if shared_memory.exists() else 0,
        "rdma_ports": rdma_ports(),
        "nccl_ib_hca": os.environ.get("NCCL_IB_HCA", ""),
        "locked_memory_mb": _locked_memory_limit_mb(),
    }


def _has_unrestricted_gpu_driver() -> bool:
    """Whether NVIDIA's driver is loaded, and neither Slurm nor the user may be hiding GPUs."""
    may_hide_gpus = "CUDA_VISIBLE_DEVICES" in os.environ or "SLURM_JOB_ID" in os.environ
    return Path("/dev/nvidiactl").exists() and not may_hide_gpus


def _locked_memory_limit_mb() -> float | None:
    """None if there is no limit. A privileged process may exceed it, so its limit is none too."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    effective = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    may_exceed = effective is not None and int(effective[1], 16) & _CAP_IPC_LOCK
    return None if limit == resource.RLIM_INFINITY or may_exceed else limit / 1e6


def _nccl_version() -> str:
    parts = import_module("torch.cuda.nccl").version()
    return ".".join(str(part) for part in parts)


def _free_gb(folder: Path) -> float:
    return shutil.disk_usage(folder).free / 1e9


def _package_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
