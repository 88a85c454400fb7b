"""The training loop: step, log, validate, checkpoint, and write the model at the end."""

import time
from pathlib import Path

import torch
from torch import Tensor

from .._atomic import write_json
from .._card import SEEN_FILE
from .._errors import PixkilnError
from .._events import emit
from .._job import CHECKPOINT_FOLDER, MODEL_FOLDER, RESULT_FILE, JobSpec
from .._weights import write_model
from .checkpoint import Checkpointer
from .heartbeat import Heartbeat
from .inputs import load_inputs
from .learner import Learner
from .progress import Progress
from .ranks import Ranks
from .sampler import Sampler
from .stopping import StopRequest
from .train_metrics import TrainMetrics
from .validation import validate

_STEPS_BEFORE_TIMING = 20
"""The first steps are slow, so the decision to compile does not time them."""
_MIN_SECONDS_TO_COMPILE = 600


class Trainer:
    """One rank's part of a job. It resumes from the newest checkpoint, if there is one."""

    def __init__(self, folder: Path, stop: StopRequest) -> None:
        job = JobSpec.read(folder)
        ranks = Ranks(job.use_gpu, needs_group=job.strategy != "ddp")
        self._folder = folder
        self._stop = stop
        self._job = job
        self._ranks = ranks
        self._start_time = time.monotonic()
        self._heartbeat = Heartbeat(ranks)
        self._progress = Progress()  # Loading the inputs may send heartbeats, which give the step.
        self._inputs = load_inputs(folder, job, ranks, self._should_continue)
        self._sampler = Sampler(self._inputs.train.labels.cpu().numpy(), job.recipe, ranks.device)

        self._checkpointer = Checkpointer(folder / CHECKPOINT_FOLDER, job.identity)
        # Only the first rank reads the checkpoint, so the nodes need no shared disk.
        checkpoint = ranks.broadcast(self._checkpointer.load() if ranks.is_first else None)
        learner_state = None
        if checkpoint is not None:
            self._progress = Progress(**checkpoint["progress"])
            learner_state = checkpoint["learner"]
        self._learner = Learner(self._inputs.trainable, job, self._sampler, ranks, learner_state)
        self._resumed_from_step = self._progress.step
        self._heartbeat.last_step = self._progress.step
        self._heartbeat.last_time = time.monotonic()  # Computing features is no part of a step.

        compile_mode = job.recipe.compile if job.strategy == "ddp" else "never"
        self._may_compile = compile_mode == "auto" and job.use_gpu
        if compile_mode == "always":
            self._learner.compile()

        self._log_every = _log_interval(job, self._sampler.total_steps)
        batch_size = self._sampler.batch_size
        self._metrics = TrainMetrics(self._progress, self._inputs.train, batch_size, ranks)
        self._last_save_time = time.monotonic()

    def run(self) -> bool:
        """Return True if training finished, and False if it stopped early on request."""
        if self._ranks.any(self._stop.requested):
            return False
        self._emit_start()
        finished = self._train()
        if finished:
            with self._learner.eval_network() as network:
                if self._ranks.is_first:
                    self._write_outputs(self._progress.best_weights or network.state_dict())
        else:
            self._save_checkpoint()
            self._ranks.emit_from_first("stopped", step=self._progress.step)
        # torchrun ends the other ranks when one exits, so wait until the first has its files saved.
        self._ranks.barrier()
        return finished

    def _train(self) -> bool:
        """Run the remaining steps. This and the `_if_due` methods return False to stop."""
        progress = self._progress
        if not self._validate_if_due():  # An earlier attempt may have stopped during validation.
            return False
        while not self._is_finished():
            self._metrics.add(self._learner.step(progress.step, self._inputs.train))
            progress.step += 1
            is_last_step = progress.step == self._sampler.total_steps
            if progress.step % self._log_every == 0 or is_last_step:
                self._metrics.log(self._learner.learning_rate)
            if not self._validate_if_due():
                return False
            if not self._heartbeat_if_due():
                return False
        return True

    def _is_finished(self) -> bool:
        patience = self._job.recipe.patience
        if patience and self._progress.epochs_without_gain >= patience:
            return True
        return self._progress.step >= self._sampler.total_steps

    def _is_validation_due(self) -> bool:
        step = self._progress.step
        if step == self._progress.validated_step:
            return False
        steps_left = self._sampler.total_steps - step
        if steps_left == 0:
            return True
        steps_per_epoch = self._sampler.steps_per_epoch
        # A validation is skipped when the final one is less than half an epoch away.
        return step % steps_per_epoch == 0 and 2 * steps_left >= steps_per_epoch

    def _validate_if_due(self) -> bool:
        if not self._is_validation_due():
            return True
        has_val_images = len(self._inputs.val.labels) > 0
        if has_val_images and not self._validate():
            return False
        step = self._progress.step
        self._progress.validated_step = step
        epochs = self._job.checkpoint_epochs
        if epochs and step % (epochs * self._sampler.steps_per_epoch) == 0:
            self._save_checkpoint()
        return True

    def _validate(self) -> bool:
        """Return False if a stop request interrupted the validation."""
        self._metrics.synchronize()
        context = self._learner.context
        with self._learner.eval_network() as network:
            scores = validate(network, self._inputs.val, context, self._should_continue)
            if scores is None:
                return False
            self._progress.record_validation(network, scores, self._job.recipe.metric)
        self._metrics.restart_clock()
        values = {f"val_{name}": score for name, score in scores.items()}
        self._ranks.emit_from_first("metrics", step=self._progress.step, values=values)
        return True

    def _heartbeat_if_due(self) -> bool:
        """About once a second, the ranks check the loss and agree whether to checkpoint or stop."""
        step = self._progress.step
        heartbeat = self._heartbeat
        if not heartbeat.is_due(step) or self._is_finished():
            return True
        self._metrics.synchronize()
        now = time.monotonic()
        wants_save = now - self._last_save_time >= self._job.checkpoint_seconds
        local_values = torch.tensor([self._stop.requested, wants_save, now - heartbeat.last_time])
        stop_votes, save_votes, summed_seconds = self._ranks.sum(local_values).tolist()
        step_seconds = summed_seconds / self._ranks.world_size / (step - heartbeat.last_step)
        self._compile_if_worthwhile(step_seconds)
        heartbeat.send(step, now, step_seconds)
        if stop_votes:
            return False
        if save_votes:
            self._save_checkpoint()
        return True

    def _compile_if_worthwhile(self, step_seconds: float) -> None:
        """This is decided once, from numbers that are equal on all ranks."""
        is_warm = self._heartbeat.last_step >= self._resumed_from_step + _STEPS_BEFORE_TIMING
        if self._may_compile and is_warm:
            self._may_compile = False
            steps_left = self._sampler.total_steps - self._progress.step
            if step_seconds * steps_left > _MIN_SECONDS_TO_COMPILE:
                self._learner.compile()

    def _should_continue(self) -> bool:
        """Called during long work between steps. It also keeps the heartbeat going."""
        self._heartbeat.send_if_overdue(self._progress.step)
        return not self._stop.requested

    def _emit_start(self) -> None:
        self._ranks.emit_from_first(
            "start",
            step=self._progress.step,
            steps=self._sampler.total_steps,
            steps_per_epoch=self._sampler.steps_per_epoch,
            ranks=self._ranks.world_size,
            device=torch.cuda.get_device_name() if self._job.use_gpu else "CPU",
            precision=str(self._learner.context.dtype).removeprefix("torch."),
            micro_batch_size=self._learner.micro_batch_size,
        )

    def _save_checkpoint(self) -> None:
        self._metrics.synchronize()
        learner_state = self._learner.state_dict()
        if self._ranks.is_first:
            progress_state = {**vars(self._progress), "seconds": self._train_seconds()}
            state = {"progress": progress_state, "learner": learner_state}
            self._checkpointer.save(self._progress.step, state)
        self._last_save_time = time.monotonic()

    def _write_outputs(self, trained_weights: dict[str, Tensor]) -> None:
        """Write the model folder, and then `result.json`."""
        progress = self._progress
        train_seconds = self._train_seconds()
        self._inputs.trainable.load_state_dict(trained_weights)
        weights = self._inputs.network.state_dict()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise PixkilnError("The weights are not finite. Lower lr, or set precision to fp32.")
        seen = (self._folder / SEEN_FILE).read_bytes()
        card = write_model(self._folder / MODEL_FOLDER, self._job.card, weights, seen)
        kept_step = progress.best_step or progress.step
        result = {
            "steps": progress.step,
            "steps_per_epoch": self._sampler.steps_per_epoch,
            "kept_epoch": kept_step / self._sampler.steps_per_epoch,
            "validation": progress.best,
            "train_seconds": train_seconds,
            "resumed_from_step": self._resumed_from_step,
            "weights_sha256": card.weights_sha256,
        }
        write_json(self._folder / RESULT_FILE, result)
        emit("done", step=progress.step)

    def _train_seconds(self) -> float:
        """The time of this attempt and of all earlier ones."""
        return self._progress.seconds + time.monotonic() - self._start_time


def _log_interval(job: JobSpec, total_steps: int) -> int:
    """The number of steps between logged points."""
    if job.log_every:
        return job.log_every
    min_steps = 10 if job.use_gpu else 1  # Logging a point waits for the GPU.
    return max(min_steps, min(50, total_steps // 100))
