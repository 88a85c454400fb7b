"""Checks a command's parameters before its flow starts, and makes their paths absolute.

Nothing here may import Prefect, because the server's address is not set yet.
"""

from typing import Any

from pydantic import BaseModel

from pixkiln.tasks.config.analysis_parameters import CompareParameters
from pixkiln.tasks.config.documents import validate_model
from pixkiln.tasks.config.parameters import (
    EvaluateParameters,
    PredictParameters,
    TrainParameters,
    TuneParameters,
)
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.data.formats.fetch import check_dataset
from pixkiln.tasks.evaluation.comparison import check_comparable, check_comparison
from pixkiln.tasks.planning.paths import with_absolute_paths
from pixkiln.tasks.planning.request import check_request, prechecked
from pixkiln.tasks.prediction.heat_map_files import check_heat_map_folder
from pixkiln.tasks.prediction.listing import open_sources
from pixkiln.tasks.prediction.output import Output, store_if_long
from pixkiln.tasks.prediction.scoring import check_target
from pixkiln.tasks.registry.references import resolve, resolve_model
from pixkiln.tasks.storage.base import local_path
from pixkiln.tasks.storage.outputs import check_evaluate_output


def check_train(params: TrainParameters) -> None:
    """Check the request, and hand it on so that the flow need not check it again."""
    flow_params = validate_model(TrainParameters, with_absolute_paths(params))
    prechecked.set(check_request(flow_params, typed_dataset=params.dataset))


def check_tune(params: TuneParameters) -> None:
    load_settings().search_space(params.recipe)
    flow_params = validate_model(TuneParameters, with_absolute_paths(params)).for_training()
    prechecked.set(check_request(flow_params, typed_dataset=params.dataset))


def check_compare(params: CompareParameters) -> None:
    check_comparison(params)
    check_comparable(resolve_model(params.baseline), resolve_model(params.candidate))


def check_evaluate(params: EvaluateParameters) -> None:
    check_dataset(params.dataset)
    if params.output:
        check_evaluate_output(local_path(params.output))
    resolve(params.model, params.weights)


def check_predict(params: PredictParameters) -> None:
    check_target(params)
    open_sources(params.images, may_be_empty=params.append)
    if params.output:
        Output(params.output).check(append=params.append)
    if params.explain:
        check_heat_map_folder(params.explain, params.images)
    resolve(params.model, params.weights)


def flow_arguments(params: BaseModel) -> dict[str, Any]:
    """What to call the flow with. A shell's glob can name more images than Prefect accepts."""
    values = with_absolute_paths(params)
    if "images" in values:
        values["images"] = store_if_long(values["images"], Output(values["output"]))
    return values
