"""From a job's folder to a network and the batches that it learns from."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from .._errors import InputError
from .._job import START_FOLDER, TRAIN_ROWS, VAL_ROWS, JobSpec
from .._networks.build import build_network, head_name
from .._networks.custom import code_digest, trust
from .._networks.whitened import WhitenedNet
from .._packs import PackedImages
from .._weights import start_from
from .batches import Batches, FeatureBatches, PixelBatches
from .ranks import Ranks

_WHITENING_PIXELS = 2000 * 32 * 32


@dataclass(frozen=True)
class Material:
    network: nn.Module
    learning: nn.Module
    """The whole network, or its head."""
    train: Batches
    val: Batches


def load_material(
    folder: Path, job: JobSpec, ranks: Ranks, keep_going: Callable[[], bool]
) -> Material:
    recipe, steps = job.recipe, job.card.preprocessing
    packs = [folder / pack for pack in job.packs]
    train, val = (
        PixelBatches(
            PackedImages(packs, np.load(folder / rows), steps), steps, recipe, ranks.device
        )
        for rows in (TRAIN_ROWS, VAL_ROWS)
    )
    torch.manual_seed(recipe.seed)
    trust([code_digest(job.card.code)])  # It came from the worker, as this file did.
    network = build_network(job.card)
    if job.has_start:
        start_from(network, job.card, folder / START_FOLDER)
    network.to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if isinstance(network, WhitenedNet) and not job.has_start:
        count = len(train.labels)
        stride = max(1, count * steps.size**2 // _WHITENING_PIXELS)
        network.fit_whitening(train.plain(range(0, count, stride)))
    if not recipe.head_only:
        return Material(network, network, train, val)

    head = network.get_submodule(head_name(network))
    if not isinstance(head, nn.Linear) or isinstance(network, WhitenedNet):
        raise InputError(f"{job.card.network} has no plain linear head to train by itself.")

    def features(pixels: PixelBatches, mirror: bool) -> FeatureBatches:
        return FeatureBatches.compute(
            pixels, network, head, mirror=mirror, ranks=ranks, keep_going=keep_going
        )

    return Material(network, head, features(train, recipe.mirror != "never"), features(val, False))
