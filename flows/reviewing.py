"""A dataset's likely wrong labels, near-duplicates and outliers."""

from pixkiln import tasks
from pixkiln.tasks._config.analysis_parameters import ReviewParameters
from pixkiln.tasks._data import prepare_review
from pixkiln.tasks._prefect.flat_flow import flat_flow
from pixkiln.tasks._preflight.naming import dataset_subject
from pixkiln.tasks._review.checks import check_review
from pixkiln.tasks._reviewing import ReviewResult, report_review, review_images

__all__ = ["ReviewResult", "review"]


@flat_flow(ReviewParameters, lambda params: dataset_subject(params.dataset))
def review(params: ReviewParameters) -> ReviewResult:
    """Find likely wrong labels, near-duplicates and outliers in a dataset, before training."""
    check_review(params)
    source = tasks.fetch_dataset(params.dataset)
    images = prepare_review(source, params)
    findings = review_images(images)
    return report_review(findings, params)
