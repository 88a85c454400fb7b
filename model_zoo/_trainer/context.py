"""What is fixed for a whole run on one rank: the job, the process group and the precision."""

from dataclasses import dataclass
from typing import Any

import torch

from .._cpu_precision import cpu_prefers_bfloat16
from .._job import JobSpec
from .objective import Objective
from .ranks import Ranks

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class TrainContext:
    job: JobSpec
    ranks: Ranks
    objective: Objective
    dtype: torch.dtype
    """The type that the forward pass computes in. The weights stay float32."""
    accumulation_steps: int
    """The number of micro-batches that each rank runs for one optimizer step."""

    def autocast(self) -> torch.autocast:
        is_mixed_precision = self.dtype != torch.float32
        return torch.autocast(self.ranks.device.type, self.dtype, enabled=is_mixed_precision)


def compute_dtype(job: JobSpec, ranks: Ranks, resumed: str | None) -> torch.dtype:
    """The type for the recipe's `precision` on this device. All ranks must call this together.

    `resumed` is the result of `precision_in`.
    """
    device = ranks.device
    if job.recipe.precision != "auto":
        return _DTYPES[job.recipe.precision]
    if device.type == "cpu":
        if resumed:
            return torch.bfloat16 if resumed == str(torch.bfloat16) else torch.float32
        trains_bare_head = job.recipe.head_only and not job.recipe.probe
        is_validated = job.strategy == "ddp" and not trains_bare_head
        prefers_bfloat16 = is_validated and cpu_prefers_bfloat16(job.card.network)
        return torch.float32 if ranks.any(not prefers_bfloat16) else torch.bfloat16
    if supports_bfloat16(device):
        return torch.bfloat16
    # float16 needs loss scaling, which only the ddp strategy does.
    return torch.float16 if job.strategy == "ddp" else torch.float32


def precision_to_store(dtype: torch.dtype, device: torch.device) -> str:
    """A job that moves from a GPU to a CPU goes on in float32, which every CPU is good at."""
    return str(dtype if device.type == "cpu" else torch.float32)


def precision_in(state: dict[str, Any] | None) -> str | None:
    """The type in which a CPU resumes this checkpoint. Those of release 0.1 do not say."""
    return None if state is None else str(state.get("precision", torch.float32))


def supports_bfloat16(gpu: torch.device) -> bool:
    """Whether the GPU has bfloat16 in hardware, as Ampere and later do."""
    major_version, _ = torch.cuda.get_device_capability(gpu)
    return major_version >= 8
