"""Renting the cheapest matching server that is still within a job's budget."""

import logging
from collections.abc import Callable

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._config.targets.clore import CloreTarget
from pixkiln.tasks._launch.backends.clore.api import CloreClient, RateLimitError, RefusalError
from pixkiln.tasks._launch.backends.clore.ledger import Rental, ledger_errors, rentals
from pixkiln.tasks._launch.backends.clore.offers import Offer, matching_offers
from pixkiln.tasks._launch.backends.clore.orders import place_order

log = logging.getLogger(__name__)
_MAX_REFUSALS = 5


def rent_server(
    target: CloreTarget, *, job_id: str, job_key: str, on_recorded: Callable[[Rental], None]
) -> Rental:
    """Try the offers, cheapest first, until one becomes an order.

    `on_recorded` is called for each try, after the ledger is written and before the order is sent.
    """
    _check_ledger(job_key)
    earlier_rentals = rentals(job_key)
    budget_left = (target.budget or 0) - sum(rental.cost for rental in earlier_rentals)
    failed_servers = {rental.server for rental in earlier_rentals if rental.failed}

    offers, summary = matching_offers(CloreClient(target.api_url).servers(), target)
    offers = [offer for offer in offers if offer.server not in failed_servers]
    if not offers:
        raise PixkilnError(f"Clore has no server left for this job. {summary}")
    offers = [offer for offer in offers if _min_budget(offer, target) < budget_left]
    if not offers:
        raise PixkilnError(over_budget_message(target, job_key))

    for _ in range(_MAX_REFUSALS):
        offer = offers[0]
        try:
            rental = place_order(
                offer,
                target,
                job_id=job_id,
                job_key=job_key,
                budget=budget_left,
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
            log.info(
                f"Rented server {offer.server} as order {rental.order}: {offer.gpus} x "
                f"{offer.gpu_type} at ${offer.price_per_hour:.3f} an hour."
            )
            return rental
    raise PixkilnError(last_error)


def _check_ledger(job_key: str) -> None:
    """A damaged record of this job may hide an open order, and hides what the job has spent."""
    own_errors = ledger_errors(job_key)
    if own_errors:
        raise PixkilnError(f"This job rents no other server for now. {' '.join(own_errors)}")
    for error in ledger_errors():
        log.warning(error)


def _min_budget(offer: Offer, target: CloreTarget) -> float:
    """The cost of `reserve_seconds`, in which nothing is trained, and of as long again."""
    return 2 * target.reserve_seconds * offer.price_per_hour / 3600


def over_budget_message(target: CloreTarget, job_key: str) -> str:
    spent = sum(rental.cost for rental in rentals(job_key))
    return (
        f"The budget of ${target.budget:g} buys no more training: the job has spent "
        f"${spent:.2f}. The same run with a higher budget resumes it."
    )
