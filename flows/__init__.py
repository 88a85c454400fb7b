"""pixkiln's Prefect flows, and the records that they return."""

from pixkiln.flows.comparison import CompareResult, compare
from pixkiln.flows.evaluation import EvaluateResult, evaluate
from pixkiln.flows.labelling import (
    AddLabelsResult,
    ListLabelsResult,
    PullLabelsResult,
    PushLabelsResult,
    SampleLabelsResult,
    add_labels,
    list_labels,
    pull_labels,
    push_labels,
    sample_labels,
    undo_labels,
)
from pixkiln.flows.monitoring import ModelStatus, StatusResult, status
from pixkiln.flows.prediction import PredictResult, predict
from pixkiln.flows.promotion import promote
from pixkiln.flows.reproduction import ReproduceResult, reproduce
from pixkiln.flows.reviewing import ReviewResult, review
from pixkiln.flows.sweeping import sweep
from pixkiln.flows.training import TrainResult, train
from pixkiln.flows.tuning import TuneResult, tune

__all__ = [
    "AddLabelsResult",
    "CompareResult",
    "EvaluateResult",
    "ListLabelsResult",
    "ModelStatus",
    "PredictResult",
    "PullLabelsResult",
    "PushLabelsResult",
    "ReproduceResult",
    "ReviewResult",
    "SampleLabelsResult",
    "StatusResult",
    "TrainResult",
    "TuneResult",
    "add_labels",
    "compare",
    "evaluate",
    "list_labels",
    "predict",
    "promote",
    "pull_labels",
    "push_labels",
    "reproduce",
    "review",
    "sample_labels",
    "status",
    "sweep",
    "train",
    "tune",
    "undo_labels",
]
