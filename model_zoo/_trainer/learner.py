"""The network with its optimizers: one step of learning, and the state that a resume needs."""

import copy
import math
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._errors import InputError
from .._job import JobSpec
from .augment import mix
from .batches import Batches
from .optimizers import rate_factor, set_rates
from .order import Order
from .ranks import Ranks
from .replicated import Replicated, Terms


class Learner:
    def __init__(
        self,
        network: nn.Module,
        job: JobSpec,
        order: Order,
        ranks: Ranks,
        stored: dict[str, Any] | None,
    ) -> None:
        """`stored` is an earlier `state_dict`."""
        recipe = job.recipe
        self._network, self._recipe, self._order, self._ranks = network, recipe, order, ranks
        self.dtype, self.rate = _compute_type(job, ranks.device), recipe.lr
        most = math.ceil(order.batch_size / ranks.count)
        passes = max(recipe.accumulation, math.ceil(most / (recipe.micro_batch_size or most)))
        passes *= job.batch_splits
        if order.batch_size < 2 * ranks.count * passes:
            raise InputError(
                f"A batch of {order.batch_size} images cannot be shared by {ranks.count} rank(s) "
                f"with {passes} pass(es) each: every pass needs two images."
            )
        share = ranks.share(order.batch_size)
        self._passes = [
            share[len(share) * i // passes : len(share) * (i + 1) // passes] for i in range(passes)
        ]
        self.micro_batch_size = math.ceil(most / passes)

        self._average = copy.deepcopy(network) if recipe.average_decay else None
        if stored:
            network.load_state_dict(stored["network"])  # Before it is shared out.
            if self._average is not None:
                self._average.load_state_dict(stored["average"])
        self.terms = Terms(job=job, ranks=ranks, dtype=self.dtype, passes=passes)
        self._strategy = _strategy(job)(network, self.terms)
        if stored:
            self._strategy.load_optimizer_states(stored["optimizers"])
            if stored["scaler"]:
                self._strategy.scaler.load_state_dict(stored["scaler"])

    def compile(self) -> None:
        self._strategy.compile()

    def product(self) -> AbstractContextManager[nn.Module]:
        """What is validated and saved. All ranks must ask for it together."""
        average = self._average
        return self._strategy.whole_network() if average is None else nullcontext(average)

    def step(self, step: int, batches: Batches) -> Tensor:
        """Learn from one global batch. Returns this rank's summed loss and right answers."""
        recipe, order = self._recipe, self._order
        epoch, start = order.locate(step)
        self._seed_dropout(step)
        factor = rate_factor(recipe, step, order.steps)
        set_rates(self._strategy.optimizers, factor, step / order.steps_per_epoch)
        self.rate = recipe.lr * factor
        totals = torch.zeros(2, device=self._ranks.device)
        parts = [slice(start + part.start, start + part.stop) for part in self._passes]
        parts.append(slice(parts[0].start + order.batch_size, parts[0].stop + order.batch_size))
        for here, following in pairwise(parts):
            inputs = batches.drawn(epoch, here, following)
            labels = batches.labels[epoch.device_indices[here]]
            loss, right = self._summed_loss(inputs, labels, step, last=following is parts[-1])
            # Gradients are averaged over ranks; this makes it the mean over the global batch.
            self._strategy.backward(loss * (self._ranks.count / order.batch_size))
            totals += torch.stack([loss.detach(), right])
        self._strategy.step()
        if self._average is not None:
            _blend(
                self._average, self._network, min(recipe.average_decay, (1 + step) / (10 + step))
            )
        return totals

    def _summed_loss(
        self, inputs: Tensor, labels: Tensor, step: int, *, last: bool
    ) -> tuple[Tensor, Tensor]:
        targets = [(labels, 1.0)]
        if self._recipe.mix:
            inputs, own = mix(inputs, self._recipe.seed, step)
            targets = [(labels, own), (labels.roll(1), 1 - own)]
        logits = self._strategy.forward(inputs, last=last).float()
        smoothing, guesses = self._recipe.label_smoothing, logits.argmax(1)
        losses = [
            share * functional.cross_entropy(logits, t, reduction="sum", label_smoothing=smoothing)
            for t, share in targets
        ]
        right = [share * (guesses == t).sum() for t, share in targets]
        return sum(losses[1:], losses[0]), sum(right[1:], right[0])

    def _seed_dropout(self, step: int) -> None:
        device = self._ranks.device
        on_gpu = device.type == "cuda"
        generator = (
            torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        )
        generator.manual_seed(hash((self._recipe.seed, step, self._ranks.rank)) % 2**63)

    def state_dict(self) -> dict[str, Any]:
        """All ranks must ask for it together."""
        return {
            "network": self._strategy.weights(),
            "average": None if self._average is None else self._average.state_dict(),
            "optimizers": self._strategy.optimizer_states(),
            "scaler": self._strategy.scaler.state_dict(),
        }


def _strategy(job: JobSpec) -> type[Replicated]:
    if job.strategy == "fsdp":
        from .fsdp import FullySharded

        return FullySharded
    if job.strategy == "deepspeed":
        from .zero import Zero

        return Zero
    return Replicated


def _compute_type(job: JobSpec, device: torch.device) -> torch.dtype:
    recipe = job.recipe
    if recipe.precision != "auto":
        types = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
        return types[recipe.precision]
    if device.type == "cpu":
        return torch.float32
    if torch.cuda.get_device_capability(device)[0] >= 8:
        return torch.bfloat16
    return torch.float16 if job.strategy == "ddp" else torch.float32  # Only DDP scales the loss.


@torch.no_grad()
def _blend(average: nn.Module, network: nn.Module, decay: float) -> None:
    pairs = list(zip(average.state_dict().values(), network.state_dict().values(), strict=True))
    kept, new = zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True)
    torch._foreach_lerp_(kept, new, 1 - decay)
    if counters := [pair for pair in pairs if not pair[0].is_floating_point()]:
        kept, new = zip(*counters, strict=True)
        torch._foreach_copy_(kept, new)
