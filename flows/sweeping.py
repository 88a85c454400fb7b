"""The flow that ends rentals whose run has died."""

from prefect import flow

from pixkiln.tasks.steps.reaping import reap_rentals


@flow(persist_result=False)
def sweep() -> list[int]:
    """End this worker's Clore rentals whose flow run has died."""
    return reap_rentals()
