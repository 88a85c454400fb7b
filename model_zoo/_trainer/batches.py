"""The inputs of training: augmented images or, for `head_only`, features that are computed once."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from .._inputs import Normalize, scoring_batch_size
from .._job import JobSpec
from .._packs import PackedImages
from .augment import augment, is_flipped
from .prefetcher import Prefetcher
from .ranks import Ranks
from .sampler import Epoch


class Batches(Protocol):
    """One split of the dataset, on the training device."""

    labels: Tensor
    eval_batch_size: int

    def eval_batch(self, part: range) -> Tensor:
        """The inputs with these indices, without augmentation."""

    def train_batch(self, epoch: Epoch, part: slice, next_part: slice) -> Tensor:
        """The inputs at these positions in the epoch, augmented. `next_part` may be prefetched."""

    def wait_seconds(self) -> float:
        """The total time that training has waited for data."""


def eval_batch_size(job: JobSpec, device: torch.device) -> int:
    """For validation and for features. It is halved after each out-of-memory error."""
    return max(1, scoring_batch_size(job.card.preprocessing.size, device) // job.batch_splits)


class PixelBatches:
    def __init__(self, images: PackedImages, job: JobSpec, device: torch.device) -> None:
        self.labels = torch.from_numpy(images.labels).to(device)
        self.eval_batch_size = eval_batch_size(job, device)
        self._prefetcher = Prefetcher(images, device)
        self._recipe = job.recipe
        self._normalize = Normalize(job.card.preprocessing).to(device)

    def eval_batch(self, part: range) -> Tensor:
        images: Tensor = self._normalize(self._prefetcher.in_order(part))
        return images

    def train_batch(self, epoch: Epoch, part: slice, next_part: slice) -> Tensor:
        pixels = self._prefetcher.sampled(epoch, part, next_part)
        images: Tensor = self._normalize(augment(pixels, epoch.draws[part], self._recipe))
        return images

    def wait_seconds(self) -> float:
        return self._prefetcher.wait_seconds


class FeatureBatches:
    """The inputs of the network's head, computed in advance."""

    eval_batch_size = 4096

    def __init__(self, labels: Tensor, features: Tensor) -> None:
        """`features` is images x views x width. A second view is the horizontally flipped image."""
        self.labels = labels
        self._features = features

    def eval_batch(self, part: range) -> Tensor:
        return self._features[part.start : part.stop : part.step, 0]

    def train_batch(self, epoch: Epoch, part: slice, next_part: slice) -> Tensor:
        indices = epoch.device_indices[part]
        has_flips = self._features.shape[1] == 2
        if not has_flips:
            return self._features[indices, 0]
        return self._features[indices, is_flipped(epoch.draws[part]).long()]

    def wait_seconds(self) -> float:
        return 0.0


@torch.no_grad()
def extract_features(
    batches: PixelBatches,
    network: nn.Module,
    heads: list[nn.Linear],
    *,
    with_flips: bool,
    ranks: Ranks,
    should_continue: Callable[[], bool],
    on_batch: Callable[[int], None],
) -> FeatureBatches:
    """Each rank computes its shard. The result is incomplete if `should_continue` returns False."""
    num_images = len(batches.labels)
    num_views = 2 if with_flips else 1
    width = sum(head.in_features for head in heads)
    features = torch.zeros(num_images, num_views, width, device=ranks.device)
    network.eval()
    for part in chunks(ranks.shard(num_images), batches.eval_batch_size):
        if not should_continue():
            break
        images = batches.eval_batch(part)
        features[part.start : part.stop, 0] = head_inputs(network, heads, images)
        if with_flips:
            features[part.start : part.stop, 1] = head_inputs(network, heads, images.flip(3))
        on_batch(len(part))
    # The other ranks' rows are zero here, so the sum gives every rank all the rows.
    return FeatureBatches(batches.labels, ranks.sum(features))


def head_inputs(network: nn.Module, heads: list[nn.Linear], images: Tensor) -> Tensor:
    """Run the network, and return the inputs of its heads side by side."""
    inputs_by_head: dict[nn.Module, Tensor] = {}

    def keep(head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        inputs_by_head[head] = inputs[0]

    hooks = [head.register_forward_pre_hook(keep) for head in heads]
    network(images)
    for hook in hooks:
        hook.remove()
    return torch.cat([inputs_by_head[head] for head in heads], dim=1)


def chunks(indices: range, size: int) -> list[range]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
