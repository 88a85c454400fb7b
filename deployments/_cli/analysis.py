"""The commands that examine a dataset or two models, and train nothing."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from pixkiln.deployments._cli.flags import flags_from
from pixkiln.deployments._cli.output import Json, format_columns, show
from pixkiln.deployments._cli.runs import run_flow
from pixkiln.tasks._config.analysis_parameters import CompareParameters, ReviewParameters
from pixkiln.tasks._config.documents import validate_model


@flags_from(ReviewParameters)
def review(*, json: Json = False, **values: Any) -> None:
    """Find likely wrong labels, near-duplicates and outliers, before you pay for a GPU.

    Examples:
      pixkiln review ./tiles --output review
      pixkiln train ./tiles --extra-dataset review/suspects.csv
    """
    params = validate_model(ReviewParameters, values)

    from pixkiln.tasks._review.checks import check_review  # Imports numpy and httpx.

    result = run_flow("review", params, check_review)
    duplicates = (
        f"{result.near_duplicates:,} are near-duplicates, in {result.duplicate_groups:,} group(s): "
        f"{result.groups_across_labels:,} across labels, {result.groups_across_splits:,} across "
        "splits."
    )
    show(
        json,
        asdict(result),
        f"Of {result.images:,} images, {result.suspects:,} have a suspect label, and "
        f"{result.outliers:,} are outliers.",
        duplicates if result.near_duplicates else "There are no near-duplicates.",
        f"Report: {Path(result.output) / 'review.html'}",
    )


@flags_from(CompareParameters, positional=2)
def compare(*, json: Json = False, **values: Any) -> None:
    """Score two models on the same images, which neither was trained on.

    Example:
      pixkiln compare tiles tiles/4 --dataset ./tiles --output comparison
    """
    params = validate_model(CompareParameters, values)

    # These import numpy and httpx.
    from pixkiln.deployments._cli import flow_inputs
    from pixkiln.tasks._reports.comparison import class_table, describe_comparison

    result = run_flow("compare", params, flow_inputs.check_compare)
    show(
        json,
        asdict(result),
        f"Baseline: {result.baseline}. Candidate: {result.candidate}.",
        *format_columns(class_table(result)),
        f"The candidate fixes {result.fixed:,} of the baseline's mistakes, and makes "
        f"{result.broken:,} new one(s).",
        describe_comparison(result),
    )
