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
from pixkiln.tasks.data.formats.fetch import absolute_dataset, absolute_image_folder, check_dataset
from pixkiln.tasks.evaluation.comparison import check_comparable, check_comparison
from pixkiln.tasks.planning.request import check_request, prechecked
from pixkiln.tasks.prediction.heat_map_files import check_heat_map_folder
from pixkiln.tasks.prediction.listing import open_sources
from pixkiln.tasks.prediction.output import Output, store_if_long
from pixkiln.tasks.registry.references import resolve, resolve_model
from pixkiln.tasks.registry.state_dicts import is_weights_file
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
    open_sources(params.images)
    if params.output:
        Output(params.output).check()
    if params.explain:
        check_heat_map_folder(params.explain, params.images)
    resolve(params.model, params.weights)


def flow_arguments(params: BaseModel) -> dict[str, Any]:
    """What to call the flow with. A shell's glob can name more images than Prefect accepts."""
    values = with_absolute_paths(params)
    if "images" in values:
        values["images"] = store_if_long(values["images"], Output(values["output"]))
    return values


def with_absolute_paths(params: BaseModel) -> dict[str, Any]:
    """Return the parameters that the user set, with each local path made absolute.

    Prefect stores a run's parameters. They must mean the same when someone reads them later, or
    retries the run from another folder.
    """
    values = params.model_dump(exclude_unset=True)
    if "dataset" in values:
        values["dataset"] = absolute_dataset(values["dataset"])
    if values.get("extra_dataset"):
        values["extra_dataset"] = [absolute_dataset(name) for name in values["extra_dataset"]]
    if values.get("image_folder"):
        dataset = values.get("dataset", "")
        values["image_folder"] = absolute_image_folder(values["image_folder"], dataset)
    if values.get("deepspeed_config"):
        values["deepspeed_config"] = str(local_path(values["deepspeed_config"]))
    if "images" in values:
        values["images"] = [_absolute_source(source) for source in values["images"]]
    for key in ("output", "explain", "weights", "model", "baseline", "candidate"):
        value = values.get(key)
        if value and _is_local_path(key, value):
            trailing_slash = "/" if value.endswith("/") else ""
            values[key] = str(local_path(value)) + trailing_slash
    return values


def _absolute_source(source: str) -> str:
    is_url = "://" in source
    return source if is_url else str(local_path(source))


def _is_local_path(key: str, value: str) -> bool:
    """`model` and `weights` can also name a registered model, and `output` can be in S3."""
    if key in ("output", "explain"):
        return not value.startswith("s3://")
    if key == "weights" and is_weights_file(value):
        return True
    return value.startswith((".", "~"))
