"""What to learn: the shipped recipes. A recipe holds no path, host or secret."""

from dataclasses import dataclass
from typing import Literal

Optimizer = Literal["sgd", "adam", "adamw", "muon"]
Schedule = Literal["constant", "linear", "cosine", "step"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Metric = Literal["accuracy", "macro_f1", "balanced_accuracy"]
Views = Literal["plain", "mirror", "mirror_shift"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    network: str
    epochs: float
    batch_size: int
    """Images per optimizer step, over all ranks."""
    micro_batch_size: int | None = None
    """The most images in one forward pass. A larger share of the batch is accumulated."""
    accumulation: int = 1
    """The fewest forward passes per step on each rank."""
    optimizer: Optimizer
    lr: float
    weight_decay: float = 0.0
    """With muon: the share taken from biases and head each step at the full rate."""
    head_lr_factor: float = 1.0
    """The head learns at this multiple of its usual rate."""
    schedule: Schedule
    warmup: float = 0.0
    """Share of the steps over which the rate climbs."""
    label_smoothing: float = 0.0
    mirror: Literal["never", "random", "alternate"] = "random"
    """`alternate` shows each image one way in even epochs and the other way in odd ones."""
    shift: int = 0
    """The largest shift, in pixels."""
    shift_fill: Literal["reflect", "black"] = "reflect"
    crop_area: float = 1.0
    """The least share of the image that a random crop keeps."""
    jitter: float = 0.0
    """The largest relative change of brightness and of contrast."""
    mix: bool = False
    """Mixup and CutMix, by turns."""
    average_decay: float = 0.0
    """Above zero, the model is a moving average of the weights."""
    balance: bool = False
    """Draw every class equally often."""
    head_only: bool = False
    """Train only the last layer, on features that are computed once."""
    keep: Literal["best", "last"] = "best"
    """`last` also trains on the validation images."""
    metric: Metric = "accuracy"
    patience: int | None = None
    """Stop after this many epochs without a better validation `metric`."""
    views: Views = "plain"
    """Test-time averaging. It is stored with the model."""
    precision: Precision = "auto"
    compile: Literal["auto", "always", "never"] = "auto"
    """`auto` uses torch.compile on a GPU, if the rest of the run would take over ten minutes."""
    seed: int = 0


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(
            name="tutorial",
            network="simple_cnn",
            epochs=30,
            batch_size=1024,
            micro_batch_size=128,  # Batch norm then sees what it sees on eight GPUs.
            optimizer="adam",
            lr=1e-3,
            schedule="step",
            shift=4,
            shift_fill="black",
            keep="last",
        ),
        Recipe(
            name="sprint",
            network="sprint_net",
            epochs=6,
            batch_size=256,
            optimizer="muon",
            lr=0.15,
            head_lr_factor=3,
            schedule="linear",
            label_smoothing=0.1,
            mirror="alternate",
            views="mirror",
        ),
        Recipe(
            name="speedrun",
            network="speedrun_net",
            epochs=8,
            batch_size=2000,
            optimizer="muon",
            lr=0.24,
            weight_decay=0.004,
            schedule="linear",
            label_smoothing=0.2,
            mirror="alternate",
            shift=2,
            keep="last",
            views="mirror_shift",
        ),
        Recipe(
            name="resnet",
            network="resnet18",
            epochs=30,
            batch_size=128,
            optimizer="sgd",
            lr=0.1,
            weight_decay=5e-4,
            schedule="cosine",
            warmup=0.05,
            label_smoothing=0.1,
            shift=4,
        ),
        Recipe(
            name="finetune",
            network="resnet18",
            epochs=10,
            batch_size=32,
            optimizer="adamw",
            lr=3e-4,
            weight_decay=0.01,
            head_lr_factor=10,
            schedule="cosine",
            warmup=0.1,
            label_smoothing=0.1,
            crop_area=0.5,
        ),
    )
}
