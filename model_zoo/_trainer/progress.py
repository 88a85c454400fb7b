"""How far a run has come, and its best epoch so far."""

from dataclasses import dataclass, field

from torch import Tensor, nn


def empty_window() -> list[float]:
    return [0.0] * 5


@dataclass(kw_only=True)
class Progress:
    """Checkpoints store these fields by name, so the names cannot change."""

    step: int = 0
    """The number of optimizer steps that are done."""
    validated_step: int = 0
    """The step of the last validation."""
    seconds: float = 0.0
    """The training time of earlier attempts."""
    window: list[float] = field(default_factory=empty_window)
    """Sums since the last logged point: loss, correct predictions, steps, seconds, data wait."""
    best: dict[str, float] | None = None
    """The best validation scores."""
    best_step: int = 0
    best_weights: dict[str, Tensor] | None = None
    epochs_without_gain: int = 0
    """For early stopping."""
    planned_steps: int | None = None
    """The number of steps that fit in the time limit."""

    def record_validation(self, network: nn.Module, scores: dict[str, float], metric: str) -> None:
        """Keep a copy of the weights if they are the best so far."""
        if not self._is_best(scores, metric):
            self.epochs_without_gain += 1
            return
        weights = network.state_dict()
        self.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        self.best = scores
        self.best_step = self.step
        self.epochs_without_gain = 0

    def _is_best(self, scores: dict[str, float], metric: str) -> bool:
        if not self.best:
            return True
        if scores[metric] == self.best[metric]:
            return scores["loss"] < self.best["loss"]
        return scores[metric] > self.best[metric]
