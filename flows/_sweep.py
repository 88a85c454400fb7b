"""Reaping rentals whose flow has died.

Stored deployments name `pixkiln.flows._sweep.sweep`, so this file and function keep their names.
"""

from prefect import flow

from pixkiln.tasks.steps.reaping import reap_rentals


@flow(persist_result=False)
def sweep() -> list[int]:
    """End this worker's Clore rentals whose flow run has died."""
    return reap_rentals()
