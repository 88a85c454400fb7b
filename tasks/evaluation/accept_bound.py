"""The evidence that the decision `accept` needs, and the evidence that refutes it.

Reports use this without importing torch.
"""

import math
from dataclasses import asdict, dataclass, replace

from pixkiln.model_zoo.card import ModelCard

ACCEPT_Z = 1.645
"""The accuracy of accepted images must reach the target with a confidence of 95%."""
_CHANCE = 0.05
_CHECK_KEY = "promise_check"


@dataclass(frozen=True, kw_only=True)
class PromiseCheck:
    """How the test images fared that the fitted threshold accepts. A card's provenance holds it."""

    accepted: int
    accuracy: float | None
    is_refuted: bool
    has_given_split: bool
    """Whether the test split came from the user, and so may be from another source."""


def min_images_to_accept(target: float) -> int:
    """The fewest images, all of them right, whose lower Wilson bound reaches `target`."""
    return math.ceil(ACCEPT_Z**2 * target / (1 - target))


def max_target(images: int) -> float:
    """The inverse of `min_images_to_accept`."""
    return images / (images + ACCEPT_Z**2)


def refutes(accuracy: float, count: float, claim: float) -> bool:
    """Whether `accuracy`, on so many independent images, is below `claim` beyond chance.

    This is the exact one-sided binomial test, in the form that also takes fractional counts.
    """
    from scipy.special import betainc  # Slow to import.

    if accuracy >= claim:
        return False
    return bool(betainc(count * (1 - accuracy), count * accuracy + 1, 1 - claim) < _CHANCE)


def promise_check(card: ModelCard) -> PromiseCheck | None:
    """None if the model never had a threshold, or if no test image has checked it."""
    stored = card.provenance.get(_CHECK_KEY)
    return PromiseCheck(**stored) if stored else None


def with_promise_check(card: ModelCard, check: PromiseCheck | None) -> ModelCard:
    """A model whose promise is refuted loses its threshold, and so accepts nothing."""
    provenance = {key: value for key, value in card.provenance.items() if key != _CHECK_KEY}
    if check:
        provenance[_CHECK_KEY] = asdict(check)
    if check and check.is_refuted and card.calibration:
        card = replace(card, calibration=replace(card.calibration, accept_threshold=None))
    return replace(card, provenance=provenance)
