"""The steps of pixkiln's flows, for flows of your own. Names load on first use."""

from typing import TYPE_CHECKING

from pixkiln.model_zoo._lazy import lazy_exports

if TYPE_CHECKING:
    from pixkiln.tasks._checking import check_history, check_parameters
    from pixkiln.tasks._data import fetch_dataset, prepare_dataset, prepare_test_images
    from pixkiln.tasks._evaluation import report_scores, resolve_model, score_model
    from pixkiln.tasks._outcome import report_training
    from pixkiln.tasks._parameters import EvaluateParameters, PredictParameters, TrainParameters
    from pixkiln.tasks._prediction import (
        claim_output,
        list_images,
        pin_model,
        score_images,
        score_shard,
        write_predictions,
    )
    from pixkiln.tasks._promotion import promote_model
    from pixkiln.tasks._registration import register_model
    from pixkiln.tasks._training import claim_job, describe_job, plan_training, train_model

__all__ = [
    "EvaluateParameters",
    "PredictParameters",
    "TrainParameters",
    "check_history",
    "check_parameters",
    "claim_job",
    "claim_output",
    "describe_job",
    "fetch_dataset",
    "list_images",
    "pin_model",
    "plan_training",
    "prepare_dataset",
    "prepare_test_images",
    "promote_model",
    "register_model",
    "report_scores",
    "report_training",
    "resolve_model",
    "score_images",
    "score_model",
    "score_shard",
    "train_model",
    "write_predictions",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "_checking": ["check_history", "check_parameters"],
        "_data": ["fetch_dataset", "prepare_dataset", "prepare_test_images"],
        "_evaluation": ["report_scores", "resolve_model", "score_model"],
        "_outcome": ["report_training"],
        "_parameters": ["EvaluateParameters", "PredictParameters", "TrainParameters"],
        "_prediction": [
            "claim_output",
            "list_images",
            "pin_model",
            "score_images",
            "score_shard",
            "write_predictions",
        ],
        "_promotion": ["promote_model"],
        "_registration": ["register_model"],
        "_training": ["claim_job", "describe_job", "plan_training", "train_model"],
    },
)
