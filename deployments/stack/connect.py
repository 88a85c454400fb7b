"""Pointing this process at the Prefect and MLflow servers that it should use."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.orchestration.servers.state import (
    ADDRESS_VARIABLES,
    NO_TELEMETRY,
    PREFECT_VARIABLE,
    Stack,
    local_prefect_environment,
    ui_address,
)
from pixkiln.tasks.runtime.failures import expected_failures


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
    if prefect_url and stack.is_local_address("prefect", prefect_url):
        os.environ.update(local_prefect_environment())
        os.environ.setdefault("PREFECT_UI_URL", ui_address(prefect_url))
    return prefect_url is not None


def check_prefect() -> None:
    """Fail at once if the Prefect server is down, or if it refuses the credentials."""
    from pixkiln.tasks.orchestration.client import call_prefect  # Imports Prefect.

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


@contextmanager
def ensure_prefect_server(while_starting: Callable[[], object]) -> Iterator[None]:
    """Connect to the Prefect server in use, or else run a temporary one inside this context.

    `while_starting` is called once the environment is set, without waiting for the server.
    Prefect must not be imported before then.
    """
    from pixkiln.tasks.orchestration.servers.temporary import temporary_server  # Imports httpx.

    # Otherwise Prefect prints each log line that its server cannot store, as on a full disk.
    logging.raiseExceptions = False
    if use_servers():
        while_starting()
        check_prefect()
        yield
        return

    def use_address(address: str) -> None:
        os.environ[PREFECT_VARIABLE] = address
        while_starting()

    os.environ.update(local_prefect_environment())
    # Links to the run must lead to the stack's UI, because the temporary server has none.
    os.environ["PREFECT_UI_URL"] = ui_address(Stack.read().local_address("prefect"))
    with temporary_server(use_address):
        yield
