"""The parameters that are stored in the current run's deployment."""

from typing import Any

from prefect import get_client
from prefect.exceptions import ObjectNotFound
from prefect.runtime import deployment


def stored_deployment() -> tuple[str, dict[str, Any]] | None:
    """The deployment's name and default parameters, or None if the run has no deployment.

    A run's own parameters have these merged in, so they do not show what the user has set.
    """
    if deployment.id is None:
        return None
    try:
        with get_client(sync_client=True) as client:
            stored = client.read_deployment(deployment.id)
    except ObjectNotFound:
        return None
    return stored.name, stored.parameters
