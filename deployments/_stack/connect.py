"""Points this process at the Prefect and MLflow servers that it should use."""

import os

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._prefect.local.state import (
    ADDRESS_VARIABLES,
    NO_TELEMETRY,
    PREFECT_VARIABLE,
    Stack,
    local_prefect_environment,
)
from pixkiln.tasks._system.failures import expected_failures


def use_servers() -> bool:
    """Set the environment for the external servers, or else for those of the running stack.

    Returns whether there is a Prefect server. Call this before Prefect is imported, because
    Prefect reads its settings then.
    """
    stack = Stack.read()
    os.environ.update(NO_TELEMETRY)
    for server, variable in ADDRESS_VARIABLES.items():
        address = stack.address_in_use(server)
        if address:
            os.environ[variable] = address
        else:
            os.environ.pop(variable, None)

    prefect_url = os.environ.get(PREFECT_VARIABLE)
    if stack.is_local_address("prefect", prefect_url):
        os.environ.update(local_prefect_environment())
    return prefect_url is not None


def check_prefect() -> None:
    """Fail at once if the Prefect server is down, or if it refuses the credentials."""
    from pixkiln.tasks._prefect.client import call_prefect  # Imports Prefect.

    try:
        with expected_failures():
            call_prefect(lambda client: client.read_work_pools(limit=1))
    except PixkilnError:
        raise
    except Exception as error:  # Another program has answered, or the address is malformed.
        reason = str(error).partition("\n")[0]
        raise PixkilnError(
            f"Prefect cannot be used ({reason}). Correct {PREFECT_VARIABLE}."
        ) from None
