"""What can be checked of a review before any image is read."""

from pixkiln.tasks._config.analysis_parameters import ReviewParameters
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._datasets.sources.fetch import check_dataset
from pixkiln.tasks._review.files import check_review_output
from pixkiln.tasks._review.images import backbone_chooser
from pixkiln.tasks._storage.paths import local_path


def check_review(params: ReviewParameters) -> None:
    check_dataset(params.dataset)
    if params.output:
        check_review_output(local_path(params.output))
    backbone_chooser(params, load_settings())
