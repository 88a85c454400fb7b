"""Labels for many images."""

from pixkiln import tasks
from pixkiln.flows._flat import flat_flow
from pixkiln.tasks._predictions.rows import PredictResult

__all__ = ["PredictResult", "predict"]


@flat_flow(tasks.PredictParameters, lambda given: given.model or "weights")
def predict(given: tasks.PredictParameters) -> PredictResult:
    """Label the images that the output does not have yet, with one version of a model."""
    if given.shard:
        return tasks.score_shard(given)
    with tasks.claim_output(given) as output:
        model = tasks.pin_model(output, given)
        work = tasks.list_images(output, model, given)
        tasks.score_images(work, given)
        return tasks.write_predictions(work)
