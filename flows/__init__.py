"""pixkiln's Prefect flows, and the records that they return."""

from pixkiln.flows.comparison import CompareResult, compare
from pixkiln.flows.evaluation import EvaluateResult, evaluate
from pixkiln.flows.prediction import PredictResult, predict
from pixkiln.flows.promotion import promote
from pixkiln.flows.reviewing import ReviewResult, review
from pixkiln.flows.sweeping import sweep
from pixkiln.flows.training import TrainResult, train
from pixkiln.flows.tuning import TuneResult, tune

__all__ = [
    "CompareResult",
    "EvaluateResult",
    "PredictResult",
    "ReviewResult",
    "TrainResult",
    "TuneResult",
    "compare",
    "evaluate",
    "predict",
    "promote",
    "review",
    "sweep",
    "train",
    "tune",
]
