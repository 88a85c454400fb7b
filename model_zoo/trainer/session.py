"""What all phases of one attempt share on a rank, and what they leave in the job's folder.

The first rank writes a finished job's outputs.
"""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..atomic import write_json
from ..card import SEEN_FILE
from ..cpu import cpu_name, cpu_prefers_bfloat16
from ..errors import PixkilnError
from ..events import emit
from ..job import CHECKPOINT_FOLDER, MODEL_FOLDER, RESULT_FILE, JobSpec
from ..model.objective import Objective, load_objective
from ..model.weights import write_model
from ..stopping import StopRequest
from .checkpoint import Checkpointer
from .ranks import Ranks

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_MIN_IMAGES_PER_GPU = 8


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


def _machine(job: JobSpec, ranks: Ranks) -> dict[str, str]:
    """What can change the weights, if the data and the job stay the same."""
    cpu = f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()})"
    facts = {
        "device": torch.cuda.get_device_name() if job.use_gpu else cpu,
        "ranks": str(ranks.world_size),
        "threads": str(torch.get_num_threads()),
    }
    for package in job.packages:
        if package != "PIL":  # A node decodes no image.
            with suppress(PackageNotFoundError):
                facts[package] = version(package)
    return facts


class Session:
    def __init__(self, folder: Path, stop: StopRequest) -> None:
        self.folder = folder
        self.stop = stop
        self.job = JobSpec.read(folder)
        self.ranks = Ranks(self.job.use_gpu, needs_group=self.job.strategy != "ddp")
        self.objective = load_objective(folder, self.job, self.ranks.device)
        self.checkpointer = Checkpointer(folder / CHECKPOINT_FOLDER, self.job.identity)
        self.earlier_seconds = 0.0
        """The time of earlier attempts, up to the checkpoint that this one resumes from."""
        self._start_time = time.monotonic()
        self.ranks.emit_from_first("facts", node=0, facts=_machine(self.job, self.ranks))

    def load_checkpoint(self) -> dict[str, Any] | None:
        """Only the first rank reads the checkpoint, so the nodes need no shared disk."""
        return self.checkpointer.load() if self.ranks.is_first else None

    def seconds(self) -> float:
        """The time of this attempt and of all earlier ones."""
        return self.earlier_seconds + time.monotonic() - self._start_time

    def note(self, message: str) -> None:
        """Add a line to the run's log."""
        self.ranks.emit_from_first("note", message=message)

    def note_if_gpus_idle(self, batch_size: int) -> None:
        per_rank = batch_size // self.ranks.world_size
        if self.job.use_gpu and self.ranks.world_size > 1 and per_rank < _MIN_IMAGES_PER_GPU:
            self.note(
                f"Each GPU gets only {per_rank} images a step, and will mostly wait. "
                "Raise batch_size, or use fewer GPUs."
            )


@dataclass(frozen=True, kw_only=True)
class Outcome:
    steps: int
    steps_per_epoch: int
    kept_epoch: float
    """0 for a probe, whose backbone was not trained."""
    validation: dict[str, float] | None
    resumed_from_step: int


def write_outputs(session: Session, network: nn.Module, outcome: Outcome) -> None:
    """Write the model folder, and then `result.json`, which marks the job as done."""
    train_seconds = session.seconds()
    weights = network.state_dict()
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise PixkilnError("The weights are not finite. Lower lr, or set precision to fp32.")
    seen = (session.folder / SEEN_FILE).read_bytes()
    card = session.checkpointer.making_room(
        lambda: write_model(session.folder / MODEL_FOLDER, session.job.card, weights, seen)
    )
    result = {
        **asdict(outcome),
        "train_seconds": train_seconds,
        "weights_sha256": card.weights_sha256,
    }
    write_json(session.folder / RESULT_FILE, result)
    emit("done", step=outcome.steps)
