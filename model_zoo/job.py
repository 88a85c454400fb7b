"""A job's folder, and its `job.json`, which is the ranks' whole configuration."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from .atomic import write_json
from .card import TIMM_PREFIX, ModelCard
from .recipes import Recipe

JOB_FILE = "job.json"
RESULT_FILE = "result.json"
TRAIN_ROWS = "train.npy"
VAL_ROWS = "val.npy"
MODEL_FOLDER = "model"
START_FOLDER = "start"
CHECKPOINT_FOLDER = "checkpoints"
EPOCHS_FOLDER = "epochs"
"""The checkpoints that `keep_checkpoints` keeps."""

LABEL_SETS_FILE = "label_sets.npy"
"""Of a multi-label job: one row of booleans per set of labels. An image's label is its row."""
PROBE_ROWS = "probe.npy"
"""One `PROBE_ROW` for each training image, and then for each validation image."""
CACHED_FEATURES_FILE = "cached_features.npy"
OPTIONAL_INPUTS = (LABEL_SETS_FILE, PROBE_ROWS, CACHED_FEATURES_FILE)

NEW_FEATURES_FILE = "new_features.npy"
"""The features that a probe computed, for the worker's cache."""
HELD_OUT_FILE = "held_out.npz"
"""A probe's out-of-fold logits and a sample of embeddings, from which the model is calibrated."""
OPTIONAL_OUTPUTS = (NEW_FEATURES_FILE, HELD_OUT_FILE)

Strategy = Literal["ddp", "fsdp", "deepspeed"]


def epoch_file_name(epoch: int) -> str:
    return f"epoch-{epoch:04}.pt"


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """What a job will train: the recipe, the model to make, and the weights to start from."""

    recipe: Recipe
    card: ModelCard
    start: Path | None
    """The model folder to start from."""
    gpu: bool
    backbone_digest: str = ""
    """For a probe: identifies the starting weights without their head."""
    backbone_was_trained: bool = False
    """Whether the starting weights' backbone may have been trained on the user's images."""
    time_limit_minutes: float | None = None
    remote_target: str = ""
    """Identifies the target, unless it is this machine. Its hardware decides `precision = auto`."""
    replayed_steps: dict[str, int] = field(default_factory=dict)
    """See `JobSpec`."""
    is_out_of_time: bool = False
    """Repeat a job whose time limit left no room to fine-tune its probe."""


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """The content of `job.json`."""

    recipe: Recipe
    card: ModelCard
    """The description of the model to train."""
    packs: list[str]
    """The files of decoded images. A relative path starts at the job's folder."""
    identity: str
    """A digest of the data and settings. A checkpoint that has a different one is refused."""
    has_start: bool = False
    """Whether the job has a model folder to start from."""
    use_gpu: bool = False
    batch_splits: int = 1
    """Multiplies the gradient accumulation steps. It is doubled after each out-of-memory error."""
    log_every: int | None = None
    """The steps between logged points. By default it is a hundredth of the run, and at most 50."""
    checkpoint_seconds: float = 60
    checkpoint_epochs: int | None = None
    keep_checkpoints: bool = False
    """Keep a copy of each checkpoint that `checkpoint_epochs` saves."""
    strategy: Strategy = "ddp"
    zero_stage: int = 2
    deepspeed_options: dict[str, Any] = field(default_factory=dict)
    """The part of the user's DeepSpeed configuration that the engine gets."""
    time_limit_seconds: float | None = None
    """The time that the ranks may take. The recipe's epochs are then only an upper limit."""
    replayed_steps: dict[str, int] = field(default_factory=dict)
    """To repeat a job that had a time limit: by step, the number of steps that it then planned."""
    checkup: bool = False
    """Check the nodes and their network for `pixkiln doctor`, and do not train."""

    @property
    def packages(self) -> list[str]:
        """The packages that a node must be able to import."""
        packages = ["torch", "torchvision", "numpy", "PIL"]
        if self.card.network.startswith(TIMM_PREFIX):
            packages.append("timm")
        if self.strategy == "deepspeed":
            packages.append("deepspeed")
        return packages

    @property
    def kept_checkpoint_names(self) -> list[str]:
        """The names of the files that this job can leave in `EPOCHS_FOLDER`."""
        interval = self.checkpoint_epochs
        if not self.keep_checkpoints or not interval:
            return []
        last_epoch = math.ceil(self.recipe.epochs)
        return [epoch_file_name(epoch) for epoch in range(interval, last_epoch + 1, interval)]

    def write(self, folder: Path) -> None:
        write_json(folder / JOB_FILE, {**asdict(self), "card": self.card.to_json()})

    @classmethod
    def read(cls, folder: Path) -> "JobSpec":
        stored = json.loads((folder / JOB_FILE).read_bytes())
        stored["recipe"] = Recipe(**stored["recipe"])
        stored["card"] = ModelCard.from_json(stored["card"])
        return cls(**stored)
