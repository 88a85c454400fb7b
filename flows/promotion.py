"""A change of champion by hand."""

from pixkiln.tasks.config.parameters import PromoteParameters
from pixkiln.tasks.orchestration.flat_flow import flat_flow
from pixkiln.tasks.steps.promotion import promote_version

__all__ = ["promote"]


@flat_flow(PromoteParameters, lambda params: f"{params.name}-{params.version}")
def promote(params: PromoteParameters) -> int:
    """Make a version the champion, or decide on the pending one, and return its number."""
    return promote_version(params)
