"""`job.json`: all that the ranks are told. Relative paths start at the job's folder."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from ._atomic import write_json
from ._card import TIMM_PREFIX, ModelCard
from ._recipes import Recipe

JOB_FILE, RESULT_FILE = "job.json", "result.json"
TRAIN_ROWS, VAL_ROWS = "train.npy", "val.npy"
MODEL_FOLDER, START_FOLDER, CHECKPOINT_FOLDER = "model", "start", "checkpoints"
Strategy = Literal["ddp", "fsdp", "deepspeed"]


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """What a job will train: the recipe, the model to make, and the weights to start from."""

    recipe: Recipe
    card: ModelCard
    start: Path | None
    """The model folder to start from."""
    gpu: bool


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    recipe: Recipe
    card: ModelCard
    """The model to make, all but its weights."""
    packs: list[str]
    identity: str
    """A digest of the data and settings. A checkpoint with another one is refused."""
    has_start: bool = False
    """Whether the job has a model folder to start from."""
    use_gpu: bool = False
    batch_splits: int = 1
    """Doubled after each out-of-memory error."""
    log_every: int | None = None
    """Steps between logged points; by default a hundredth of the run, 50 at most."""
    checkpoint_seconds: float = 60
    checkpoint_epochs: int | None = None
    strategy: Strategy = "ddp"
    zero_stage: int = 2
    checkup: bool = False
    """Examine the nodes and their network, and train nothing."""

    @property
    def packages(self) -> list[str]:
        """What a node must be able to import."""
        timm = ["timm"] if self.card.network.startswith(TIMM_PREFIX) else []
        deepspeed = ["deepspeed"] if self.strategy == "deepspeed" else []
        return ["torch", "torchvision", "numpy", "PIL", *timm, *deepspeed]

    def write(self, folder: Path) -> None:
        write_json(folder / JOB_FILE, {**asdict(self), "card": self.card.to_json()})

    @classmethod
    def read(cls, folder: Path) -> "JobSpec":
        stored = json.loads((folder / JOB_FILE).read_bytes())
        stored["recipe"] = Recipe(**stored["recipe"])
        stored["card"] = ModelCard.from_json(stored["card"])
        return cls(**stored)
