"""Giving a scheduled run the parameters that its deployment shows.

The schedule dialog of Prefect's V2 UI stores a null for each optional parameter that the user
leaves alone, and a schedule's values override the deployment's. So a null in a scheduled run is
read as "not overridden".
"""

from collections.abc import Mapping
from typing import Any

from prefect import get_client
from pydantic import BaseModel, ValidationError

from pixkiln.tasks._prefect.run_names import current_run, update_run


def with_deployment_values(model: type[BaseModel], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The flow's arguments, without a schedule's nulls. The run's page shows the result too."""
    run = current_run()
    if not (run and run.auto_scheduled and run.deployment_id):
        return dict(arguments)
    if None not in run.parameters.values():
        return dict(arguments)

    # This may not fail in silence, or the run would train another model.
    with get_client(sync_client=True) as client:
        deployed = client.read_deployment(run.deployment_id).parameters
    parameters = fill_nulls(model, run.parameters, deployed)
    update_run(run, parameters=parameters)
    return parameters


def fill_nulls(
    model: type[BaseModel], scheduled: Mapping[str, Any], deployed: Mapping[str, Any]
) -> dict[str, Any]:
    """Replace each null with the deployment's value, or else leave it to the default.

    A null stays if the deployment's value conflicts with one of the schedule's own. So a schedule
    can give `weights` where the deployment has `model`.
    """
    parameters = {name: value for name, value in scheduled.items() if value is not None}
    nulls = [name for name in scheduled if name not in parameters]
    inherited = {name: deployed[name] for name in nulls if deployed.get(name) is not None}
    parameters |= inherited
    if not _has_conflict(model, parameters):
        return parameters
    for name in inherited:
        cleared = parameters | {name: None}
        if not _errors(model, cleared):
            return cleared
    return parameters


def _has_conflict(model: type[BaseModel], values: Mapping[str, Any]) -> bool:
    """Whether each value is valid alone, but not together. Such an error names no field."""
    return () in _errors(model, values)


def _errors(model: type[BaseModel], values: Mapping[str, Any]) -> list[tuple[int | str, ...]]:
    """The location of each error."""
    try:
        model.model_validate(values)
    except ValidationError as error:
        return [detail["loc"] for detail in error.errors()]
    return []
