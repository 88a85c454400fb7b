"""What `pixkiln doctor` runs on the ranks: each node's facts, then a timed all-reduce."""

import os
import platform
import re
import shutil
import time
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import torch
from torch import distributed as dist

from .._atomic import write_json
from .._events import emit
from .._job import RESULT_FILE, JobSpec
from .ranks import Ranks

_ROUNDS = 5


def check_up(folder: Path) -> None:
    job = JobSpec.read(folder)
    if os.environ["LOCAL_RANK"] == "0":  # First, since the collective may be what fails.
        emit("facts", node=int(os.environ["GROUP_RANK"]), facts=_facts(folder))
    nccl_log = folder.absolute() / f"nccl-{os.environ['RANK']}.log"
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(nccl_log))
    ranks = Ranks(job.use_gpu, needs_group=True)
    values = torch.ones(2**26 if job.use_gpu else 2**22, device=ranks.device)
    dist.all_reduce(values)
    ranks.any(False)
    began = time.monotonic()
    for _ in range(_ROUNDS):
        dist.all_reduce(values.div_(ranks.count))
    is_right = bool((values == ranks.count).all())
    seconds = (time.monotonic() - began) / _ROUNDS
    if ranks.first:
        result = {
            "ranks": ranks.count,
            "is_right": is_right,
            "megabytes": values.nbytes / 1e6,
            "seconds": seconds,
            "transport": nccl_transport(nccl_log.read_text()) if job.use_gpu else "gloo over TCP",
        }
        write_json(folder / RESULT_FILE, result)
    ranks.any(False)


def nccl_transport(log: str) -> str:
    ways = sorted(set(re.findall(r" via (NET/\w+|P2P|SHM)", log)))
    return f"NCCL over {', '.join(ways)}" if ways else "NCCL"


def infiniband_ports(root: Path = Path("/sys/class/infiniband")) -> list[dict[str, str]]:
    return [
        {"name": f"{port.parts[-3]}/{port.name}"}
        | {key: (port / key).read_text().strip() for key in ("state", "rate")}
        for port in sorted(root.glob("*/ports/*"))
        if (port / "link_layer").read_text().strip() == "InfiniBand"
    ]


def _facts(folder: Path) -> dict[str, Any]:
    has_gpu = torch.cuda.is_available()
    gpus = range(torch.cuda.device_count() if has_gpu else 0)
    return {
        "host": platform.node(),
        "python": platform.python_version(),
        "packages": {name: _version(name) for name in ("torch", "torchvision", "numpy", "pillow")},
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, import_module("torch.cuda.nccl").version())) if has_gpu else None,
        "gpus": [torch.cuda.get_device_name(number) for number in gpus],
        "has_driver": Path("/dev/nvidiactl").exists()
        and not {"CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID"} & os.environ.keys(),
        "disk_gb": shutil.disk_usage(folder).free / 1e9,
        "shared_memory_gb": shutil.disk_usage("/dev/shm").free / 1e9
        if Path("/dev/shm").exists()
        else 0,
        "infiniband": infiniband_ports(),
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
