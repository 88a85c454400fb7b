"""The step that ends left-over rentals, and the switch of its schedule."""

from prefect import get_client

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._launch.clore.sweeping import sweep
from pixkiln.tasks._steps import log, step, without_retries


@step
def end_stray_rentals() -> list[int]:
    """Returns their orders."""
    ended, faults = sweep()
    if faults:
        raise PixkilnError(" ".join(faults))
    return [rental.order for rental in ended if rental.order is not None]


def switch_on_sweep() -> None:
    """It is off until somebody rents, so that other sites' run lists stay clean."""
    try:
        with without_retries(), get_client(sync_client=True) as client:
            found = client.read_deployment_by_name("sweep/rentals")
            for schedule in (schedule for schedule in found.schedules if not schedule.active):
                client.update_deployment_schedule(found.id, schedule.id, active=True)
    except Exception:
        log.warning("No sweep is scheduled. If this machine restarts, run: pixkiln jobs")
