"""The steps that can end a train run before it costs anything."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from pixkiln.tasks._config.parameters import TrainParameters
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._prefect.deployment_defaults import stored_deployment
from pixkiln.tasks._prefect.locks import promotion_lock
from pixkiln.tasks._prefect.steps import log, step
from pixkiln.tasks._preflight import history
from pixkiln.tasks._preflight.naming import NameFinder
from pixkiln.tasks._preflight.request import Request, check_request, prechecked


@step
def check_parameters(given: TrainParameters) -> Request:
    """Check the target, recipe, network, paths and registry, and find the model's name."""
    request = prechecked.get()
    if request is None or request.params != given:
        request = check_request(given)
    finder = NameFinder(given, request.settings, stored_deployment() if given.name else None)
    if finder.is_given:
        return request
    name = finder.find()
    if name != request.name:
        _log_other_name(name, request.name)
        # The name decides the model of a warm start.
        renamed = check_request(given.model_copy(update={"name": name}))
        request = replace(renamed, start_time=request.start_time)
    return replace(request, name_finder=finder)


@contextmanager
def settled_name(request: Request) -> Iterator[Request]:
    """Register the version inside this. Another dataset may have taken a free name meanwhile."""
    from pixkiln.tasks._tracking import registry  # Imports mlflow.

    finder = request.name_finder
    timeout_seconds = request.settings.jobs.outage_seconds
    while finder and finder.was_free:
        with promotion_lock(request.name, timeout_seconds):
            is_free = registry.find(request.name, "latest", timeout_seconds) is None
            name = request.name if is_free else finder.find()
            if name == request.name:
                yield request
                return
        _log_other_name(name, request.name)
        params = request.params.model_copy(update={"name": name})
        request = replace(request, name=name, params=params)
    yield request


def _log_other_name(name: str, taken: str) -> None:
    log.info(
        f'"{taken}" is the name of another dataset\'s model, so this one is named "{name}". '
        "Set name to choose another."
    )


@step
def check_history(request: Request, data: Dataset) -> str | None:
    """Compare the data with earlier versions'. Returns the reason to skip the run, if any."""
    history.check_shares_a_class(request.name, data)
    history.check_shares_an_image(request, data)
    reason = history.reason_to_skip(request, data)
    if reason:
        log.info(f"Skipped: {reason}")
    return reason
