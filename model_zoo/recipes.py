"""The built-in training recipes. A recipe holds no path, host or secret."""

from dataclasses import dataclass, replace
from typing import Literal

Optimizer = Literal["sgd", "adam", "adamw", "muon"]
Schedule = Literal["constant", "linear", "cosine", "step"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Metric = Literal["accuracy", "macro_f1", "balanced_accuracy"]
Views = Literal["plain", "mirror", "mirror_shift", "turns"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A network and the hyperparameters that train it."""

    name: str
    """The name that `--recipe` selects."""
    network: str
    """A built-in, torchvision, timm or custom network."""
    image_size: int | None = None
    """The side of the network's square input. By default it follows from the images' size."""
    epochs: float
    """The number of passes over the training images. It may be a fraction."""
    batch_size: int
    """The global batch size: images per optimizer step, over all ranks."""
    micro_batch_size: int | None = None
    """The most images in one forward pass on one rank. Beyond that, gradients are accumulated."""
    accumulation: int = 1
    """The minimum number of gradient accumulation steps. It does not change the batch size."""
    optimizer: Optimizer
    """`sgd` uses Nesterov momentum. `muon` trains the biases and the head with SGD or AdamW."""
    lr: float
    """The peak learning rate."""
    weight_decay: float = 0.0
    """Weight decay. With `muon`, the fraction that biases and head lose in a step at peak `lr`."""
    head_lr_factor: float = 1.0
    """Multiplies the learning rate of the head, which is the last layer."""
    schedule: Schedule
    """The learning-rate schedule. `step` halves the learning rate after each third of the run."""
    warmup: float = 0.0
    """The fraction of the steps over which the learning rate rises linearly to its peak."""
    label_smoothing: float = 0.0
    """The label smoothing of the cross-entropy loss."""
    mirror: Literal["never", "random", "alternate"] = "random"
    """Horizontal flips in training. `alternate` flips each image in every second epoch."""
    shift: int = 0
    """The largest random translation, in pixels. It applies only when `crop_area` is 1."""
    shift_fill: Literal["reflect", "black"] = "reflect"
    """The padding that fills the border that a translation leaves empty."""
    crop_area: float = 1.0
    """The smallest fraction of the image that a random resized crop keeps. 1 means no crop."""
    rotation: float = 0.0
    """The largest random rotation, in degrees. 180 is for images that have no up and down."""
    jitter: float = 0.0
    """Colour jitter: the largest relative change of brightness and of contrast."""
    mix: bool = False
    """Use Mixup and CutMix, on alternate steps."""
    average_decay: float = 0.0
    """Above zero, the model is an exponential moving average of the weights, with this decay."""
    balance: bool = False
    """Class-balanced sampling: every class is sampled equally often."""
    head_only: bool = False
    """Freeze the backbone and train only the head, on features that are computed once."""
    probe: bool = False
    """First fit the head to the frozen backbone's features, with cross-validation.

    With `head_only`, that is all. Otherwise the network is then fine-tuned, and the result is kept
    only if it is clearly better on the validation images.
    """
    frozen_blocks: int = 0
    """If the backbone's row names its blocks: this many, from the input on, are not trained."""
    layer_decay: float = 1.0
    """Each of those blocks has this fraction of the next block's learning rate."""
    keep: Literal["best", "last", "end"] = "best"
    """Keep the epoch with the best validation `metric`, or the last one.

    With `last`, the validation images are used for training too. `end` also keeps the last epoch,
    but holds them out for calibration.
    """
    metric: Metric = "accuracy"
    """The validation metric that selects the best epoch and drives early stopping."""
    patience: int | None = None
    """Early stopping: stop after this many epochs without a better validation `metric`."""
    views: Views = "plain"
    """Test-time augmentation, which is stored with the model.

    `plain` is none. `mirror` averages the logits of the image and its horizontal flip.
    `mirror_shift` also does that for two diagonal shifts of one pixel. `turns` averages the image,
    its half turn, and the reflections of both in a diagonal.
    """
    precision: Precision = "auto"
    """`auto` is bf16 on a GPU that has it. An older GPU uses fp16 with `ddp`, and otherwise fp32.

    A CPU uses fp32, or for a backbone that allows it, bf16 if it has instructions for that.
    """
    compile: Literal["auto", "always", "never"] = "auto"
    """On a GPU, `auto` uses CUDA graphs if over a minute remains, and torch.compile if ten do."""
    seed: int = 0
    """Seeds the initial weights, the order of the images, augmentation and dropout."""


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(
            name="tutorial",
            network="simple_cnn",
            epochs=30,
            batch_size=1024,
            micro_batch_size=128,  # Batch norm then gets the batches that it has on eight GPUs.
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
        Recipe(
            name="convnet",
            network="convnext_atto",
            epochs=30,
            batch_size=16,
            optimizer="adamw",
            lr=3e-4,
            weight_decay=0.05,
            schedule="cosine",
            warmup=0.15,
            label_smoothing=0.1,
            shift=4,
            rotation=10,
            jitter=0.1,
            keep="end",
            views="mirror",
        ),
        Recipe(
            name="local_features",
            network="resnet18_local",
            probe=True,
            head_only=True,
            # The rest applies to fine-tuning, when head_only is turned off.
            epochs=10,
            batch_size=16,
            optimizer="adamw",
            lr=5e-5,
            weight_decay=0.05,
            schedule="cosine",
            warmup=0.1,
            shift=8,
        ),
        Recipe(
            name="probe",
            network="dinov2_small",
            probe=True,
            head_only=True,
            # The rest applies to fine-tuning, when head_only is turned off.
            epochs=10,
            batch_size=32,
            optimizer="adamw",
            lr=3e-5,
            weight_decay=0.05,
            layer_decay=0.8,
            schedule="cosine",
            warmup=0.1,
            crop_area=0.5,
        ),
    )
}
RECIPES["compact"] = replace(
    RECIPES["probe"], name="compact", network="mobilenet_v3_pooled", image_size=224
)
RECIPES["last_blocks"] = replace(
    RECIPES["probe"], name="last_blocks", head_only=False, frozen_blocks=8, batch_size=16
)
LARGE_CONVNET = replace(RECIPES["convnet"], network="convnext_tiny", lr=1.5e-4)
"""What `auto` makes of `convnet` when there is a GPU, or enough time."""


def for_network(recipe: Recipe, network: str | None) -> Recipe:
    """`compact` on a DINOv2, which is asked for or is the model to start from, is small instead."""
    compact = RECIPES["compact"]
    if not (network and network.startswith("dinov2") and recipe.network == compact.network):
        return recipe
    size = 84 if recipe.image_size == compact.image_size else recipe.image_size
    return replace(recipe, network=network, image_size=size)
