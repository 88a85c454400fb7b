"""A change of champion by hand."""

from pixkiln.tasks._config.parameters import PromoteParameters
from pixkiln.tasks._manual_promotion import promote_version
from pixkiln.tasks._prefect.flat_flow import flat_flow

__all__ = ["promote"]


@flat_flow(PromoteParameters, lambda params: f"{params.name}-{params.version}")
def promote(params: PromoteParameters) -> int:
    """Make a version the champion, regardless of its scores, and return its number."""
    return promote_version(params)
