"""The training loop: step, log, validate, checkpoint, and write the model at the end."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..networks.heads import set_head
from .ddp import CompilePlanner
from .inputs import load_inputs
from .learner import Learner
from .progress import Heartbeat, Progress, StepPlanner, TrainMetrics, log_interval
from .sampler import Sampler
from .session import Outcome, Session, write_outputs
from .validation import is_validation_due, validate


@dataclass(frozen=True, kw_only=True)
class WarmHead:
    """A head that the probe fitted earlier in this job."""

    weights: dict[str, Tensor]
    steps: int
    """The job's steps before this training. Checkpoints count on from there."""
    state: dict[str, Any]
    """Every checkpoint carries this, so that a resumed job need not fit the probe again."""


class Trainer:
    """One rank's part of a job. It resumes from the newest checkpoint, if there is one."""

    def __init__(self, session: Session, warm_head: WarmHead | None = None) -> None:
        job = session.job
        ranks = session.ranks
        self._session = session
        self._warm_head = warm_head
        self._stop = session.stop
        self._job = job
        self._ranks = ranks
        self._heartbeat = Heartbeat(ranks)
        self._progress = Progress()  # Loading the inputs may send heartbeats, which give the step.
        self._inputs = load_inputs(session.folder, job, ranks, self._should_continue)
        if warm_head:
            set_head(self._inputs.network, job.card.network, warm_head.weights)
        self._sampler = Sampler(self._inputs.train.labels.cpu().numpy(), job.recipe, ranks.device)

        learner_state = self._restore_progress()
        self._learner = Learner(
            self._inputs.trainable, job, self._sampler, ranks, session.objective, learner_state
        )
        self._planner = self._step_planner()
        self._resumed_from_step = self._progress.step
        self._heartbeat.last_step = self._progress.step
        self._heartbeat.last_time = time.monotonic()  # Computing features is no part of a step.

        accumulation_steps = self._learner.context.accumulation_steps
        self._compile_planner = CompilePlanner(job, self._progress.step, accumulation_steps)
        self._learner.compile(self._compile_planner.at_start())

        self._log_every = log_interval(job, self._sampler.total_steps)
        batch_size = self._sampler.batch_size
        self._metrics = TrainMetrics(self._progress, self._inputs.train, batch_size, ranks)
        self._last_save_time = time.monotonic()

    def _restore_progress(self) -> dict[str, Any] | None:
        """Resume from the newest checkpoint of training. Returns the learner's state in it."""
        checkpoint = self._session.load_checkpoint()
        has_progress = checkpoint is not None and "progress" in checkpoint
        checkpoint = self._ranks.broadcast(checkpoint if has_progress else None)
        if checkpoint is None:
            return None
        self._progress = Progress(**checkpoint["progress"])
        self._session.earlier_seconds = self._progress.seconds
        learner_state: dict[str, Any] = checkpoint["learner"]
        return learner_state

    def _step_planner(self) -> StepPlanner | None:
        if self._progress.planned_steps is not None:  # A resumed job keeps its plan.
            self._sampler.total_steps = self._progress.planned_steps
            return None
        if self._job.time_limit_seconds is None:
            return None
        # Scoring an image takes about half as long as training on it.
        closing_steps = len(self._inputs.val.labels) / self._sampler.batch_size / 2
        return StepPlanner(self._job.time_limit_seconds, self._sampler.total_steps, closing_steps)

    def run(self) -> bool:
        """Train, and write the model. Returns False if training stopped early on request."""
        finished = self.train()
        if finished:
            self.finish()
        return finished

    def train(self) -> bool:
        """Like `run`, but it writes no model."""
        if self._ranks.any(self._stop.requested):
            return False
        self._emit_start()
        if self._run_steps():
            return True
        self._save_checkpoint()
        self._ranks.emit_from_first("stopped", step=self._progress.step)
        # torchrun ends the other ranks when one exits, so wait until the first has its files saved.
        self._ranks.barrier()
        return False

    def outcome(self) -> Outcome:
        progress = self._progress
        earlier_steps = self._warm_head.steps if self._warm_head else 0
        resumed_from_step = self._resumed_from_step
        return Outcome(
            steps=earlier_steps + progress.step,
            steps_per_epoch=self._sampler.steps_per_epoch,
            kept_epoch=(progress.best_step or progress.step) / self._sampler.steps_per_epoch,
            validation=progress.best,
            resumed_from_step=earlier_steps + resumed_from_step if resumed_from_step else 0,
        )

    def finish(self) -> None:
        """Write the model of the epoch that is kept. All ranks must call this together."""
        with self._learner.eval_network() as network:
            if self._ranks.is_first:
                weights = self._progress.best_weights or network.state_dict()
                self._inputs.trainable.load_state_dict(weights)
                write_outputs(self._session, self._inputs.network, self.outcome())
        self._ranks.barrier()

    def _run_steps(self) -> bool:
        """Run the remaining steps. This and the `_if_due` methods return False to stop."""
        progress = self._progress
        if not self._validate_if_due():  # An earlier attempt may have stopped during validation.
            return False
        while not self._is_finished():
            if steps := self._job.replayed_steps.get(str(progress.step)):
                progress.planned_steps = self._sampler.total_steps = steps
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

    def _validate_if_due(self) -> bool:
        progress = self._progress
        if progress.step == progress.validated_step:
            return True
        if is_validation_due(progress.step, self._sampler):
            has_val_images = len(self._inputs.val.labels) > 0
            if has_val_images and not self._validate():
                return False
            progress.validated_step = progress.step
        self._checkpoint_epoch_if_due()
        return True

    def _checkpoint_epoch_if_due(self) -> None:
        step = self._progress.step
        epochs = self._job.checkpoint_epochs
        if epochs and step % (epochs * self._sampler.steps_per_epoch) == 0:
            self._save_checkpoint()
            if self._job.keep_checkpoints and self._ranks.is_first:
                epoch = step // self._sampler.steps_per_epoch
                self._session.checkpointer.keep(self.outcome().steps, epoch)

    def _validate(self) -> bool:
        """Return False if a stop request interrupted the validation."""
        self._metrics.synchronize()
        context = self._learner.context
        with self._learner.eval_network() as network:
            scores = validate(network, self._inputs.val, context, self._should_continue)
            if scores is None:
                return False
            self._progress.record_validation(network, scores, self._job.recipe)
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
        votes = [self._stop.requested, wants_save]
        times = [now - heartbeat.last_time, self._session.seconds()]
        means = self._ranks.sum(torch.tensor(votes + times)) / self._ranks.world_size
        stop_votes, save_votes, interval_seconds, job_seconds = means.tolist()
        step_seconds = interval_seconds / (step - heartbeat.last_step)
        self._revise_plan(job_seconds)
        seconds_left = step_seconds * (self._sampler.total_steps - step)
        if options := self._compile_planner.after_timing(heartbeat.last_step, seconds_left):
            self._ranks.emit_from_first("compiling")
            self._learner.compile(options)
        heartbeat.send(step, now, step_seconds)
        if stop_votes:
            return False
        if save_votes:
            self._save_checkpoint()
        return True

    def _revise_plan(self, job_seconds: float) -> None:
        progress = self._progress
        if self._planner is None:
            return
        steps = self._planner.revise(progress.step, job_seconds, progress.planned_steps)
        if steps is not None:
            progress.planned_steps = steps
            self._sampler.total_steps = steps
            self._ranks.emit_from_first("plan", step=progress.step, steps=steps)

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
        self._session.note_if_gpus_idle(self._sampler.batch_size)

    def _save_checkpoint(self) -> None:
        self._metrics.synchronize()
        learner_state = self._learner.state_dict()
        if self._ranks.is_first:
            progress_state = {**vars(self._progress), "seconds": self._session.seconds()}
            state = {"progress": progress_state, "learner": learner_state}
            if self._warm_head:
                state["probe"] = self._warm_head.state
            self._session.checkpointer.save(self.outcome().steps, state)
        self._last_save_time = time.monotonic()
