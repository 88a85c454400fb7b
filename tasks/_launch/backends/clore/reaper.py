"""Ending rentals that nobody else will end. Run as a module, this is one rental's guard."""

import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._launch.backends.clore import orders
from pixkiln.tasks._launch.backends.clore.ledger import Rental, read_rental, rentals
from pixkiln.tasks._launch.backends.clore.server import rescue

log = logging.getLogger(__name__)
_GONE_SECONDS = 10


def follow(rental: Rental, until: threading.Event) -> None:
    """Show, for as long as this process lives, that a flow looks after the rental."""

    def beat() -> None:
        with suppress(OSError):
            while not read_rental(rental.id).ended and not until.is_set():
                os.utime(rental.folder)
                until.wait(1)

    threading.Thread(target=beat, daemon=True).start()


def post_guard(rental: Rental) -> None:
    """A process that outlives the flow, its worker and `pixkiln down`, and ends with the rental."""
    variables = {name: value for name, value in os.environ.items() if name != "PIXKILN_SERVICE"}
    with (rental.folder / "guard.log").open("ab") as output:
        subprocess.run(
            ["sh", "-c", '"$@" &', "-", sys.executable, "-P", "-m", __name__, rental.id],
            env=variables | {"PIXKILN_HOME": str(rental.folder.parents[1])},
            cwd=rental.folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def is_due(rental: Rental) -> bool:
    target, unfollowed = rental.target, rental.seconds_unfollowed
    is_over = not rental.wanted or rental.seconds_left < target.reserve_seconds
    return not rental.ended and (
        unfollowed > target.reattach_seconds
        or (is_over and unfollowed > _GONE_SECONDS)
        or _spare_seconds(rental) < 0  # Even under a live flow, which may be stuck in a transfer.
    )


def _spare_seconds(rental: Rental) -> float:
    return rental.seconds_left - rental.target.reserve_seconds / 4


def wind_up(rental: Rental) -> Rental:
    """Save what can be saved within the budget, and end the rental whatever becomes of that."""
    rental = rental.changed(wanted=False)
    try:
        if (seconds := min(_spare_seconds(rental), rental.target.reserve_seconds)) > 0:
            saving = threading.Thread(target=rescue, args=[rental], daemon=True)
            saving.start()
            saving.join(seconds)
    finally:
        rental = orders.end(rental)
    return rental


def reap() -> tuple[list[Rental], list[str]]:
    """Returns the rentals that it ended, and a sentence for each that it could not."""
    ended, faults = [], []
    for rental in filter(is_due, rentals()):
        try:
            ended += [found] if (found := wind_up(rental)).ended else []
        except PixkilnError as error:
            faults.append(still_open(rental, error))
    return ended, faults


def still_open(rental: Rental, error: PixkilnError) -> str:
    return f"Server {rental.server}, of job {rental.job_id}, may still cost money: {error}"


def guard(rental_id: str) -> None:
    while not (rental := read_rental(rental_id)).ended:
        try:
            if is_due(rental):
                wind_up(rental)
        except PixkilnError as error:
            log.warning(still_open(rental, error))
        time.sleep(1)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    guard(sys.argv[1])
