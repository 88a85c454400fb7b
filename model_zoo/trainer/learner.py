"""The network with its optimizers and its moving average: one training step, and its state."""

import copy
import math
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..job import JobSpec
from ..model.objective import Objective
from .augment import mixup_or_cutmix
from .batches import Batches
from .ddp import CompileOptions, DdpStrategy
from .optimizers import lr_factor, set_learning_rates
from .ranks import Ranks
from .sampler import Sampler
from .session import TrainContext, compute_dtype, precision_in, precision_to_store


class ExponentialMovingAverage:
    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network = copy.deepcopy(network)
        """A copy of the network that holds the averaged weights."""
        self._decay = decay

    @torch.no_grad()
    def update(self, network: nn.Module, step: int) -> None:
        # The decay starts low, so that the initial weights are soon forgotten.
        decay = min(self._decay, (1 + step) / (10 + step))
        averaged_floats, averaged_counters = _floats_and_counters(self.network)
        floats, counters = _floats_and_counters(network)
        torch._foreach_lerp_(averaged_floats, floats, 1 - decay)
        if counters:
            torch._foreach_copy_(averaged_counters, counters)


def _floats_and_counters(network: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """Counters, such as batch norm's `num_batches_tracked`, are integers and have no average."""
    tensors = network.state_dict().values()
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    counters = [tensor for tensor in tensors if not tensor.is_floating_point()]
    return floats, counters


class Learner:
    def __init__(
        self,
        network: nn.Module,
        job: JobSpec,
        sampler: Sampler,
        ranks: Ranks,
        objective: Objective,
        state: dict[str, Any] | None,
    ) -> None:
        """`state` is the result of an earlier `state_dict`, to resume from."""
        recipe = job.recipe
        self._network = network
        self._recipe = recipe
        self._sampler = sampler
        self._ranks = ranks
        self.learning_rate = recipe.lr
        """The learning rate of the latest step."""

        max_rank_batch_size = math.ceil(sampler.batch_size / ranks.world_size)
        accumulation_steps = _accumulation_steps(job, max_rank_batch_size)
        _check_batch_size(sampler.batch_size, ranks.world_size, accumulation_steps)
        self._micro_batches = _split_evenly(ranks.shard(sampler.batch_size), accumulation_steps)
        """This rank's micro-batches, as positions in a global batch."""
        self.micro_batch_size = math.ceil(max_rank_batch_size / accumulation_steps)
        self.context = TrainContext(
            job=job,
            ranks=ranks,
            objective=objective,
            dtype=compute_dtype(job, ranks, precision_in(state)),
            accumulation_steps=accumulation_steps,
        )

        self._ema: ExponentialMovingAverage | None = None
        if recipe.average_decay:
            self._ema = ExponentialMovingAverage(network, recipe.average_decay)
        if state:
            network.load_state_dict(state["network"])  # Before the strategy shards it.
            if self._ema is not None:
                self._ema.network.load_state_dict(state["average"])
        self._strategy = _build_strategy(network, self.context)
        if state:
            self._strategy.load_optimizer_states(state["optimizers"])
            if state["scaler"]:
                self._strategy.scaler.load_state_dict(state["scaler"])

    def compile(self, options: CompileOptions | None) -> None:
        """None leaves the step as it is."""
        if options is not None:
            self._strategy.compile(options)

    def eval_network(self) -> AbstractContextManager[nn.Module]:
        """The network to validate and to save. All ranks must call this together."""
        if self._ema is not None:
            return nullcontext(self._ema.network)
        return self._strategy.full_network()

    def state_dict(self) -> dict[str, Any]:
        """All ranks must call this together."""
        return {
            "network": self._strategy.weights(),
            "average": None if self._ema is None else self._ema.network.state_dict(),
            "optimizers": self._strategy.optimizer_states(),
            "scaler": self._strategy.scaler.state_dict(),
            "precision": precision_to_store(self.context.dtype, self._ranks.device),
        }

    def step(self, step: int, batches: Batches) -> Tensor:
        """Train on one global batch. Return this rank's summed loss and correct predictions."""
        epoch, batch_start = self._sampler.locate(step)
        self._seed_dropout(step)
        self._update_learning_rate(step)
        # The strategy averages gradients over ranks. This makes that the global batch's mean.
        loss_scale = self._ranks.world_size / self._sampler.batch_size
        parts = [_offset(positions, batch_start) for positions in self._micro_batches]
        next_step_part = _offset(self._micro_batches[0], batch_start + self._sampler.batch_size)

        totals = torch.zeros(2, device=self._ranks.device)
        for part, next_part in pairwise([*parts, next_step_part]):
            inputs = batches.train_batch(epoch, part, next_part)
            labels = batches.labels[epoch.device_indices[part]]
            loss, correct = self._forward(inputs, labels, step, is_last=part is parts[-1])
            self._strategy.backward(loss * loss_scale)
            totals += torch.stack([loss.detach(), correct])
        self._strategy.step()
        if self._ema is not None:
            self._ema.update(self._network, step)
        return totals

    def _forward(
        self, inputs: Tensor, labels: Tensor, step: int, *, is_last: bool
    ) -> tuple[Tensor, Tensor]:
        """Return a micro-batch's summed loss and its number of correct predictions."""
        if not self._recipe.mix:
            logits = self._strategy.forward(inputs, is_last=is_last).float()
            return self._loss_and_correct(logits, labels)

        mixed_inputs, weight = mixup_or_cutmix(inputs, self._recipe.seed, step)
        logits = self._strategy.forward(mixed_inputs, is_last=is_last).float()
        own_loss, own_correct = self._loss_and_correct(logits, labels)
        other_loss, other_correct = self._loss_and_correct(logits, labels.roll(1))
        loss = weight * own_loss + (1 - weight) * other_loss
        correct = weight * own_correct + (1 - weight) * other_correct
        return loss, correct

    def _loss_and_correct(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        objective = self.context.objective
        loss = objective.summed_loss(logits, labels, self._recipe.label_smoothing)
        correct = objective.is_correct(logits, labels).sum().float()
        return loss, correct

    def _update_learning_rate(self, step: int) -> None:
        factor = lr_factor(self._recipe, step, self._sampler.total_steps)
        epochs_done = step / self._sampler.steps_per_epoch
        set_learning_rates(self._strategy.optimizers, factor, epochs_done)
        self.learning_rate = self._recipe.lr * factor

    def _seed_dropout(self, step: int) -> None:
        """Seed torch at every step, so that a resumed run draws the same dropout masks."""
        device = self._ranks.device
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
        else:
            generator = torch.default_generator
        generator.manual_seed(hash((self._recipe.seed, step, self._ranks.rank)) % 2**63)


def _accumulation_steps(job: JobSpec, rank_batch_size: int) -> int:
    """The number of micro-batches that one rank's part of a batch is split into."""
    max_micro_batch_size = job.recipe.micro_batch_size or rank_batch_size
    steps_needed = math.ceil(rank_batch_size / max_micro_batch_size)
    return max(job.recipe.accumulation, steps_needed) * job.batch_splits


def _check_batch_size(batch_size: int, world_size: int, accumulation_steps: int) -> None:
    if batch_size < 2 * world_size * accumulation_steps:
        raise InputError(
            f"A batch of {batch_size} images cannot be shared by {world_size} rank(s) "
            f"with {accumulation_steps} micro-batch(es) each: each one needs two images. "
            "Raise batch_size, or lower accumulation."
        )


def _split_evenly(positions: range, count: int) -> list[range]:
    boundaries = [len(positions) * number // count for number in range(count + 1)]
    return [positions[start:stop] for start, stop in pairwise(boundaries)]


def _offset(positions: range, offset: int) -> slice:
    return slice(positions.start + offset, positions.stop + offset)


def _build_strategy(network: nn.Module, context: TrainContext) -> DdpStrategy:
    if context.job.strategy == "fsdp":
        from .sharding import FsdpStrategy  # Imports torch.distributed.fsdp, which is slow.

        return FsdpStrategy(network, context)
    if context.job.strategy == "deepspeed":
        from .zero import ZeroStrategy  # The same.

        return ZeroStrategy(network, context)
    return DdpStrategy(network, context)
