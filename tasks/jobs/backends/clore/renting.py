"""Renting the server on which a job is likely to cost least, and bidding on the spot market."""

import logging
import math
from collections.abc import Callable
from typing import Any

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.config.targets.clore import CloreTarget
from pixkiln.tasks.jobs.backends.clore import costs
from pixkiln.tasks.jobs.backends.clore.api import (
    CloreClient,
    NoAnswerError,
    RateLimitError,
    RefusalError,
    read_field,
    read_number,
)
from pixkiln.tasks.jobs.backends.clore.costs import Workload
from pixkiln.tasks.jobs.backends.clore.ledger import Rental, ledger_errors, rentals
from pixkiln.tasks.jobs.backends.clore.offers import Offer, matching_offers
from pixkiln.tasks.jobs.backends.clore.orders import place_order

_RAISE_FACTOR = 1.02
"""Clore wants 1% over the highest bid. The rest allows for a move of the exchange rate."""

log = logging.getLogger(__name__)
_MAX_REFUSALS = 5
_MAX_SPOT_LOOKUPS = 20


def winning_offer(offer: Offer, spot_market: Any, target: CloreTarget) -> Offer | None:
    """The offer at a bid that beats all others. None if that is over a limit on its price."""
    rival_coins = _highest_bid_dollars(spot_market, offer, target) / offer.dollars_per_coin
    coins = rival_coins * max(_RAISE_FACTOR, 1 + target.spot_premium)
    if coins <= offer.listed_price:
        return offer
    raised = offer.at_price(coins)
    limit = min(target.max_price or math.inf, offer.on_demand_per_hour or math.inf)
    return raised if raised.price_per_hour <= limit else None


def _highest_bid_dollars(spot_market: Any, offer: Offer, target: CloreTarget) -> float:
    bids = read_field(spot_market, "offers")
    highest = 0.0
    for bid in bids if isinstance(bids, list) else []:
        currency = str(read_field(bid, "currency") or target.currency)
        if currency == target.currency:
            dollars_per_coin = offer.dollars_per_coin
        else:
            dollars_per_coin = read_number(spot_market, "currency_rates_in_usd", currency)
        highest = max(highest, read_number(bid, "bid") * dollars_per_coin)
    return highest


def rent_server(
    target: CloreTarget,
    workload: Workload,
    *,
    job_id: str,
    job_key: str,
    on_recorded: Callable[[Rental], None],
) -> Rental:
    """Try the offers in order, until one becomes an order.

    `on_recorded` is called for each try, after the ledger is written and before the order is sent.
    """
    _check_ledger(job_key)
    budget = _budget_left(target, job_key)
    offers = choose_offers(target, workload, job_key, with_bids=target.spot)
    _check_balance(target, budget, offers[0].dollars_per_coin)

    for _ in range(_MAX_REFUSALS):
        offer = offers[0]
        try:
            rental = place_order(
                offer,
                target,
                job_id=job_id,
                job_key=job_key,
                budget=budget,
                on_recorded=on_recorded,
            )
            if rental.order is None:
                raise RefusalError(f"No order appeared in {target.order_seconds:g} s.")
        except RefusalError as error:
            last_error = f"Server {offer.server} was not rented. {error}"
            log.warning(last_error)
            if not isinstance(error, RateLimitError):  # After that, the same offer is tried again.
                offers.pop(0)
            if not offers:
                break
        else:
            log.info(f"Rented {describe_offer(offer)}, as order {rental.order}.")
            _log_worst_case(rental, offer)
            return rental
    raise PixkilnError(last_error)


def choose_offers(
    target: CloreTarget, workload: Workload, job_key: str, *, with_bids: bool = False
) -> list[Offer]:
    """The offers that the job can afford, best first. Raises PixkilnError if there is none.

    `with_bids` raises spot prices above other renters' bids. Only that needs the API key.
    """
    client = CloreClient(target.api_url)
    failed_servers = {rental.server for rental in rentals(job_key) if rental.failed}
    offers, summary = matching_offers(client.servers(), target)
    offers = [offer for offer in offers if offer.server not in failed_servers]
    if not offers:
        raise PixkilnError(f"Clore has no server left for this job. {summary}")

    offers = costs.ranked(offers, target, workload)
    if with_bids:
        offers = costs.ranked(_with_winning_bids(client, offers, target), target, workload)
    budget = _budget_left(target, job_key)
    offers = [offer for offer in offers if costs.min_budget(offer, target, workload) < budget]
    if not offers:
        raise PixkilnError(over_budget_message(target, job_key))
    return offers


def describe_offer(offer: Offer) -> str:
    gpus = f"{offer.gpus} x {offer.gpu_type}"
    return f"server {offer.server}, with {gpus} at ${offer.price_per_hour:.3f} an hour"


def _budget_left(target: CloreTarget, job_key: str) -> float:
    return (target.budget or 0) - sum(rental.cost for rental in rentals(job_key))


def _with_winning_bids(
    client: CloreClient, offers: list[Offer], target: CloreTarget
) -> list[Offer]:
    """Each look-up takes a second, so only as many offers are priced as may be tried."""
    winning = []
    for offer in offers[:_MAX_SPOT_LOOKUPS]:
        raised = winning_offer(offer, client.spot_market(offer.server), target)
        if raised:
            winning.append(raised)
        if len(winning) == _MAX_REFUSALS:
            break
    if not winning:
        raise PixkilnError(
            "On the best spot servers, other renters bid more than max_price or the on-demand "
            "price. Raise max_price, or rent on demand."
        )
    return winning


def _check_balance(target: CloreTarget, budget: float, dollars_per_coin: float) -> None:
    """A wallet that runs empty would end the order without a last checkpoint."""
    try:
        balance = CloreClient(target.api_url).balance(target.currency) * dollars_per_coin
    except NoAnswerError as error:  # Clore itself refuses an order from an empty wallet.
        log.warning(f"The wallet's balance could not be checked. {error}")
        return
    committed = sum(
        max(0, rental.budget - rental.cost)
        for rental in rentals()
        if not rental.ended and rental.target.currency == target.currency
    )
    if balance >= budget + committed:
        return
    others = f", and other open rentals ${committed:,.2f}" if committed else ""
    raise PixkilnError(
        f"Your {target.currency} wallet at Clore has a balance of ${balance:,.2f}, but this job "
        f"may spend ${budget:,.2f}{others}. Add funds, lower the budget, or set the target's "
        "currency to another wallet. Nothing was ordered."
    )


def _log_worst_case(rental: Rental, offer: Offer) -> None:
    """This trusts the end time that Clore lists for the order, and not the one that was sent."""
    if rental.listed_hours is None:
        worst_case = costs.worst_case_sentence(offer.price_per_hour, costs.max_rental_hours(offer))
        log.warning(f"Only the server's maximum rental length limits this order. {worst_case}")
    else:
        log.info(costs.worst_case_sentence(offer.price_per_hour, rental.listed_hours))


def _check_ledger(job_key: str) -> None:
    """A damaged record of this job may hide an open order, and hides what the job has spent."""
    own_errors = ledger_errors(job_key)
    if own_errors:
        raise PixkilnError(f"This job cannot rent another server yet. {' '.join(own_errors)}")
    for error in ledger_errors():
        log.warning(error)


def over_budget_message(target: CloreTarget, job_key: str) -> str:
    spent = sum(rental.cost for rental in rentals(job_key))
    return (
        f"The budget of ${target.budget:g} is too low for more training: the job has spent "
        f"${spent:.2f}. To resume it, run it again with a higher budget."
    )
