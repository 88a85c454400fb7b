"""Reaping: ending the rentals that have lost their flow or spent their budget.

A flow sends a heartbeat for each rental that it uses. Two things check that heartbeat:

- The rental's guard, a watchdog process that runs this module until the rental has ended.
- `reap`, which checks all rentals once. It covers a restart of the machine, which kills the guards.
"""

import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.jobs.backends.clore.ledger import Rental, ledger_errors, read_rental, rentals
from pixkiln.tasks.jobs.backends.clore.orders import end_rental
from pixkiln.tasks.jobs.backends.clore.server import rescue_results
from pixkiln.tasks.jobs.jobs import DamagedRecordError
from pixkiln.tasks.runtime.home import lock

log = logging.getLogger(__name__)
_SHORT_TIMEOUT_SECONDS = 10
"""The heartbeat timeout for a rental on which no more training will happen."""


def start_heartbeat(rental: Rental, stop: threading.Event) -> None:
    """Touch the rental's folder every second, until `stop` is set or the rental or process ends."""

    def send_heartbeats() -> None:
        with suppress(OSError):
            while not _has_ended(rental) and not stop.is_set():
                os.utime(rental.folder)
                stop.wait(1)

    threading.Thread(target=send_heartbeats, daemon=True).start()


def _has_ended(rental: Rental) -> bool:
    try:
        return bool(read_rental(rental.id).ended)
    except DamagedRecordError:  # Its guard restores the record.
        return False


def start_guard(rental: Rental) -> None:
    """Start a watchdog process that outlives the flow, its worker and `pixkiln down`."""
    environment = dict(os.environ)
    environment.pop("PIXKILN_SERVICE", None)  # `pixkiln down` ends the processes that have this.
    environment["PIXKILN_HOME"] = str(rental.folder.parents[1])
    guard = [sys.executable, "-P", "-m", __name__, rental.id]
    with (rental.folder / "guard.log").open("ab") as output:
        # The shell starts the guard in the background and exits, so it is no child of this process.
        subprocess.run(
            ["sh", "-c", '"$@" &', "-", *guard],
            env=environment,
            cwd=rental.folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def _should_reap(rental: Rental) -> bool:
    if rental.ended:
        return False
    target = rental.target
    heartbeat_age = rental.seconds_since_heartbeat
    if heartbeat_age > target.reattach_seconds:
        return True
    is_training_over = not rental.wanted or rental.seconds_left < target.reserve_seconds
    if is_training_over and heartbeat_age > _SHORT_TIMEOUT_SECONDS:
        return True
    # This holds even if the flow is alive, because it may be stuck in a transfer.
    return _seconds_until_cancel(rental) < 0


def _seconds_until_cancel(rental: Rental) -> float:
    """The last quarter of the budget's reserve is kept for the cancellation itself."""
    return rental.seconds_left - rental.target.reserve_seconds / 4


def rescue_and_end(rental: Rental) -> Rental:
    """Download results for as long as the budget allows. End the rental even if that fails."""
    rental = rental.update_if_possible(wanted=False)
    try:
        timeout = min(_seconds_until_cancel(rental), rental.target.reserve_seconds)
        if timeout > 0:
            rescue = threading.Thread(target=rescue_results, args=[rental], daemon=True)
            rescue.start()
            rescue.join(timeout)
    finally:
        rental = end_rental(rental)
    return rental


def reap() -> tuple[list[Rental], list[str]]:
    """Returns the rentals that were ended, and an error message for each that could not be."""
    ended = []
    errors = ledger_errors()
    for rental in rentals():
        if not _should_reap(rental):
            continue
        try:
            reaped = rescue_and_end(rental)
        except PixkilnError as error:
            errors.append(still_open_message(rental, error))
            continue
        if reaped.ended:
            ended.append(reaped)
    return ended, errors


def still_open_message(rental: Rental, error: PixkilnError) -> str:
    return f"Server {rental.server}, of job {rental.job_id}, may still cost money: {error}"


def _run_guard(rental_id: str) -> None:
    rental = read_rental(rental_id)
    while not rental.ended:
        try:
            if _should_reap(rental):
                rescue_and_end(rental)
        except PixkilnError as error:
            log.warning(still_open_message(rental, error))
        time.sleep(1)
        rental = _read_or_restore(rental)


def _read_or_restore(last_read: Rental) -> Rental:
    """Replace a damaged record with the guard's own copy, so that the order can be cancelled."""
    with lock("rentals"):
        try:
            return read_rental(last_read.id)
        except DamagedRecordError:
            log.warning("The rental's record was damaged, and is restored.")
            with suppress(OSError):
                last_read.save()
            return last_read


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    _run_guard(sys.argv[1])
