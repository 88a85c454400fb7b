"""The ledger: one record for each rental, in `PIXKILN_HOME/rentals`.

A record is written before its order is sent, so that a crash cannot leave an order that pixkiln
knows nothing about. It is kept after the job has ended.
"""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pixkiln.model_zoo.atomic import write_json
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.targets.clore import CloreTarget
from pixkiln.tasks.jobs.jobs import read_record
from pixkiln.tasks.runtime.home import home, lock

FORMAT_VERSION = 1
_RECORD_FILE = "rental.json"
_FEE_WAIVED_SECONDS = 600
"""The creation fee does not count for an order that pixkiln cancels within this time."""


@dataclass(frozen=True, kw_only=True)
class Rental:
    """One server, rented for one job. Money is in US dollars, and times are Unix times.

    The field names are the keys of the stored record.
    """

    id: str
    job_id: str
    job_key: str
    settings: dict[str, Any]
    """The target's settings when the server was rented."""
    server: int
    gpus: int
    price_per_hour: float
    dollars_per_coin: float
    budget: float
    """What was left of the job's budget when the server was rented."""
    earlier_orders: list[int]
    """The ids of the orders that the account had on this server before this one."""
    began: float = field(default_factory=time.time)
    """When the order was sent."""
    order: int | None = None
    """The order's id, once the order has been found in Clore's list."""
    creation_fee: float = 0
    listed_hours: float | None = None
    """How long after its creation Clore ends the order by itself, if Clore lists such a time."""
    billed: float = 0
    """The cost that Clore reported after the cancellation."""
    login: str | None = None
    port: int | None = None
    handle: dict[str, Any] | None = None
    """The handle of the newest attempt on this server."""
    wanted: bool = True
    """False once some process has begun to end the rental."""
    failed: bool = False
    """Whether the server failed to start or was lost. The job does not rent it again."""
    ended: float | None = None
    """When the cancellation was confirmed, or when it became clear that there is no order."""

    def __post_init__(self) -> None:
        CloreTarget.model_validate(self.settings)  # Otherwise damage would show only in `target`.

    @property
    def folder(self) -> Path:
        return home() / "rentals" / self.id

    @property
    def target(self) -> CloreTarget:
        return CloreTarget.model_validate(self.settings)

    @property
    def is_usable(self) -> bool:
        """Whether the job may still train on this server."""
        return self.wanted and not self.ended and not self.failed

    @property
    def hours(self) -> float:
        """The time from the request to the confirmed cancellation. Clore never bills more."""
        if self.ended and self.order is None:
            return 0
        end = self.ended or time.time()
        return (end - self.began) / 3600

    @property
    def cost(self) -> float:
        """pixkiln's own estimate, or Clore's bill if that is higher."""
        is_fee_waived = self.hours * 3600 < _FEE_WAIVED_SECONDS and not self.failed
        fee = 0 if is_fee_waived else self.creation_fee
        estimate = self.hours * self.price_per_hour + fee
        return max(estimate, self.billed)

    @property
    def seconds_left(self) -> float:
        """The time until the budget is spent."""
        affordable_hours = (self.budget - self.creation_fee) / self.price_per_hour
        return 3600 * (affordable_hours - self.hours)

    @property
    def seconds_since_heartbeat(self) -> float:
        """A flow that follows the rental touches its folder every second."""
        return time.time() - self.folder.stat().st_mtime

    def save(self) -> None:
        write_json(self.folder / _RECORD_FILE, {"format_version": FORMAT_VERSION, **asdict(self)})

    def update(self, **changes: Any) -> "Rental":
        """Save `changes`, keeping what other processes have changed, and return the new record."""
        with lock("rentals"):
            rental = replace(read_rental(self.id), **changes)
            rental.save()
        return rental

    def update_if_possible(self, **changes: Any) -> "Rental":
        """For the steps that end a rental. A full disk must not keep its order open."""
        try:
            return self.update(**changes)
        except OSError:
            return replace(self, **changes)


def read_rental(rental_id: str) -> Rental:
    folder = home() / "rentals" / rental_id
    advice = (
        "Its server may still be rented, and cost money. "
        f"Cancel its order in Clore's console if it is open, and then delete {folder}."
    )
    return read_record(folder / _RECORD_FILE, Rental, FORMAT_VERSION, advice)


def rentals(job_key: str | None = None) -> list[Rental]:
    """The rentals of one job, or of all jobs, oldest first.

    Records that cannot be read are left out. Whatever rents or reaps must report `ledger_errors`.
    """
    records = []
    for rental_id in _rental_ids(job_key):
        with suppress(InputError):
            records.append(read_rental(rental_id))
    return sorted(records, key=lambda rental: rental.began)


def ledger_errors(job_key: str | None = None) -> list[str]:
    """A message for each record that `rentals` leaves out."""
    errors = []
    for rental_id in _rental_ids(job_key):
        try:
            read_rental(rental_id)
        except InputError as error:
            errors.append(str(error))
    return errors


def _rental_ids(job_key: str | None) -> list[str]:
    id_prefix = job_key or ""  # A rental's id starts with its job's key.
    return [path.parent.name for path in (home() / "rentals").glob(f"{id_prefix}*/{_RECORD_FILE}")]
