"""How fast this machine's CPU runs a network, and so what fits in a time limit."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pixkiln.model_zoo.card import ModelCard, Preprocessing
from pixkiln.model_zoo.networks.backbones import (
    BACKBONES,
    DEFAULT_BACKBONE,
    LARGE_BACKBONE,
    Backbone,
)
from pixkiln.tasks.runtime.home import cached_folder, fingerprint

_MIN_TIMED_SECONDS = 1.0
_SPEED_FILE = "seconds"

OVERHEAD_SECONDS = 25.0
"""For starting the ranks, registering the model and writing the report."""
_MAX_PROBE_SHARE = 0.75
"""The rest of the time is for decoding the images and fitting the head."""
MIN_FINE_TUNING_EPOCHS = 2
_MAX_EMBEDDED_IMAGES = 1_000
_SPRINT_COST = 5400
"""Multiply-adds for each pixel."""


class Speeds(NamedTuple):
    """Images per second."""

    candidate: float
    champion: float | None


def seconds_per_image(card: ModelCard) -> float:
    """The time that this model takes to score one image."""
    import torch

    from pixkiln.model_zoo.model.end_to_end import scoring_batch_size, tta_logits
    from pixkiln.model_zoo.networks.build import build_network, fold_batch_norm

    size = card.preprocessing.size
    batch_size = scoring_batch_size(size, torch.device("cpu"))
    images = torch.zeros(batch_size, size, size, 3).permute(0, 3, 1, 2)
    network = build_network(card).eval()
    fold_batch_norm(network)
    with torch.inference_mode():
        network(images[:1])  # The first call is slow.
        start_time = time.monotonic()
        batches = 0
        while time.monotonic() - start_time < _MIN_TIMED_SECONDS:
            tta_logits(network, images, card.preprocessing.views)
            batches += 1
    seconds = (time.monotonic() - start_time) / (batches * batch_size)
    return seconds * (card.cascade.relative_cost if card.cascade else 1)


def cpu_speed(run_key: object) -> float:
    """This machine's multiply-adds a second. They are measured once for each `run_key`.

    A run that resumes a job must choose what the job's first run chose, however busy the machine.
    """
    size = DEFAULT_BACKBONE.size
    card = ModelCard(
        network=DEFAULT_BACKBONE.name, classes=("",), preprocessing=Preprocessing(size=size)
    )

    def measure(folder: Path) -> None:
        (folder / _SPEED_FILE).write_text(repr(seconds_per_image(card)))

    entry = cached_folder("speeds", fingerprint(card.network, run_key), measure)
    return DEFAULT_BACKBONE.cost(size) / float((entry / _SPEED_FILE).read_text())


def image_cost(network: str, size: int) -> float:
    """The multiply-adds of a forward pass, for a backbone or for `sprint_net`."""
    return BACKBONES[network].cost(size) if network in BACKBONES else _SPRINT_COST * size**2


def has_gpu_for_scoring() -> bool:
    import torch

    return torch.cuda.is_available()


def cpu_frozen_blocks(backbone: Backbone) -> int:
    """A CPU fine-tunes only the last third of the blocks, which about halves the cost of a step."""
    return 2 * backbone.depth // 3


def training_cost(network: str) -> float:
    """In forward passes. The backward pass of a trained block costs twice its forward pass."""
    backbone = BACKBONES.get(network)
    if backbone is None or not backbone.depth:
        return 3
    return 3 - 2 * cpu_frozen_blocks(backbone) / backbone.depth


BEST_FIRST = (
    (LARGE_BACKBONE, LARGE_BACKBONE.size),
    *((DEFAULT_BACKBONE, size) for size in (DEFAULT_BACKBONE.size, 168, 112, 84, 56)),
)
"""The backbones and image sizes that a CPU chooses from."""


@dataclass(frozen=True, kw_only=True)
class CpuPlan:
    backbone: Backbone
    size: int
    probe_seconds: float
    """The time that the backbone takes to see every image once."""
    fits: bool
    has_time_to_fine_tune: bool


def plan_for_cpu(
    candidates: list[tuple[Backbone, int]],
    images: int,
    limit_seconds: float,
    speed: float,
) -> CpuPlan:
    """Take the first of the candidates that fits, or else the last. `speed` is `cpu_speed`."""
    available = limit_seconds - OVERHEAD_SECONDS
    for backbone, size in candidates:
        probe_seconds = images * backbone.cost(size) / speed
        fits = probe_seconds <= _MAX_PROBE_SHARE * available
        if fits:
            break
    # About seven images in ten are training images.
    epoch_seconds = 0.7 * probe_seconds * training_cost(backbone.name)
    needed = probe_seconds + MIN_FINE_TUNING_EPOCHS * epoch_seconds
    return CpuPlan(
        backbone=backbone,
        size=size,
        probe_seconds=probe_seconds,
        fits=fits,
        has_time_to_fine_tune=needed <= available,
    )


def closing_seconds(card: ModelCard, counts: dict[str, int], *, has_champion: bool) -> float:
    """The time that a run needs beside training. Most of it is for calibrating and scoring."""
    if has_gpu_for_scoring():
        return OVERHEAD_SECONDS
    images = counts["val"] + min(counts["train"], _MAX_EMBEDDED_IMAGES)
    images += counts["test"] * (2 if has_champion else 1)
    return OVERHEAD_SECONDS + images * seconds_per_image(card)
