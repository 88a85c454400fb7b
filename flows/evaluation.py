"""A model's scores on labelled images."""

from dataclasses import dataclass

from pixkiln import tasks
from pixkiln.tasks.evaluation.scores import Scores
from pixkiln.tasks.orchestration.flat_flow import flat_flow
from pixkiln.tasks.storage.base import local_path
from pixkiln.tasks.storage.outputs import check_evaluate_output

__all__ = ["EvaluateResult", "evaluate"]


@dataclass(frozen=True, kw_only=True)
class EvaluateResult(Scores):
    """A model's scores, and which model it was."""

    model_version: str


@flat_flow(tasks.EvaluateParameters, lambda params: params.model or "weights")
def evaluate(params: tasks.EvaluateParameters) -> EvaluateResult:
    """Score a model on a dataset's test split or, if there is none, on all unseen images."""
    if params.output:
        check_evaluate_output(local_path(params.output))
    model = tasks.resolve_model(params.model, params.weights)
    source = tasks.fetch_dataset(params.dataset)
    data = tasks.prepare_test_images(source, model, params)
    scores = tasks.score_model(model.folder, data, whole=not data.has_test_split)
    tasks.report_scores(model, data, scores, output=params.output)
    return EvaluateResult(**scores.as_dict(), model_version=model.version)
