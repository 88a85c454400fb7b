"""The servers for a flow that is called from Python, where the caller has named none."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from prefect.context import FlowRunContext, TaskRunContext
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_UI_URL,
    get_current_settings,
    temporary_settings,
)

from pixkiln.tasks.orchestration.servers.state import (
    MLFLOW_VARIABLE,
    SERVER_AUTH_VARIABLE,
    Stack,
    ui_address,
)
from pixkiln.tasks.orchestration.servers.temporary import temporary_server


class _SharedByThreads:
    """Flows that run at the same time share the environment and Prefect's event sender.

    So they share one temporary server too, and the last flow to end cleans up for all.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._flows = 0
        self._cleanup = ExitStack()
        self._temporary_address: str | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._flows += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._flows -= 1
            if not self._flows:
                self._temporary_address = None
                self._cleanup.close()

    def set_default_variable(self, name: str, value: str) -> None:
        with self._lock:
            if not os.environ.get(name):
                os.environ[name] = value
                self._cleanup.callback(os.environ.pop, name, None)

    def temporary_address(self) -> str:
        with self._lock:
            if self._temporary_address is None:
                self._temporary_address = self._cleanup.enter_context(temporary_server())
            return self._temporary_address


_shared = _SharedByThreads()


@contextmanager
def default_servers() -> Iterator[None]:
    """Use the running stack, or else a temporary Prefect server. Afterwards, all is as it was.

    A server that the environment or a Prefect profile names comes first.
    """
    if FlowRunContext.get() or TaskRunContext.get():  # A subflow uses its parent's servers.
        yield
        return
    stack = Stack.read()
    with _shared:
        mlflow_address = stack.address_in_use("mlflow")
        if mlflow_address:
            _shared.set_default_variable(MLFLOW_VARIABLE, mlflow_address)
        has_prefect = get_current_settings().api.url is not None
        with temporary_settings({} if has_prefect else _prefect_settings(stack)):
            yield


def _prefect_settings(stack: Stack) -> Mapping[Any, str]:
    address = stack.address_in_use("prefect")
    is_local = address is None or stack.is_local_address("prefect", address)
    # Links to the run must lead to the stack's UI, because a temporary server has none.
    settings = {
        PREFECT_API_URL: address or _shared.temporary_address(),
        PREFECT_UI_URL: ui_address(address or stack.local_address("prefect")),
    }
    login = os.environ.get(SERVER_AUTH_VARIABLE)
    if is_local and login:
        settings[PREFECT_API_AUTH_STRING] = login
    return settings
