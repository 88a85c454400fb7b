"""Building the network, the training batches and the validation batches from a job's folder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ..images.packs import PackedImages
from ..job import START_FOLDER, TRAIN_ROWS, VAL_ROWS, JobSpec
from ..model.weights import load_start_weights
from ..networks.build import build_network, freeze_blocks, move_to
from ..networks.custom import code_digest, trust
from ..networks.heads import SplitNetwork, as_one_module, linear_heads
from ..networks.whitened import WhitenedNet
from .batches import Batches, FeatureBatches, FeatureProgress, PixelBatches, extract_features
from .ranks import Ranks

_WHITENING_SAMPLE_PIXELS = 2000 * 32 * 32


@dataclass(frozen=True, kw_only=True)
class TrainInputs:
    network: nn.Module
    trainable: nn.Module
    """The part that is trained: the whole network or, with `head_only`, its head."""
    train: Batches
    val: Batches


def load_inputs(
    folder: Path, job: JobSpec, ranks: Ranks, should_continue: Callable[[], bool]
) -> TrainInputs:
    """`should_continue` is called between batches while features are extracted for `head_only`."""
    train = _load_split(folder, TRAIN_ROWS, job, ranks.device)
    val = _load_split(folder, VAL_ROWS, job, ranks.device)
    network = _initial_network(folder, job, train, ranks.device)
    if not job.recipe.head_only:
        return TrainInputs(network=network, trainable=network, train=train, val=val)

    frozen = SplitNetwork(network.eval(), job.card.network)
    progress = FeatureProgress(len(train.labels) + len(val.labels), train.eval_batch_size, ranks)

    def features(images: PixelBatches, *, with_flips: bool) -> FeatureBatches:
        return extract_features(
            images,
            frozen,
            with_flips=with_flips,
            ranks=ranks,
            should_continue=should_continue,
            on_batch=progress.add,
        )

    return TrainInputs(
        network=network,
        trainable=as_one_module(linear_heads(network, job.card.network)),
        train=features(train, with_flips=job.recipe.mirror != "never"),
        val=features(val, with_flips=False),
    )


def _load_split(folder: Path, rows_file: str, job: JobSpec, device: torch.device) -> PixelBatches:
    packs = [folder / pack for pack in job.packs]
    images = PackedImages(packs, np.load(folder / rows_file), job.card.preprocessing)
    return PixelBatches(images, job, device)


def starting_network(folder: Path, job: JobSpec, device: torch.device) -> nn.Module:
    """The network with its starting weights. Every rank builds the same one."""
    torch.manual_seed(job.recipe.seed)
    trust([code_digest(job.card.code)])  # A custom network came from the worker, as this file did.
    network = build_network(job.card)
    if job.has_start:
        load_start_weights(network, job.card, folder / START_FOLDER)
    move_to(network, device)
    return network


def _initial_network(
    folder: Path, job: JobSpec, train: PixelBatches, device: torch.device
) -> nn.Module:
    """The network as it is before the first step."""
    network = starting_network(folder, job, device)
    freeze_blocks(network, job.card.network, job.recipe.frozen_blocks)
    if isinstance(network, WhitenedNet) and not job.has_start:
        num_images = len(train.labels)
        num_pixels = num_images * job.card.preprocessing.size**2
        stride = max(1, num_pixels // _WHITENING_SAMPLE_PIXELS)
        network.fit_whitening(train.eval_batch(range(0, num_images, stride)))
    return network
