"""Two models on the same unseen images."""

from pixkiln import tasks
from pixkiln.tasks.config.analysis_parameters import CompareParameters
from pixkiln.tasks.evaluation.comparison import CompareResult, check_comparable, check_comparison
from pixkiln.tasks.orchestration.flat_flow import flat_flow
from pixkiln.tasks.steps.evaluation import compare_models

__all__ = ["CompareResult", "compare"]


@flat_flow(CompareParameters, lambda params: params.candidate)
def compare(params: CompareParameters) -> CompareResult:
    """Score two models on the same images, which neither has seen, and show how they differ."""
    check_comparison(params)
    baseline = tasks.resolve_model(params.baseline)
    candidate = tasks.resolve_model(params.candidate)
    check_comparable(baseline, candidate)
    source = tasks.fetch_dataset(params.dataset)
    data = tasks.prepare_test_images(source, candidate, params, labels_of=baseline.name)
    return compare_models(baseline, candidate, data, params)
