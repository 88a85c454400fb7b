"""Listing what is registered."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from mlflow import MlflowClient

from pixkiln.tasks._tracking.connection import with_retries
from pixkiln.tasks._tracking.version import ModelVersion

_PAGE_SIZE = 1000  # The most models that MLflow returns at once.


@dataclass(frozen=True, kw_only=True)
class ListedVersion(ModelVersion):
    """A version, with its aliases and the time of its registration."""

    aliases: list[str]
    registered: datetime


def model_names() -> list[str]:
    models = with_retries(lambda mlflow: list(_all_pages(mlflow.search_registered_models)))
    return sorted(model.name for model in models)


def list_versions(name: str) -> list[ListedVersion]:
    """The newest first. A name that is not registered has none."""

    def call(mlflow: MlflowClient) -> list[ListedVersion]:
        entities = list(_all_pages(partial(mlflow.search_model_versions, f"name = '{name}'")))
        # A search does not return the aliases.
        aliases = mlflow.get_registered_model(name).aliases if entities else {}
        return [_as_record(entity, aliases) for entity in entities]

    return sorted(with_retries(call), key=lambda version: -version.number)


def _all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    page = search(max_results=_PAGE_SIZE)
    yield from page
    while page.token:
        page = search(max_results=_PAGE_SIZE, page_token=page.token)
        yield from page


def _as_record(entity: Any, aliases: dict[str, str]) -> ListedVersion:
    number = int(entity.version)
    return ListedVersion(
        name=entity.name,
        number=number,
        run_id=entity.run_id,
        tags=entity.tags,
        aliases=sorted(alias for alias, target in aliases.items() if int(target) == number),
        registered=datetime.fromtimestamp(entity.creation_timestamp / 1000, UTC),
    )
