"""The step that labels many images."""

from prefect.runtime import flow_run

from pixkiln.tasks._home import home
from pixkiln.tasks._models.batch import PredictResult, predict_to_file
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._parameters import PredictParameters
from pixkiln.tasks._steps import log, step


@step
def predict_images(model: ResolvedModel, given: PredictParameters) -> PredictResult:
    """Write one row for each image. A bad image gets a row with its error."""
    output = given.output or str(home() / "predictions" / f"{flow_run.id}.csv")
    result = predict_to_file(model, list(given.images), output, given.top_k)
    log.info(
        f"Of {result.listed:,} files, {result.scored:,} were scored, {result.failed:,} failed and "
        f"{result.ignored:,} were ignored. The rows are in {result.output}."
    )
    return result
