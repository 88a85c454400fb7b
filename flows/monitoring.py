"""The health of all models, on one page."""

from pixkiln.tasks.config.analysis_parameters import StatusParameters
from pixkiln.tasks.orchestration.flat_flow import flat_flow
from pixkiln.tasks.reports.status import ModelStatus, StatusResult
from pixkiln.tasks.steps.status import report_status

__all__ = ["ModelStatus", "StatusResult", "status"]


@flat_flow(StatusParameters, lambda params: params.name or "models")
def status(params: StatusParameters) -> StatusResult:
    """Show each model's champion, its last and next runs, and its problems."""
    return report_status(params)
