"""The steps that review a dataset's labels and images."""

import time
import uuid
from dataclasses import dataclass

from pixkiln.tasks.config.analysis_parameters import ReviewParameters
from pixkiln.tasks.data.manifest import SPLITS
from pixkiln.tasks.orchestration.runs import publish_page, show_headline, tag_review
from pixkiln.tasks.orchestration.steps import step
from pixkiln.tasks.reports.pages import as_html
from pixkiln.tasks.reports.review import (
    ARTIFACT_PICTURES,
    FILE_PICTURES,
    review_counts,
    review_page,
    review_title,
)
from pixkiln.tasks.review.files import write_review
from pixkiln.tasks.review.findings import Review, ReviewImages, review_dataset
from pixkiln.tasks.runtime.home import home
from pixkiln.tasks.storage.base import local_path


@dataclass(frozen=True, kw_only=True)
class ReviewResult:
    """What a review found. Each count is that of the rows in its table."""

    images: int
    suspects: int
    near_duplicates: int
    duplicate_groups: int
    groups_across_labels: int
    groups_across_splits: int
    outliers: int
    output: str


@step
def review_images(images: ReviewImages) -> Review:
    """Find the likely wrong labels, the near-duplicates and the outliers."""
    return review_dataset(images)


@step
def report_review(review: Review, params: ReviewParameters) -> ReviewResult:
    """Fill the output folder, and publish the worst findings on the run's page."""
    folder = home() / "reviews" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    if params.output:
        folder = local_path(params.output)
    page = review_page(review, folder, FILE_PICTURES)
    write_review(folder, review, as_html(review_title(review), page))
    counts = review_counts(review)
    publish_page("review", *review_page(review, folder, ARTIFACT_PICTURES), description=counts)
    show_headline(counts)
    tag_review(len(review.suspects))
    groups = review.duplicates
    return ReviewResult(
        images=sum(review.data.counts[split] for split in SPLITS),
        suspects=len(review.suspects),
        near_duplicates=sum(len(group.entries) for group in groups),
        duplicate_groups=len(groups),
        groups_across_labels=sum(group.crosses_labels for group in groups),
        groups_across_splits=sum(group.crosses_splits for group in groups),
        outliers=len(review.outliers),
        output=str(folder),
    )
