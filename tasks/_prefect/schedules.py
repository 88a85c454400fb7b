"""The schedule of `sweep/rentals`, which reaps rentals that no flow follows."""

import logging

from pixkiln.tasks._prefect.client import client_without_retries

log = logging.getLogger(__name__)


def enable_reaper_schedule() -> None:
    """The schedule is off until the first rental, so that it clutters no other site's run list."""
    try:
        with client_without_retries() as client:
            deployment = client.read_deployment_by_name("sweep/rentals")
            for schedule in deployment.schedules:
                if not schedule.active:
                    client.update_deployment_schedule(deployment.id, schedule.id, active=True)
    except Exception:
        log.warning("No sweep is scheduled. If this machine restarts, run: pixkiln jobs")
