"""A model's scores on labelled images."""

from dataclasses import dataclass

from pixkiln import tasks
from pixkiln.flows._flat import flat_flow
from pixkiln.tasks._models.scoring import Scores

__all__ = ["EvaluateResult", "evaluate"]


@dataclass(frozen=True, kw_only=True)
class EvaluateResult(Scores):
    """A model's scores, and which model it was."""

    model_version: str


@flat_flow(tasks.EvaluateParameters, lambda given: given.model or "weights")
def evaluate(given: tasks.EvaluateParameters) -> EvaluateResult:
    """Score a model on a data set's test split or, if it has none, on all that it has not seen."""
    model = tasks.resolve_model(given.model, given.weights)
    source = tasks.fetch_dataset(given.dataset)
    data = tasks.prepare_test_images(source, model, given)
    scores = tasks.score_model(model.folder, data, whole=not data.has_test_split)
    tasks.report_scores(model, data, scores)
    return EvaluateResult(**vars(scores), model_version=model.version)
