"""A user's DeepSpeed configuration file.

pixkiln owns the batches, the optimizer and the precision, so the file's values for those become run
parameters. DeepSpeed gets the options for sharding and communication.
"""

from dataclasses import dataclass
from typing import Any

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.documents import read_document, validate_model
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.runtime.home import expand_home

_PASSED_ON = {
    "zero_optimization",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    "gradient_clipping",
    "communication_data_type",
    "prescale_gradients",
    "gradient_predivide_factor",
    "aio",
    "steps_per_print",
    "wall_clock_breakdown",
}
_PARAMETERS = {
    "train_batch_size": "batch_size",
    "gradient_accumulation_steps": "accumulation",
    "optimizer.params.lr": "lr",
    "optimizer.params.weight_decay": "weight_decay",
}
_STAGE_KEY = "zero_optimization.stage"
_DEFAULT_STAGE = TrainParameters.model_fields["zero_stage"].default


@dataclass(frozen=True, kw_only=True)
class DeepSpeedConfig:
    params: TrainParameters
    """The run's parameters. Those that it left unset have the file's values."""
    engine_options: dict[str, Any]
    ignored: list[str]
    """The keys that have no effect, with dots between their levels."""


def read_deepspeed_config(params: TrainParameters) -> DeepSpeedConfig:
    """Without a file, the parameters come back as they are."""
    if not params.deepspeed_config:
        return DeepSpeedConfig(params=params, engine_options={}, ignored=[])
    if params.strategy == "fsdp":
        raise InputError("deepspeed_config is for the strategy deepspeed, but strategy is fsdp.")
    path = expand_home(params.deepspeed_config)
    config = _without_auto(read_document(path, ".json"))
    values = _flatten(config)

    from_file = _take_parameters(values)
    changes = {name: value for name, value in from_file.items() if getattr(params, name) is None}
    changes["strategy"] = "deepspeed"
    changes["zero_stage"] = values.get(_STAGE_KEY, params.zero_stage)
    if params.zero_stage not in (_DEFAULT_STAGE, changes["zero_stage"]):
        raise InputError(
            f"zero_stage is {params.zero_stage}, but {path} has stage {changes['zero_stage']}."
        )
    if not isinstance(config.get("zero_optimization", {}), dict):
        raise InputError(f'{path}: zero_optimization must be an object, such as {{"stage": 2}}.')
    return DeepSpeedConfig(
        params=validate_model(
            TrainParameters, params.model_dump(exclude_unset=True) | changes, f"{path}: "
        ),
        engine_options={key: value for key, value in config.items() if key in _PASSED_ON},
        ignored=[key for key in values if key.partition(".")[0] not in _PASSED_ON],
    )


def _take_parameters(values: dict[str, Any]) -> dict[str, Any]:
    """Remove the values that have an equivalent run parameter, and return those parameters."""
    parameters = {name: values.pop(key) for key, name in _PARAMETERS.items() if key in values}
    if values.pop("bf16.enabled", False):
        parameters["precision"] = "bf16"
    if not values.get("fp16.enabled"):
        values.pop("fp16.enabled", None)
    if "optimizer.type" in values:
        optimizer = str(values.pop("optimizer.type")).lower()
        # DeepSpeed's Adam decouples the weight decay unless it is told not to.
        if optimizer == "adam" and values.pop("optimizer.params.adam_w_mode", True):
            optimizer = "adamw"
        parameters["optimizer"] = optimizer
    return parameters


def _without_auto(table: dict[str, Any]) -> dict[str, Any]:
    """Files for Hugging Face's Trainer write "auto" for a value that the trainer should choose."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if value != "auto"
    }


def _flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    values = {}
    for key, value in table.items():
        if isinstance(value, dict):
            values.update(_flatten(value, f"{prefix}{key}."))
        else:
            values[f"{prefix}{key}"] = value
    return values
