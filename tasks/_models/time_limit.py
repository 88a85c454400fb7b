"""What fits in a time limit: the probe's backbone on a CPU, and the time left for the ranks."""

from dataclasses import dataclass

from pixkiln.model_zoo._card import ModelCard
from pixkiln.model_zoo._recipes import DINOV2_PATCH_SIZE, DINOV2_WIDTHS
from pixkiln.tasks._models import speed

OVERHEAD_SECONDS = 25.0
"""For starting the ranks, registering the model and writing the report."""
CPU_FROZEN_BLOCKS = 8
"""A CPU fine-tunes only the last third of the backbone, which about halves the cost of a step."""
_TRAINING_COST = 1 + 2 * (12 - CPU_FROZEN_BLOCKS) / 12
"""In forward passes. The backward pass of a trained block costs twice its forward pass."""
_MAX_PROBE_SHARE = 0.75
"""The rest of the time is for decoding the images and fitting the head."""
_MIN_FINE_TUNING_EPOCHS = 2
_MAX_EMBEDDED_IMAGES = 1_000


@dataclass(frozen=True)
class Backbone:
    network: str
    size: int

    @property
    def cost(self) -> int:
        """The multiply-adds of one block for one image."""
        width = DINOV2_WIDTHS[self.network]
        tokens = 1 + round(self.size / DINOV2_PATCH_SIZE) ** 2
        return tokens * width * (12 * width + 2 * tokens)


DEFAULT_BACKBONE = Backbone("dinov2_small", 224)
LARGE_BACKBONE = Backbone("dinov2_base", 224)
BEST_FIRST = (
    LARGE_BACKBONE,
    DEFAULT_BACKBONE,
    *(Backbone("dinov2_small", size) for size in (168, 112, 84, 56)),
)


@dataclass(frozen=True, kw_only=True)
class CpuPlan:
    backbone: Backbone
    probe_seconds: float
    """The time that the backbone takes to see every image once."""
    fits: bool
    has_time_to_fine_tune: bool


def plan_for_cpu(
    candidates: list[Backbone], images: int, limit_seconds: float, default_seconds_per_image: float
) -> CpuPlan:
    """Take the first of the candidates that fits, or else the last.

    `default_seconds_per_image` is the measured speed of `DEFAULT_BACKBONE`.
    """
    available = limit_seconds - OVERHEAD_SECONDS
    for backbone in candidates:
        probe_seconds = images * default_seconds_per_image * backbone.cost / DEFAULT_BACKBONE.cost
        fits = probe_seconds <= _MAX_PROBE_SHARE * available
        if fits:
            break
    # About seven images in ten are training images.
    epoch_seconds = 0.7 * probe_seconds * _TRAINING_COST
    needed = probe_seconds + _MIN_FINE_TUNING_EPOCHS * epoch_seconds
    return CpuPlan(
        backbone=backbone,
        probe_seconds=probe_seconds,
        fits=fits,
        has_time_to_fine_tune=needed <= available,
    )


def closing_seconds(card: ModelCard, counts: dict[str, int], *, has_champion: bool) -> float:
    """The time that a run needs beside training. Most of it is for calibrating and scoring."""
    if speed.has_gpu_for_scoring():
        return OVERHEAD_SECONDS
    images = counts["val"] + min(counts["train"], _MAX_EMBEDDED_IMAGES)
    images += counts["test"] * (2 if has_champion else 1)
    return OVERHEAD_SECONDS + images * speed.seconds_per_image(card)
