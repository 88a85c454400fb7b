"""Rent a server, and then be the SSH launcher. A job keeps its server between attempts."""

import logging
import threading
import time
from contextlib import suppress

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._config.targets.clore import CloreTarget
from pixkiln.tasks._launch.backends.clore import orders, reaper
from pixkiln.tasks._launch.backends.clore.api import Clore, RateLimitError, RefusalError, api_key
from pixkiln.tasks._launch.backends.clore.ledger import Rental, rentals
from pixkiln.tasks._launch.backends.clore.offers import matching
from pixkiln.tasks._launch.backends.clore.server import await_login, ssh_launcher
from pixkiln.tasks._launch.backends.common.shell import UnreachableError
from pixkiln.tasks._launch.backends.ssh import SshLauncher
from pixkiln.tasks._launch.diagnosis import Failure
from pixkiln.tasks._launch.jobs import Job
from pixkiln.tasks._launch.launcher import Handle, Launcher, ResourceRequest, Status

log = logging.getLogger(__name__)
_MOST_BAD_SERVERS, _MOST_REFUSALS, _ORDER_POLL_SECONDS = 3, 5, 5


class CloreLauncher(Launcher):
    is_rented = True

    def __init__(self, target: CloreTarget) -> None:
        self._target = target
        self._hosts: dict[str, SshLauncher] = {}
        self._followed: set[str] = set()
        self._released = threading.Event()
        self._answered, self._asked = time.monotonic(), 0.0

    def check_ready(self) -> None:
        if not self._target.budget:
            raise InputError("Renting needs a budget: the most US dollars that this job may spend.")
        api_key()

    @property
    def gpus(self) -> int:
        return self._target.gpus

    def count_nodes(self, asked: int | None) -> int:
        if (asked or 1) > 1:
            raise InputError(f"nodes is {asked}, but a job rents one server. Raise its gpus.")
        return 1

    def plan(self, job: Job, shape: ResourceRequest) -> Handle:
        target = self._target
        handle = ssh_launcher(target).plan(job, shape)
        terms = (
            f"Rent the first server of `pixkiln offers`, {'spot' if target.spot else 'on demand'}, "
            f"with {target.image}, for up to ${target.budget or 0:g} in {target.currency}."
        )
        shown = f"{terms}\n{handle['shown']}"
        return handle | {"job_id": job.id, "job_key": job.record.key, "shown": shown}

    def start(self, handle: Handle) -> None:
        self.check_ready()
        for _ in range(_MOST_BAD_SERVERS):
            rental = self._kept(handle) or self._rent(handle)
            try:
                rental = await_login(rental)
                rental = rental.changed(handle=handle | {"hosts": [rental.login]})
                self._ssh(rental).start(rental.handle or {})
                self._answered = time.monotonic()
                return
            except UnreachableError as error:
                fault = f"Server {rental.server} is given up: {error}"
                log.warning(fault)
                orders.end(
                    rental.changed(failed=rental.seconds_left > self._target.reserve_seconds)
                )
        raise PixkilnError(f"{_MOST_BAD_SERVERS} servers in a row did not start. {fault}")

    def _kept(self, handle: Handle) -> Rental | None:
        """The job's open rental, if it is fit for another attempt. Any other is ended first."""
        for rental in (r for r in rentals(handle["job_key"]) if not r.ended):
            self._follow(rental)
            rental = orders.settled(rental)
            if not rental.ended and rental.wanted and not rental.failed:
                return rental
            orders.end(rental)
        return None

    def _rent(self, handle: Handle) -> Rental:
        target, earlier = self._target, rentals(handle["job_key"])
        left = (target.budget or 0) - sum(rental.cost for rental in earlier)
        offers, others = matching(Clore(target.api_url).servers(), target)
        offers = [o for o in offers if o.server not in {r.server for r in earlier if r.failed}]
        if not offers:
            raise PixkilnError(f"Clore has no server left for this job. {others}")
        offers = [o for o in offers if 2 * target.reserve_seconds * o.price_per_hour / 3600 < left]
        fault = self._over_budget(handle).message

        def watch(rental: Rental) -> None:
            self._follow(rental)
            reaper.post_guard(rental)

        for _ in range(_MOST_REFUSALS):
            if not offers:
                break
            offer, job = offers[0], {key: handle[key] for key in ("job_id", "job_key")}
            try:
                rental = orders.place(offer, target, budget=left, on_intent=watch, **job)
                if rental.order is not None:
                    log.info(
                        f"Rented server {offer.server} as order {rental.order}: {offer.gpus} x "
                        f"{offer.gpu_type} at ${offer.price_per_hour:.3f} an hour."
                    )
                    return rental
                raise RefusalError(f"No order appeared in {target.order_seconds:g} s.")
            except RefusalError as error:
                log.warning(fault := f"Server {offer.server} was not rented. {error}")
                offers = offers if isinstance(error, RateLimitError) else offers[1:]
        raise PixkilnError(fault)

    def _follow(self, rental: Rental) -> None:
        if rental.id not in self._followed:
            self._followed.add(rental.id)
            reaper.follow(rental, self._released)

    def _ssh(self, rental: Rental) -> SshLauncher:
        if rental.id not in self._hosts:
            self._hosts[rental.id] = ssh_launcher(self._target, rental)
        return self._hosts[rental.id]

    def _rental_of(self, handle: Handle) -> tuple[Rental, Handle] | None:
        """The open rental that has this attempt, and the attempt as its host knows it."""
        for rental in rentals(handle["job_key"]):
            usable = rental.wanted and not (rental.ended or rental.failed)
            if usable and rental.handle and rental.handle["log"] == handle["log"]:
                return rental, rental.handle
        return None

    def _over_budget(self, handle: Handle) -> Failure:
        spent = sum(rental.cost for rental in rentals(handle["job_key"]))
        return Failure(
            "error",
            f"The budget of ${self._target.budget:g} buys no more training: the job has spent "
            f"${spent:.2f}. The same run with a higher budget resumes it.",
        )

    def poll(self, handle: Handle) -> Status:
        if not (found := self._rental_of(handle)):
            return Status("ended", ending=Failure("preempted", "The job's rental has ended."))
        rental, attempt = found
        self._follow(rental)
        try:
            status = self._ssh(rental).poll(attempt)
        except PixkilnError as error:  # Its port may lead to somebody else's container by now.
            status = Status("waiting", str(error))
            time.sleep(1)
        if status.state != "ended" and rental.seconds_left < self._target.reserve_seconds:
            return Status("ended", ending=self._over_budget(handle))
        if status.state != "waiting":
            self._answered = time.monotonic()
        elif loss := self._loss(rental):
            rental.changed(failed=True)
            return Status("ended", ending=Failure("preempted", f"Server {rental.server} {loss}."))
        return status

    def _loss(self, rental: Rental) -> str | None:
        if time.monotonic() - self._answered > self._target.lost_seconds:
            return f"has not answered for {self._target.lost_seconds:g} s"
        if time.monotonic() - self._asked > _ORDER_POLL_SECONDS:
            self._asked = time.monotonic()
            with suppress(PixkilnError):
                if not orders.open_order(rental):
                    return "was outbid, or its order has ended"
        return None

    def collect(self, handle: Handle) -> None:
        if found := self._rental_of(handle):
            try:
                self._ssh(found[0]).collect(found[1])
            except UnreachableError:  # The job goes on from the last checkpoint that came.
                found[0].changed(failed=True)

    def stop(self, handle: Handle) -> None:
        if found := self._rental_of(handle):
            with suppress(PixkilnError):  # The end of the rental stops all that is left.
                self._ssh(found[0]).stop(found[1])

    def release(self, job: Job) -> None:
        try:
            for rental in (r for r in rentals(job.record.key) if not r.ended):
                self._follow(rental)
                try:
                    reaper.wind_up(rental if job.record.handle else rental.changed(handle=None))
                except PixkilnError as error:
                    log.warning(f"{reaper.still_open(rental, error)} Its guard keeps trying.")
        finally:
            self._released.set()
            self._released, self._followed = threading.Event(), set()
