"""Rent a server, and run the job on it through the SSH launcher.

A job keeps its server from one attempt to the next, until `release` ends the rental.
"""

import logging
import threading
import time
from contextlib import suppress
from pathlib import Path

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.job import JobSpec
from pixkiln.tasks.config.targets.clore import CloreTarget
from pixkiln.tasks.jobs.attempt_log import Failure
from pixkiln.tasks.jobs.backends.clore import costs, orders, reaper
from pixkiln.tasks.jobs.backends.clore.api import api_key
from pixkiln.tasks.jobs.backends.clore.ledger import Rental, ledger_errors, rentals
from pixkiln.tasks.jobs.backends.clore.renting import (
    choose_offers,
    describe_offer,
    over_budget_message,
    rent_server,
)
from pixkiln.tasks.jobs.backends.clore.server import ssh_launcher, wait_for_ssh
from pixkiln.tasks.jobs.backends.shell import UnreachableError
from pixkiln.tasks.jobs.backends.ssh import SshLauncher
from pixkiln.tasks.jobs.job_files import job_files
from pixkiln.tasks.jobs.jobs import Job
from pixkiln.tasks.jobs.launcher import Handle, Launcher, ResourceRequest, Status

log = logging.getLogger(__name__)
_MAX_FAILED_SERVERS = 3
_ORDER_POLL_SECONDS = 5


