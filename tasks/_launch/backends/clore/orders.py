"""Making an order once, finding it again, and ending it. No other order is ever touched."""

import logging
import shutil
import subprocess
import time
import uuid
from collections.abc import Callable
from dataclasses import replace

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._config.targets.clore import CloreTarget
from pixkiln.tasks._launch.backends.clore.api import Clore, NoAnswerError, Order, RefusalError
from pixkiln.tasks._launch.backends.clore.ledger import Rental, read_rental, rentals
from pixkiln.tasks._launch.backends.clore.offers import Offer, number
from pixkiln.tasks._system.home import lock

log = logging.getLogger(__name__)
KEY_FILE = "key"
_CLOCK_SECONDS = 300
"""How far this machine's clock may be from Clore's."""


def place(
    offer: Offer,
    target: CloreTarget,
    *,
    job_id: str,
    job_key: str,
    budget: float,
    on_intent: Callable[[Rental], None],
) -> Rental:
    """Returns an ended rental if no order came of it. Raises RefusalError if Clore said no."""
    api = Clore(target.api_url)
    with lock("clore-orders"):  # So that no two jobs of this home take one order for theirs.
        earlier = [o["id"] for o in api.orders(completed_too=True) if o.get("si") == offer.server]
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
            earlier_orders=earlier,
        )
        order = {
            "renting_server": offer.server,
            "type": "spot" if target.spot else "on-demand",
            "spotprice" if target.spot else "required_price": offer.listed_price,
            "currency": target.currency,
            "image": target.image,
            "ports": {"22": "tcp"},
            "ssh_key": _make_key(rental),
            "autossh_entrypoint": True,
        }

        def record_intent() -> None:
            replace(rental, began=time.time()).save()
            on_intent(rental)

        try:
            api.create(order, record_intent)
        except NoAnswerError as error:
            log.warning(f"{error} Looking for the order; it is not sent again.")
        except RefusalError:  # An order that appears on this server now is somebody else's.
            _close(rental)
            raise
        return settled(read_rental(rental.id))


def _make_key(rental: Rental) -> str:
    if not shutil.which("ssh-keygen"):
        raise PixkilnError("This target needs ssh on the worker. Install an OpenSSH client.")
    rental.folder.mkdir(0o700, parents=True)
    path = rental.folder / KEY_FILE
    command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "pixkiln", "-f", str(path)]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
    return path.with_suffix(".pub").read_text().strip()


def settled(rental: Rental) -> Rental:
    """Wait until it is known whether the request made an order."""
    while not (rental := find_order(rental)).ended and rental.order is None:
        time.sleep(1)
    return rental


def find_order(rental: Rental) -> Rental:
    """One look. The rental is ended if its order should have appeared by now."""
    if rental.order is not None or rental.ended:
        return rental
    target, asked = rental.target, time.time()
    listed = Clore(target.api_url).orders(completed_too=True)
    taken = {*rental.earlier_orders, *(r.order for r in rentals() if r.id != rental.id)}
    if ours := [order for order in listed if order["id"] not in taken and _fits(order, rental)]:
        order = min(ours, key=lambda order: number(order, "ct"))
        fee = number(order, "creation_fee") * rental.dollars_per_coin
        return rental.changed(order=order["id"], creation_fee=fee)
    return _close(rental) if asked > rental.began + target.order_seconds else rental


def _fits(order: Order, rental: Rental) -> bool:
    target, made = rental.target, number(order, "ct")
    after = (made / 1000 if made > 1e11 else made or time.time()) - rental.began
    return (
        order.get("si") == rental.server
        and order.get("image", target.image) == target.image
        and -_CLOCK_SECONDS < after < target.order_seconds + _CLOCK_SECONDS
    )


def open_order(rental: Rental) -> Order | None:
    return next((o for o in Clore(rental.target.api_url).orders() if o["id"] == rental.order), None)


def end(rental: Rental) -> Rental:
    """Cancel, and confirm. It stays open only while its order may yet appear."""
    rental = find_order(rental.changed(wanted=False))
    if rental.ended or rental.order is None:
        return rental
    api = Clore(rental.target.api_url)
    api.cancel(rental.order)
    rental = _close(rental)
    try:
        spent = [
            number(o, "spend") for o in api.orders(completed_too=True) if o["id"] == rental.order
        ]
    except NoAnswerError:
        spent = []
    rental = rental.changed(billed=sum(spent) * rental.dollars_per_coin)
    log.info(f"Order {rental.order} is cancelled, after {60 * rental.hours:.1f} minutes.")
    return rental


def _close(rental: Rental) -> Rental:
    (rental.folder / KEY_FILE).unlink(missing_ok=True)
    return rental.changed(ended=read_rental(rental.id).ended or time.time())
