"""Labels for many images."""

from pixkiln import tasks
from pixkiln.flows._flat import flat_flow
from pixkiln.tasks._models.batch import PredictResult

__all__ = ["PredictResult", "predict"]


@flat_flow(tasks.PredictParameters)
def predict(given: tasks.PredictParameters) -> PredictResult:
    """Label every image with one version of a model, and write a row for each."""
    model = tasks.resolve_model(given.model, given.weights)
    return tasks.predict_images(model, given)
