"""Loading a registered model from Python. This is no step, and needs no Prefect server."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pixkiln.tasks.orchestration.servers.state import MLFLOW_VARIABLE, Stack
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.runtime.failures import expected_failures

if TYPE_CHECKING:
    from pixkiln.model_zoo import Classifier


def load_model(model: str, *, device: str | None = None) -> "Classifier":
    """Load NAME (its champion), NAME@alias, NAME/3, a models:/ URI or a folder, ready to predict.

    It finds the registry as the commands do, and by default uses a GPU if there is one.
    """
    from pixkiln.model_zoo import Classifier  # Imports torch.

    with expected_failures(), _mlflow_of_the_stack():
        folder = resolve_model(model).folder
    return Classifier.load(folder, device=device)


@contextmanager
def _mlflow_of_the_stack() -> Iterator[None]:
    address = Stack.read().address_in_use("mlflow")
    if not address or os.environ.get(MLFLOW_VARIABLE):
        yield
        return
    os.environ[MLFLOW_VARIABLE] = address
    try:
        yield
    finally:
        os.environ.pop(MLFLOW_VARIABLE, None)
