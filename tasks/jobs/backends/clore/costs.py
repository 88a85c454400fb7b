"""What a rental is likely to cost, and the most that it can cost if the worker's machine dies.

Clore ends an on-demand order by itself after the `rental_hours` of its request. It ignores that
field on the spot market, where only the server's maximum rental length ends an order.
"""

import math
from dataclasses import dataclass

from pixkiln.tasks.config.targets.clore import CloreTarget
from pixkiln.tasks.jobs.backends.clore.offers import Offer

_CREATION_FEE_DOLLARS = 0.10
"""That of an on-demand order. A spot order's is lower."""
_MAX_RENTAL_HOURS = 3000
"""Clore's own limit, for a server that states none."""
_ASSUMED_MBPS = 100
"""For a server that states no download speed."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What is known about a job before a server is rented for it."""

    upload_bytes: int = 0
    time_limit_seconds: float | None = None


def transfer_seconds(offer: Offer, target: CloreTarget, workload: Workload) -> float:
    """The billed time before training starts: pulling the image and receiving the job's files."""
    megabits = 8 * (1000 * target.image_gb + workload.upload_bytes / 1e6)
    return megabits / (offer.download_mbps or _ASSUMED_MBPS)


def likely_cost(offer: Offer, target: CloreTarget, workload: Workload) -> float:
    """In dollars, without the creation fee. Training is taken to last as long on any GPU."""
    training_seconds = workload.time_limit_seconds or 60 * target.expected_minutes
    seconds = transfer_seconds(offer, target, workload) + training_seconds
    return offer.price_per_hour * seconds / 3600


def ranked(offers: list[Offer], target: CloreTarget, workload: Workload) -> list[Offer]:
    """Lowest likely cost first. A driver of unknown version may be too old, so it comes last."""

    def rank(offer: Offer) -> tuple[bool, float, float]:
        return offer.cuda_version is None, likely_cost(offer, target, workload), -offer.reliability

    return sorted(offers, key=rank)


def min_budget(offer: Offer, target: CloreTarget, workload: Workload) -> float:
    """The cost of the time in which nothing is trained, and of `reserve_seconds` of training."""
    seconds = 2 * target.reserve_seconds
    if offer.download_mbps:
        seconds += transfer_seconds(offer, target, workload)
    return offer.price_per_hour * seconds / 3600


def max_rental_hours(offer: Offer) -> float:
    return offer.max_hours or _MAX_RENTAL_HOURS


def rental_hours(offer: Offer, budget: float) -> int:
    """The term to order: the fewest whole hours that outlast the budget, if the server allows."""
    hours = math.ceil(budget / offer.price_per_hour)
    return max(1, min(hours, int(max_rental_hours(offer))))


def worst_case_sentence(price_per_hour: float, hours: float) -> str:
    dollars = price_per_hour * hours + _CREATION_FEE_DOLLARS
    return (
        f"Worst case, if this worker's machine dies: Clore ends the order after {hours:g} h, "
        f"and bills ${dollars:,.2f}."
    )


def worst_case_of_offer(offer: Offer, target: CloreTarget, budget: float) -> str:
    hours = max_rental_hours(offer) if target.spot else rental_hours(offer, budget)
    return worst_case_sentence(offer.price_per_hour, hours)


def worst_case_of_settings(target: CloreTarget) -> str:
    """The bound over every server that the settings allow. It needs no look at the marketplace."""
    budget = target.budget or 0
    affordable_price = 3600 * budget / (2 * target.reserve_seconds)
    price = min(affordable_price, target.max_price or math.inf)
    if target.spot:
        dollars = price * _MAX_RENTAL_HOURS
        reason = "Only the server's maximum rental length limits a spot order"
    else:
        dollars = budget + price
        reason = "Clore ends the order within an hour after the budget is spent"
    return (
        f"{reason}. So if this worker's machine dies, a server at up to ${price:,.2f} an hour "
        f"(max_price) bills ${dollars + _CREATION_FEE_DOLLARS:,.2f} at most."
    )
