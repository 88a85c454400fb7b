"""Scoring the validation split across ranks, each image once."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from .._metrics import count_per_class, summarise
from .batches import Batches, chunks
from .replicated import Terms


@torch.no_grad()
def validate(
    network: nn.Module, batches: Batches, terms: Terms, keep_going: Callable[[], bool]
) -> dict[str, float] | None:
    """Scores without test-time averaging, or None if any rank was told to stop."""
    ranks, classes = terms.ranks, len(terms.job.card.classes)
    ranks.copy_buffers_from_first(network)  # The first rank's batch statistics are the ones saved.
    network.eval()
    counts, loss, stopped = np.zeros((3, classes), np.int64), 0.0, False
    for part in chunks(ranks.share(len(batches.labels)), batches.scoring_size):
        if stopped := not keep_going():
            break
        labels = batches.labels[part.start : part.stop]
        with terms.autocast():
            logits = network(batches.plain(part)).float()
        loss += functional.cross_entropy(logits, labels, reduction="sum").item()
        counts += count_per_class(labels.cpu().numpy(), logits.argmax(1).cpu().numpy(), classes)
    network.train()
    totals = ranks.sum(torch.tensor([stopped, loss, *counts.flat], dtype=torch.float64)).cpu()
    if totals[0]:
        return None
    scores = summarise(totals[2:].view(3, classes).numpy())
    return {**scores, "loss": totals[1].item() / len(batches.labels)}
