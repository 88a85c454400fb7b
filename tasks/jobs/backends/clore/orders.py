"""Placing an order exactly once, finding it in Clore's list, and cancelling it.

Clore's reply does not contain the new order's id. The order is therefore recognised by its server,
its image and its time. No other order of the account is ever touched.
"""

import logging
import shutil
import subprocess
import time
import uuid
from collections.abc import Callable
from dataclasses import replace

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.config.targets.clore import CloreTarget
from pixkiln.tasks.jobs.backends.clore.api import (
    CloreClient,
    NoAnswerError,
    Order,
    RefusalError,
    read_number,
)
from pixkiln.tasks.jobs.backends.clore.costs import rental_hours
from pixkiln.tasks.jobs.backends.clore.ledger import Rental, read_rental, rentals
from pixkiln.tasks.jobs.backends.clore.offers import Offer
from pixkiln.tasks.runtime.home import lock

log = logging.getLogger(__name__)
KEY_FILE = "key"
"""The private SSH key that is made for one rental, in that rental's folder."""
_MAX_CLOCK_SKEW_SECONDS = 300
"""How far this machine's clock may be from Clore's."""
_MAX_TIMESTAMP_IN_SECONDS = 1e11
"""A larger Unix time is taken to be in milliseconds."""


def place_order(
    offer: Offer,
    target: CloreTarget,
    *,
    job_id: str,
    job_key: str,
    budget: float,
    on_recorded: Callable[[Rental], None],
) -> Rental:
    """Record the rental in the ledger, call `on_recorded`, and only then send the order.

    Raises RefusalError only if Clore refuses the order itself. Returns an ended rental if the
    request got no answer and no order appears. Only in these two cases may another order follow.
    """
    client = CloreClient(target.api_url)
    with lock("clore-orders"):  # Otherwise two jobs of this home could claim the same order.
        earlier_orders = [
            order["id"] for order in client.all_orders() if _server_of(order) == offer.server
        ]
        rental = Rental(
            id=f"{job_key}-{uuid.uuid4().hex[:8]}",
            job_id=job_id,
            job_key=job_key,
            settings=target.model_dump(),
            server=offer.server,
            gpus=offer.gpus,
            price_per_hour=offer.price_per_hour,
            dollars_per_coin=offer.dollars_per_coin,
            budget=budget,
            earlier_orders=earlier_orders,
        )
        request = _order_request(offer, target, budget, public_key=_make_ssh_key(rental))

        def record_rental() -> None:
            replace(rental, began=time.time()).save()
            on_recorded(rental)

        try:
            client.create(request, before_sending=record_rental)
        except NoAnswerError as error:
            log.warning(f"{error} Looking for the order; it is not sent again.")
            return wait_for_order(read_rental(rental.id))
        except RefusalError:  # An order that appears on this server now is somebody else's.
            _mark_ended(rental)
            raise
        return _wait_for_accepted_order(read_rental(rental.id))


def _wait_for_accepted_order(rental: Rental) -> Rental:
    """An order that Clore has accepted may be open even if its list does not show it as ours."""
    rental = wait_for_order(rental)
    if rental.order is None:
        raise PixkilnError(
            f"Clore accepted an order for server {rental.server}, but did not list it within "
            f"{rental.target.order_seconds:g} s. It may cost money: look for it in Clore's "
            "console, and cancel it there. No other server was ordered."
        )
    return rental


def _order_request(offer: Offer, target: CloreTarget, budget: float, public_key: str) -> Order:
    terms: Order
    if target.spot:
        terms = {"type": "spot", "spotprice": offer.listed_price}
    else:
        terms = {
            "type": "on-demand",
            "required_price": offer.listed_price,
            # Clore then ends the order, even if no process of this worker is left to cancel it.
            "rental_hours": rental_hours(offer, budget),
            "auto_renew": False,
        }
    return {
        "renting_server": offer.server,
        **terms,
        "currency": target.currency,
        "image": target.image,
        "ports": {"22": "tcp"},
        "ssh_key": public_key,
        "autossh_entrypoint": True,
    }


