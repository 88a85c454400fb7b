"""When to validate, and scoring the validation split across all ranks, each image once."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from ..model.labels import summarize
from .batches import Batches, chunks
from .sampler import Sampler
from .session import TrainContext


def is_validation_due(step: int, sampler: Sampler) -> bool:
    steps_left = sampler.total_steps - step
    if steps_left == 0:
        return True
    # A validation is skipped when the final one is less than half an epoch away.
    return step % sampler.steps_per_epoch == 0 and 2 * steps_left >= sampler.steps_per_epoch


@torch.no_grad()
def validate(
    network: nn.Module, batches: Batches, context: TrainContext, should_continue: Callable[[], bool]
) -> dict[str, float] | None:
    """The scores, without test-time augmentation. None if any rank was asked to stop."""
    ranks = context.ranks
    objective = context.objective
    num_classes = objective.num_classes
    num_images = len(batches.labels)
    ranks.broadcast_buffers(network)  # The saved model has the first rank's batch norm statistics.
    network.eval()
    counts = np.zeros((3, num_classes), np.int64)
    loss = 0.0
    correct = 0
    stopped = False
    for part in chunks(ranks.shard(num_images), batches.eval_batch_size):
        if not should_continue():
            stopped = True
            break
        labels = batches.labels[part.start : part.stop]
        with context.autocast():
            logits = network(batches.eval_batch(part)).float()
        loss += objective.summed_loss(logits, labels).item()
        correct += int(objective.is_correct(logits, labels).sum())
        counts += objective.counts(logits, labels)
    network.train()

    # Everything goes in one tensor, so that one all-reduce is enough.
    local_totals = torch.tensor([stopped, loss, correct, *counts.flat], dtype=torch.float64)
    totals = ranks.sum(local_totals).cpu()
    stopped_ranks, total_loss, total_correct = totals[:3].tolist()
    if stopped_ranks:
        return None
    total_counts = totals[3:].view(3, num_classes).numpy()
    scores = summarize(total_counts, total_correct / num_images)
    return {**scores, "loss": total_loss / num_images}
