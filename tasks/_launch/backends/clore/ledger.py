"""The record of each rental. It is written before the order is sent, and outlives its job."""

import json
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pixkiln.model_zoo._atomic import write_json
from pixkiln.model_zoo._card import check_version
from pixkiln.tasks._config.targets.clore import CloreTarget
from pixkiln.tasks._system.home import home, lock

FORMAT_VERSION = 1
_FILE = "rental.json"
_FEE_WAIVED_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class Rental:
    """Money is in US dollars."""

    id: str
    job_id: str
    job_key: str
    settings: dict[str, Any]
    server: int
    gpus: int
    price_per_hour: float
    dollars_per_coin: float
    budget: float
    """What was left of the job's."""
    earlier_orders: list[int]
    """Those on this server before ours."""
    began: float = field(default_factory=time.time)
    """When the order was sent."""
    order: int | None = None
    creation_fee: float = 0
    billed: float = 0
    login: str | None = None
    port: int | None = None
    handle: dict[str, Any] | None = None
    """The newest attempt on it."""
    wanted: bool = True
    failed: bool = False
    """The server let the job down, and is not taken again."""
    ended: float | None = None

    @property
    def folder(self) -> Path:
        return home() / "rentals" / self.id

    @property
    def target(self) -> CloreTarget:
        return CloreTarget.model_validate(self.settings)

    @property
    def hours(self) -> float:
        """From the request to the confirmed cancellation, which is never less than is billed."""
        is_void = self.ended and self.order is None
        return 0 if is_void else ((self.ended or time.time()) - self.began) / 3600

    @property
    def cost(self) -> float:
        waived = self.hours * 3600 < _FEE_WAIVED_SECONDS and not self.failed
        own = self.hours * self.price_per_hour + (0 if waived else self.creation_fee)
        return max(own, self.billed)

    @property
    def seconds_left(self) -> float:
        """Until the budget is spent."""
        return 3600 * ((self.budget - self.creation_fee) / self.price_per_hour - self.hours)

    @property
    def seconds_unfollowed(self) -> float:
        return time.time() - self.folder.stat().st_mtime

    def save(self) -> None:
        write_json(self.folder / _FILE, {"format_version": FORMAT_VERSION, **asdict(self)})

    def changed(self, **changes: Any) -> "Rental":
        """Saved, on top of what other processes have changed."""
        with lock("rentals"):
            rental = replace(read_rental(self.id), **changes)
            rental.save()
        return rental


def read_rental(rental_id: str) -> Rental:
    stored = json.loads((home() / "rentals" / rental_id / _FILE).read_bytes())
    check_version("rental", stored.pop("format_version"), FORMAT_VERSION)
    return Rental(**stored)


def rentals(job_key: str | None = None) -> list[Rental]:
    """Oldest first. A rental's id starts with its job's key."""
    paths = (home() / "rentals").glob(f"{job_key or ''}*/{_FILE}")
    return sorted((read_rental(path.parent.name) for path in paths), key=lambda r: r.began)
