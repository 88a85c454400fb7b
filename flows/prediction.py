"""Labels for many images."""

from pixkiln import tasks
from pixkiln.tasks.orchestration.flat_flow import flat_flow
from pixkiln.tasks.prediction.rows import PredictResult

__all__ = ["PredictResult", "predict"]


@flat_flow(tasks.PredictParameters, lambda params: params.model or "weights")
def predict(params: tasks.PredictParameters) -> PredictResult:
    """Label the images that the output does not have yet, with one version of a model."""
    if params.shard:
        return tasks.score_shard(params)
    with tasks.claim_output(params) as output:
        model = tasks.pin_model(output, params)
        work = tasks.list_images(output, model, params)
        tasks.score_images(work, params)
        result = tasks.write_predictions(work)
        if params.explain:
            tasks.explain_images(model, params)
        return result
