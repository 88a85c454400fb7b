"""What is fixed for a whole run on one rank: the job, the process group and the precision."""

from dataclasses import dataclass

import torch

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


def compute_dtype(job: JobSpec, device: torch.device) -> torch.dtype:
    """The type for the recipe's `precision` on this device."""
    if job.recipe.precision != "auto":
        return _DTYPES[job.recipe.precision]
    if device.type == "cpu":
        return torch.float32
    if supports_bfloat16(device):
        return torch.bfloat16
    # float16 needs loss scaling, which only the ddp strategy does.
    return torch.float16 if job.strategy == "ddp" else torch.float32


def supports_bfloat16(gpu: torch.device) -> bool:
    """Whether the GPU has bfloat16 in hardware, as Ampere and later do."""
    major_version, _ = torch.cuda.get_device_capability(gpu)
    return major_version >= 8
