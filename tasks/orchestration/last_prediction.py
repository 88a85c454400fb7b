"""What each model's last prediction run found, for `status`.

It is a Prefect variable, so `status` needs one request, and no access to any output.
"""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import VariableCreate, VariableUpdate
from pydantic import BaseModel, ValidationError

from pixkiln.tasks.orchestration.client import PAGE_SIZE, call_prefect
from pixkiln.tasks.orchestration.name_prefix import prefixed
from pixkiln.tasks.prediction.rows import PredictResult
from pixkiln.tasks.runtime.home import fingerprint

log = logging.getLogger(__name__)

_MAX_SENTENCE = 400  # A variable holds 5,000 characters, and a class's name has no limit.


class LastPrediction(BaseModel):
    """All but `time` are of the last run that scored any image. A routine one is preferred."""

    time: datetime
    is_routine: bool = False
    output: str | None = None
    scored_at: datetime | None = None
    version: str | None = None
    scored: int = 0
    failed: int = 0
    review_share: float | None = None
    """The share that is `review` or `unknown`. None if the model makes no decisions."""
    drift: list[str] = []


def read_last_predictions(
    client: SyncPrefectClient, names: Iterable[str]
) -> dict[str, LastPrediction]:
    """By the model's name. A model that has never predicted is left out."""
    models = {_variable_name(name): name for name in names}
    found = {}
    variables = iter(models)
    while page := list(islice(variables, PAGE_SIZE)):
        query = {"variables": {"name": {"any_": page}}}
        for variable in client.request("POST", "/variables/filter", json=query).json():
            with suppress(ValidationError):  # Anybody can edit a variable.
                found[models[variable["name"]]] = LastPrediction.model_validate(variable["value"])
    return found


def record_prediction(name: str, result: PredictResult, *, is_routine: bool) -> None:
    """A routine run is scheduled, or appends. A failure is logged, and never fails the run."""
    try:
        call_prefect(lambda client: _record(client, name, result, is_routine))
    except Exception as error:
        log.warning(f"`pixkiln status` will not show this run, which was not recorded: {error}")


def _record(client: SyncPrefectClient, name: str, result: PredictResult, is_routine: bool) -> None:
    now = datetime.now(UTC)
    last = read_last_predictions(client, [name]).get(name) or LastPrediction(time=now)
    is_routine = is_routine or (last.is_routine and result.output == last.output)
    if result.scored and (is_routine or not last.is_routine):  # A trial must not hide drift.
        accepted = result.decisions.get("accept")
        last = LastPrediction(
            time=now,
            is_routine=is_routine,
            output=result.output,
            scored_at=now,
            version=result.model_version,
            scored=result.scored,
            failed=result.failed,
            review_share=None if accepted is None else 1 - accepted / result.scored,
            drift=[sentence[:_MAX_SENTENCE] for sentence in result.drift],
        )
    last.time = now
    variable, value = _variable_name(name), last.model_dump(mode="json")
    if client.read_variable_by_name(variable):
        client.update_variable(VariableUpdate(name=variable, value=value))
    else:
        client.create_variable(VariableCreate(name=variable, value=value, tags=["pixkiln"]))


def _variable_name(model: str) -> str:
    """Prefect allows fewer characters than a model's name has."""
    slug = re.sub(r"[^a-z0-9]+", "-", model.lower())
    return prefixed(f"last-prediction-{slug}-{fingerprint(model)[:8]}")
