"""The steps that can end a train run before it costs anything."""

from pixkiln.tasks._config.parameters import TrainParameters
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._prefect.deployment_defaults import stored_deployment
from pixkiln.tasks._prefect.steps import log, step
from pixkiln.tasks._preflight import history, naming
from pixkiln.tasks._preflight.request import Request, check_request, prechecked


@step
def check_parameters(given: TrainParameters) -> Request:
    """Check the target, recipe, network, paths and registry."""
    request = prechecked.get()
    if request is None or request.params != given:
        request = check_request(given)
    deployment = stored_deployment() if naming.may_be_misnamed(given) else None
    return naming.without_inherited_name(request, *deployment) if deployment else request


@step
def check_history(request: Request, data: Dataset) -> str | None:
    """Compare the data with earlier versions'. Returns the reason to skip the run, if any."""
    history.check_shares_a_class(request.name, data)
    reason = history.reason_to_skip(request, data)
    if reason:
        log.info(f"Skipped: {reason}")
    return reason
