"""Parts of pixkiln under a clock, as in peers.py. The first two need only model_zoo."""

import json
import sys
import time
import uuid
from pathlib import Path

import torch

from pixkiln.model_zoo._allocator import keep_freed_memory
from pixkiln.model_zoo._trainer.loop import Trainer
from pixkiln.model_zoo._trainer.stopping import StopRequest


class OneBatch:
    def __init__(self, real, size):
        self.labels, self._inputs = real.labels, real.plain(range(size))

    def drawn(self, *_):
        return self._inputs


def clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def share_of_the_limit(folder):
    """A job's whole loop, and then as many steps on one batch. Returns both times.

    The job has no validation images. The two take turns step by step, since a shared machine's
    speed drifts by more than they differ.
    """
    keep_freed_memory(all_of_it=True)
    trainer, twin = (Trainer(Path(folder), StopRequest()) for _ in range(2))
    held, real_step = OneBatch(twin._material.train, twin._order.batch_size), trainer._learner.step
    on_gpu, bare, marks = torch.cuda.is_initialized(), [], []
    turn = 20 if on_gpu else 1  # A clock waits for the GPU, so it is read less often there.

    def step(number, batches):
        if number % turn == 0:
            marks.append(clock())
            for later in range(number, number + turn):
                twin._learner.step(later, held)
            bare.append(clock() - marks[-1])
        return real_step(number, batches)

    trainer._learner.step = step
    trainer.run()
    limit = sum(bare[2:-1])
    return limit, marks[-1] - marks[2] - limit


def photo_epoch(folder):
    keep_freed_memory(all_of_it=True)
    trainer = Trainer(Path(folder), StopRequest())
    order, batches, size = trainer._order, trainer._material.train, trainer._order.batch_size
    for first, last in (
        (0, order.steps_per_epoch),
        (order.steps_per_epoch, 11 * order.steps_per_epoch),
    ):
        began = clock()
        for step in range(first, last):
            epoch, at = order.locate(step)
            batches.drawn(epoch, slice(at, at + size), slice(at + size, at + 2 * size))
    return (clock() - began) / (10 * order.steps_per_epoch * size)


def predict(folder, model):
    """With its listing, its helpers' start and its CSV file. As for the peer, imports are apart."""
    import pandas  # noqa: F401
    import torchvision  # noqa: F401

    from pixkiln.tasks._models.references import resolve_model
    from tests.support import predictions

    began = clock()
    predictions.predict(resolve_model(model), folder, Path(folder).with_name(f"{uuid.uuid4()}.csv"))
    return clock() - began


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
