"""The network with its optimizers: one step of learning, and the state that a resume needs."""

import copy
import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from .._errors import InputError
from .._recipes import Recipe
from .augment import mix
from .batches import Batches
from .optimizers import build_optimizers, rate_factor, set_rates
from .order import Order
from .ranks import Ranks


class Learner:
    def __init__(
        self, network: nn.Module, recipe: Recipe, order: Order, ranks: Ranks, batch_splits: int
    ) -> None:
        self.network, self._recipe, self._order, self._ranks = network, recipe, order, ranks
        self._parallel = ranks.parallel(network)
        self._optimizers = build_optimizers(network, recipe)
        self.dtype = _compute_type(recipe, ranks.device)
        self._scaler = torch.amp.GradScaler(ranks.device.type, enabled=self.dtype == torch.float16)
        self._average = copy.deepcopy(network) if recipe.average_decay else None
        self.rate = recipe.lr

        most = math.ceil(order.batch_size / ranks.count)
        passes = max(recipe.accumulation, math.ceil(most / (recipe.micro_batch_size or most)))
        passes *= batch_splits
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

    @property
    def product(self) -> nn.Module:
        """What is validated and saved."""
        return self.network if self._average is None else self._average

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._ranks.device.type, self.dtype, self.dtype != torch.float32)

    def step(self, step: int, batches: Batches) -> Tensor:
        """Learn from one global batch. Returns this rank's summed loss and right answers."""
        recipe, order = self._recipe, self._order
        epoch, start = order.locate(step)
        self._seed_dropout(step)
        factor = rate_factor(recipe, step, order.steps)
        set_rates(self._optimizers, factor, step / order.steps_per_epoch)
        self.rate = recipe.lr * factor
        totals = torch.zeros(2, device=self._ranks.device)
        for part in self._passes:
            here = slice(start + part.start, start + part.stop)
            inputs, labels = batches.drawn(epoch, here), batches.labels[epoch.device_indices[here]]
            ddp = self._parallel
            quiet = isinstance(ddp, DistributedDataParallel) and part is not self._passes[-1]
            with ddp.no_sync() if quiet else nullcontext():  # type: ignore[operator]
                loss, right = self._summed_loss(inputs, labels, step)
                # DDP averages over ranks; this makes it the mean over the global batch.
                self._scaler.scale(loss * (self._ranks.count / order.batch_size)).backward()
            totals += torch.stack([loss.detach(), right])
        for optimizer in self._optimizers:
            self._scaler.step(optimizer)
            optimizer.zero_grad()
        self._scaler.update()
        if self._average is not None:
            _blend(self._average, self.network, min(recipe.average_decay, (1 + step) / (10 + step)))
        return totals

    def _summed_loss(self, inputs: Tensor, labels: Tensor, step: int) -> tuple[Tensor, Tensor]:
        targets = [(labels, 1.0)]
        if self._recipe.mix:
            inputs, own = mix(inputs, self._recipe.seed, step)
            targets = [(labels, own), (labels.roll(1), 1 - own)]
        with self.autocast():
            logits = self._parallel(inputs).float()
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
        return {
            "network": self.network.state_dict(),
            "average": None if self._average is None else self._average.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        if self._average is not None:
            self._average.load_state_dict(state["average"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def _compute_type(recipe: Recipe, device: torch.device) -> torch.dtype:
    if recipe.precision != "auto":
        types = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
        return types[recipe.precision]
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


@torch.no_grad()
def _blend(average: nn.Module, network: nn.Module, decay: float) -> None:
    for kept, new in zip(average.state_dict().values(), network.state_dict().values(), strict=True):
        if kept.is_floating_point():
            kept.lerp_(new, 1 - decay)
        else:
            kept.copy_(new)