class CloreLauncher(Launcher):
    is_rented = True

    def __init__(self, target: CloreTarget) -> None:
        self._target = target
        self._ssh_launchers: dict[str, SshLauncher] = {}  # By the rental's id.
        self._ids_with_heartbeat: set[str] = set()
        self._stop_heartbeats = threading.Event()
        self._server_answered_at = time.monotonic()
        self._order_polled_at = 0.0

    def check_ready(self) -> None:
        if not self._target.budget:
            raise InputError(
                "Renting needs a budget. Set budget to this job's spending limit in US dollars."
            )
        api_key()  # Raises if the key is not set.

    @property
    def gpus(self) -> int:
        return self._target.gpus

    def count_nodes(self, requested: int | None) -> int:
        if requested is not None and requested > 1:
            raise InputError(
                f"nodes is {requested}, but a job rents one server. For more GPUs, raise the "
                "target's gpus."
            )
        return 1

    def plan(self, job: Job, resources: ResourceRequest) -> Handle:
        target = self._target
        handle = ssh_launcher(target).plan(job, resources)
        market = "spot" if target.spot else "on demand"
        lines = [f"Rent the server with the lowest likely cost, {market}, with {target.image}."]
        if target.budget:
            lines.append(f"Spend up to ${target.budget:g} in {target.currency}.")
            lines.append(costs.worst_case_of_settings(target))
        description = "\n".join([*lines, handle["shown"]])
        return handle | {"job_id": job.id, "job_key": job.record.key, "shown": description}

    def describe(self, job: Job, resources: ResourceRequest) -> str:
        """This also reads the marketplace, to name the server that would be rented now."""
        target = self._target
        plan = super().describe(job, resources)
        if not target.budget:
            return f"A real run needs a budget, which also limits the worst-case cost.\n{plan}"
        workload = _workload(job.folder)
        try:
            best = choose_offers(target, workload, job.record.key)[0]
        except PixkilnError as error:
            return f"No server can be chosen now. {error}\n{plan}"
        cost = costs.likely_cost(best, target, workload)
        return (
            f"The best offer now is {describe_offer(best)}. The likely cost is ${cost:,.2f}.\n"
            f"{costs.worst_case_of_offer(best, target, target.budget)}\n{plan}"
        )

    def start(self, handle: Handle) -> None:
        self.check_ready()
        for _ in range(_MAX_FAILED_SERVERS):
            rental = self._reusable_rental(handle["job_key"])
            if rental is None:
                rental = self._rent(handle)
            try:
                rental = wait_for_ssh(rental)
                ssh_handle = handle | {"hosts": [rental.login]}
                rental = rental.update(handle=ssh_handle)
                self._ssh(rental).start(ssh_handle)
                self._server_answered_at = time.monotonic()
                return
            except UnreachableError as error:
                last_error = f"Giving up on server {rental.server}: {error}"
                log.warning(last_error)
                # If the budget ran out during the wait, the server itself has not failed.
                has_budget_left = rental.seconds_left > self._target.reserve_seconds
                orders.end_rental(rental.update(failed=has_budget_left))
        raise PixkilnError(f"{_MAX_FAILED_SERVERS} servers in a row did not start. {last_error}")

    def _reusable_rental(self, job_key: str) -> Rental | None:
        """The job's open rental, if another attempt can use it. An unusable one is ended first."""
        for rental in rentals(job_key):
            if rental.ended:
                continue
            self._ensure_heartbeat(rental)
            rental = orders.wait_for_order(rental)
            if rental.is_usable:
                return rental
            orders.end_rental(rental)
        return None

    def _rent(self, handle: Handle) -> Rental:
        def protect(rental: Rental) -> None:
            self._ensure_heartbeat(rental)
            reaper.start_guard(rental)

        return rent_server(
            self._target,
            _workload(Path(handle["job"])),
            job_id=handle["job_id"],
            job_key=handle["job_key"],
            on_recorded=protect,
        )

    def _ensure_heartbeat(self, rental: Rental) -> None:
        if rental.id not in self._ids_with_heartbeat:
            self._ids_with_heartbeat.add(rental.id)
            reaper.start_heartbeat(rental, self._stop_heartbeats)

    def _ssh(self, rental: Rental) -> SshLauncher:
        if rental.id not in self._ssh_launchers:
            self._ssh_launchers[rental.id] = ssh_launcher(self._target, rental)
        return self._ssh_launchers[rental.id]

    def poll(self, handle: Handle) -> Status:
        attempt = _find_attempt(handle)
        if attempt is None:
            return Status("ended", failure=Failure("preempted", "The job's rental has ended."))
        rental, ssh_handle = attempt
        self._ensure_heartbeat(rental)
        try:
            status = self._ssh(rental).poll(ssh_handle)
        except PixkilnError as error:  # Its port may lead to somebody else's container by now.
            status = Status("waiting", str(error))
            time.sleep(1)

        if status.state != "ended" and rental.seconds_left < self._target.reserve_seconds:
            message = over_budget_message(self._target, handle["job_key"])
            return Status("ended", failure=Failure("error", message))
        if status.state != "waiting":
            self._server_answered_at = time.monotonic()
            return status
        reason = self._why_lost(rental)
        if reason is None:
            return status
        rental.update(failed=True)
        return Status("ended", failure=Failure("preempted", f"Server {rental.server} {reason}."))

    def _why_lost(self, rental: Rental) -> str | None:
        """Why a server that does not answer counts as lost, or None if it may still come back."""
        if time.monotonic() - self._server_answered_at > self._target.lost_seconds:
            return f"has not answered for {self._target.lost_seconds:g} s"
        if time.monotonic() - self._order_polled_at > _ORDER_POLL_SECONDS:
            self._order_polled_at = time.monotonic()
            with suppress(PixkilnError):
                if orders.get_open_order(rental) is None:
                    return "was outbid, or its order has ended"
        return None

    def collect(self, handle: Handle) -> None:
        attempt = _find_attempt(handle)
        if attempt is None:
            return
        rental, ssh_handle = attempt
        try:
            self._ssh(rental).collect(ssh_handle)
        except UnreachableError:  # The job resumes from the last checkpoint that was downloaded.
            rental.update(failed=True)

    def stop(self, handle: Handle) -> None:
        attempt = _find_attempt(handle)
        if attempt is None:
            return
        rental, ssh_handle = attempt
        with suppress(PixkilnError):  # Ending the rental stops whatever is still running.
            self._ssh(rental).stop(ssh_handle)

    def release(self, job: Job) -> None:
        try:
            for rental in rentals(job.record.key):
                if not rental.ended:
                    self._end_rental(rental, job)
            for error in ledger_errors(job.record.key):
                log.warning(error)
        finally:
            self._stop_heartbeats.set()
            self._stop_heartbeats = threading.Event()
            self._ids_with_heartbeat = set()

    def _end_rental(self, rental: Rental, job: Job) -> None:
        self._ensure_heartbeat(rental)
        try:
            if not job.record.handle:  # No attempt is under way, so there is nothing to rescue.
                rental = rental.update_if_possible(handle=None)
            reaper.rescue_and_end(rental)
        except PixkilnError as error:
            log.warning(
                f"{reaper.still_open_message(rental, error)} A background process keeps trying to "
                "cancel the order."
            )


def _workload(job_folder: Path) -> costs.Workload:
    files, _ = job_files(job_folder)
    return costs.Workload(
        upload_bytes=sum(file.size for file in files),
        time_limit_seconds=JobSpec.read(job_folder).time_limit_seconds,
    )


def _find_attempt(handle: Handle) -> tuple[Rental, Handle] | None:
    """The usable rental on which this attempt runs, and the SSH launcher's handle for it."""
    for rental in rentals(handle["job_key"]):
        if rental.is_usable and rental.handle and rental.handle["log"] == handle["log"]:
            return rental, rental.handle
    return None