def _make_ssh_key(rental: Rental) -> str:
    """Create the rental's folder with a new key pair in it, and return the public key."""
    if not shutil.which("ssh-keygen"):
        raise PixkilnError("This target needs ssh on the worker. Install an OpenSSH client.")
    rental.folder.mkdir(0o700, parents=True)
    path = rental.folder / KEY_FILE
    command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "pixkiln", "-f", str(path)]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
    return path.with_suffix(".pub").read_text().strip()


def wait_for_order(rental: Rental) -> Rental:
    """Wait until the rental has an order, or has ended because none appeared."""
    while True:
        rental = _look_for_order(rental)
        if rental.order is not None or rental.ended:
            return rental
        time.sleep(1)


def _look_for_order(rental: Rental) -> Rental:
    """Search Clore's list once. The rental ends if its order should have appeared by now."""
    if rental.order is not None or rental.ended:
        return rental
    target = rental.target
    requested_at = time.time()
    listed = CloreClient(target.api_url).all_orders()
    excluded_ids = {other.order for other in rentals() if other.id != rental.id}
    excluded_ids.update(rental.earlier_orders)
    candidates = [
        order for order in listed if order["id"] not in excluded_ids and _matches(order, rental)
    ]
    if candidates:
        oldest = min(candidates, key=lambda order: read_number(order, "ct"))
        fee = read_number(oldest, "creation_fee") * rental.dollars_per_coin
        return rental.update_if_possible(
            order=oldest["id"], creation_fee=fee, listed_hours=_hours(oldest)
        )
    if requested_at > rental.began + target.order_seconds:
        return _mark_ended(rental)
    return rental


def _matches(order: Order, rental: Rental) -> bool:
    """Whether the order has the server, the image and the time of the rental's request."""
    target = rental.target
    delay = _creation_time(order) - rental.began
    return (
        _server_of(order) == rental.server
        and order.get("image", target.image) == target.image
        and -_MAX_CLOCK_SKEW_SECONDS < delay < target.order_seconds + _MAX_CLOCK_SKEW_SECONDS
    )


def _server_of(order: Order) -> object:
    return order.get("si")


def _creation_time(order: Order) -> float:
    """In Unix seconds. An order that states no time counts as created now."""
    return _read_time(order, "ct") or time.time()


def _hours(order: Order) -> float | None:
    """The time from the order's creation to its listed end, if it has one and does not renew."""
    end = _read_time(order, "rental_end")
    if not end or order.get("auto_renew"):
        return None
    return round((end - _creation_time(order)) / 3600, 2)


def _read_time(order: Order, key: str) -> float:
    timestamp = read_number(order, key)
    return timestamp / 1000 if timestamp > _MAX_TIMESTAMP_IN_SECONDS else timestamp


def get_open_order(rental: Rental) -> Order | None:
    """The rental's order as Clore lists it now, or None if it is no longer open."""
    for order in CloreClient(rental.target.api_url).open_orders():
        if order["id"] == rental.order:
            return order
    return None


def end_rental(rental: Rental) -> Rental:
    """Cancel the order, confirm that it is gone, and only then mark the rental as ended.

    A rental whose order has not appeared, but still may, is returned without being ended.
    """
    rental = _look_for_order(rental.update_if_possible(wanted=False))
    if rental.ended or rental.order is None:
        return rental
    client = CloreClient(rental.target.api_url)
    client.cancel(rental.order)
    rental = _mark_ended(rental)
    billed = _coins_spent(client, rental) * rental.dollars_per_coin
    rental = rental.update_if_possible(billed=billed)
    log.info(f"Order {rental.order} is cancelled, after {60 * rental.hours:.1f} minutes.")
    return rental


def _coins_spent(client: CloreClient, rental: Rental) -> float:
    """What Clore has charged for the rental's order, or 0 if Clore does not answer."""
    try:
        listed = client.all_orders()
    except NoAnswerError:
        return 0
    return sum(read_number(order, "spend") for order in listed if order["id"] == rental.order)


def _mark_ended(rental: Rental) -> Rental:
    """Delete the SSH key and record the end. An end that another process has recorded stays."""
    (rental.folder / KEY_FILE).unlink(missing_ok=True)
    return rental.update_if_possible(ended=read_rental(rental.id).ended or time.time())
