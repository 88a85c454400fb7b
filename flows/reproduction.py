"""A registered version, trained again from its own record."""

from pixkiln import tasks
from pixkiln.tasks.config.analysis_parameters import ReproduceParameters
from pixkiln.tasks.orchestration.flat_flow import flat_flow
from pixkiln.tasks.steps.reproducing import (
    ReproduceResult,
    plan_reproduction,
    read_original,
    report_reproduction,
    restore_dataset,
    train_again,
)

__all__ = ["ReproduceResult", "reproduce"]


@flat_flow(ReproduceParameters, lambda params: params.model)
def reproduce(params: ReproduceParameters) -> ReproduceResult:
    """Train a version again as it was, and say whether the weights are identical."""
    original, request = read_original(params)
    restored = restore_dataset(original)
    if restored.data is None:
        return report_reproduction(original, restored, None, None)
    plan = plan_reproduction(original, request, restored.data)
    with tasks.claim_job(request, plan, restored.data) as job:
        trained = train_again(original, job, request, plan, restored.data)
        return report_reproduction(original, restored, job, trained)
