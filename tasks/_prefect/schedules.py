"""The schedule of `sweep/rentals`, which reaps rentals that no flow follows."""

import logging

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.responses import DeploymentResponse

from pixkiln.tasks._prefect.client import call_prefect
from pixkiln.tasks._prefect.ownership import read_own_deployment

log = logging.getLogger(__name__)


def enable_reaper_schedule() -> None:
    """The schedule is off until the first rental, so that it clutters no other site's run list."""
    try:
        deployment = read_own_deployment("sweep", "rentals")
        call_prefect(lambda client: _activate_schedules(client, deployment))
    except Exception:
        log.warning(
            "sweep/rentals is not scheduled, so nothing ends the rental if this machine restarts. "
            "In that case, run: pixkiln jobs"
        )


def _activate_schedules(client: SyncPrefectClient, deployment: DeploymentResponse) -> None:
    for schedule in deployment.schedules:
        if not schedule.active:
            client.update_deployment_schedule(deployment.id, schedule.id, active=True)
