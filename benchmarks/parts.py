"""Timings of single parts of pixkiln, to compare with peers.py.

`python -m benchmarks.parts FUNCTION ARGUMENTS` prints that function's result as JSON. All functions
but `predict` need only model_zoo.
"""

import json
import sys
import time
import uuid
from pathlib import Path

import torch

from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.cpu import keep_freed_memory
from pixkiln.model_zoo.stopping import StopRequest
from pixkiln.model_zoo.trainer.loop import Trainer
from pixkiln.model_zoo.trainer.session import Session

WARM_UP_ROUNDS = 2
TIMED_EPOCHS = 10


class RepeatedBatch:
    """Returns the same inputs at every step, so that loading and augmenting them costs nothing."""

    def __init__(self, batches, batch_size):
        self.labels = batches.labels
        self._inputs = batches.eval_batch(range(batch_size))

    def train_batch(self, *_):
        return self._inputs


def clock():
    """The time, once the GPU has finished its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def share_of_the_limit(folder):
    """Return the seconds of bare steps on one batch (the limit), and of the job's real loop.

    The job must have no validation images. The two run in alternating rounds, because a shared
    machine's speed drifts by more than they differ.
    """
    keep_freed_memory(unlimited=True)
    trainer = Trainer(Session(Path(folder), StopRequest()))
    bare_trainer = Trainer(Session(Path(folder), StopRequest()))
    repeated_batch = RepeatedBatch(bare_trainer._inputs.train, bare_trainer._sampler.batch_size)
    real_step = trainer._learner.step
    # Reading the clock waits for the GPU, so it is done less often there.
    steps_per_round = 20 if torch.cuda.is_initialized() else 1
    round_starts = []
    bare_round_seconds = []

    def step_after_bare_round(step, batches):
        if step % steps_per_round == 0:
            round_starts.append(clock())
            for bare_step in range(step, step + steps_per_round):
                bare_trainer._learner.step(bare_step, repeated_batch)
            bare_round_seconds.append(clock() - round_starts[-1])
        return real_step(step, batches)

    trainer._learner.step = step_after_bare_round
    trainer.run()
    # The end of the last round was not timed, so that round is left out.
    bare_seconds = sum(bare_round_seconds[WARM_UP_ROUNDS:-1])
    total_seconds = round_starts[-1] - round_starts[WARM_UP_ROUNDS]
    return bare_seconds, total_seconds - bare_seconds


def photo_epoch(folder):
    """The seconds per image of loading and augmenting training batches."""
    keep_freed_memory(unlimited=True)
    trainer = Trainer(Session(Path(folder), StopRequest()))
    sampler = trainer._sampler
    batch_size = sampler.batch_size

    def load_epochs(first_epoch, count):
        first_step = first_epoch * sampler.steps_per_epoch
        for step in range(first_step, first_step + count * sampler.steps_per_epoch):
            epoch, start = sampler.locate(step)
            stop = start + batch_size
            next_part = slice(stop, stop + batch_size)
            trainer._inputs.train.train_batch(epoch, slice(start, stop), next_part)

    load_epochs(0, 1)  # A warm-up.
    start_time = clock()
    load_epochs(1, TIMED_EPOCHS)
    images = TIMED_EPOCHS * sampler.steps_per_epoch * batch_size
    return (clock() - start_time) / images


def predict(folder, model):
    """The seconds of batch prediction, with listing files, starting workers and writing the CSV."""
    # Imports are not timed, here or for the peer. Nor is the conversion that a model needs once.
    import pandas  # noqa: F401
    import torchvision  # noqa: F401

    from pixkiln.tasks.evaluation import scorer
    from pixkiln.tasks.registry.references import resolve_model
    from tests.support import predictions

    scorer.load_engine(Path(model), read_card(Path(model)), 1)
    output = Path(folder).with_name(f"{uuid.uuid4()}.csv")
    start_time = clock()
    predictions.predict(resolve_model(model), folder, output, onnx=True, helpers=True)
    return clock() - start_time


if __name__ == "__main__":
    function_name, *arguments = sys.argv[1:]
    print(json.dumps(globals()[function_name](*arguments)))
