"""The step that compares two models."""

from pixkiln.tasks._config.analysis_parameters import CompareParameters
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._inference.comparison import CompareResult, compare, write_comparison
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._prefect.artifacts import publish_page
from pixkiln.tasks._prefect.steps import log, step
from pixkiln.tasks._reports.comparison import (
    comparison_caveats,
    comparison_page,
    comparison_title,
    describe_comparison,
)
from pixkiln.tasks._reports.pages import as_html, escape_markdown
from pixkiln.tasks._storage.paths import local_path


@step
def compare_models(
    baseline: ResolvedModel, candidate: ResolvedModel, data: Dataset, params: CompareParameters
) -> CompareResult:
    """Score both on the images that neither has seen, and publish how they differ."""
    result, differences = compare(baseline, candidate, data, params.metric, load_settings().limits)
    for caveat in comparison_caveats(result):
        log.info(caveat)
    page = comparison_page(result, differences, data)
    publish_page("comparison", *page, description=escape_markdown(describe_comparison(result)))
    if params.output:
        folder = local_path(params.output)
        write_comparison(folder, differences, as_html(comparison_title(result), page))
        log.info(f"The report and the images on which the models differ are in {folder}.")
    return result
