"""The scheduled end of rentals whose flow has died. Only its deployment is public."""

from prefect import flow

from pixkiln.tasks._sweep import end_stray_rentals


@flow(persist_result=False)
def sweep() -> list[int]:
    """End this worker's Clore rentals that no flow follows any more."""
    return end_stray_rentals()
