"""A Prefect server for one command, for when no other server is in use."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pixkiln.deployments._stack.connect import check_prefect, use_servers
from pixkiln.tasks._prefect.local.state import PREFECT_VARIABLE, Stack, local_prefect_environment
from pixkiln.tasks._prefect.local.temporary import temporary_server


@contextmanager
def ensure_prefect_server(while_starting: Callable[[], object]) -> Iterator[None]:
    """Connect to the Prefect server in use, or else run a temporary one inside this context.

    `while_starting` is called once the environment is set, without waiting for the server.
    Prefect must not be imported before then.
    """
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
    os.environ["PREFECT_UI_URL"] = Stack.read().local_address("prefect").removesuffix("/api")
    with temporary_server(use_address):
        yield
