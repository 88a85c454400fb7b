"""pixkiln's Prefect flows, and the records that they return."""

from pixkiln.flows.evaluation import EvaluateResult, evaluate
from pixkiln.flows.prediction import PredictResult, predict
from pixkiln.flows.promotion import promote
from pixkiln.flows.training import TrainResult, train

__all__ = [
    "EvaluateResult",
    "PredictResult",
    "TrainResult",
    "evaluate",
    "predict",
    "promote",
    "train",
]
