"""A dataset's likely wrong labels, near-duplicates and outliers."""

from pixkiln import tasks
from pixkiln.tasks.config.analysis_parameters import ReviewParameters
from pixkiln.tasks.orchestration.flat_flow import flat_flow
from pixkiln.tasks.planning.naming import dataset_subject
from pixkiln.tasks.review.files import check_review
from pixkiln.tasks.steps.data import prepare_review
from pixkiln.tasks.steps.reviewing import ReviewResult, report_review, review_images

__all__ = ["ReviewResult", "review"]


@flat_flow(ReviewParameters, lambda params: dataset_subject(params.dataset))
def review(params: ReviewParameters) -> ReviewResult:
    """Find likely wrong labels, near-duplicates and outliers in a dataset, before training."""
    check_review(params)
    source = tasks.fetch_dataset(params.dataset)
    images = prepare_review(source, params)
    findings = review_images(images)
    return report_review(findings, params)
