"""The `[tune.RECIPE]` tables of `pixkiln.toml`, each of which changes a recipe's search space."""

from typing import Any, Self

from pydantic import model_validator

from pixkiln.model_zoo._errors import InputError, suggest
from pixkiln.tasks._config.documents import validate_model
from pixkiln.tasks._config.parameters import TrainParameters
from pixkiln.tasks._config.targets.base import SettingsTable

Value = bool | int | float | str

WHOLE_NUMBERS = ("batch_size", "image_size")
_NUMBERS = ("lr", "weight_decay", "epochs", *WHOLE_NUMBERS)
_TUNABLE = (*_NUMBERS, "augment", "optimizer", "schedule", "balance", "model")
"""All are parameters of train, so that a plain command repeats the winner."""


class Range(SettingsTable):
    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be less than high.")
        if self.log and self.low <= 0:
            raise ValueError("With log, low must be above 0.")
        return self


Dimension = Range | list[Value]
"""An empty list means that the parameter is not tuned."""
Space = dict[str, Dimension]


def space_from_table(table: dict[str, Any], error_prefix: str) -> Space:
    space: Space = {}
    for key, entry in table.items():
        if key not in _TUNABLE:
            raise InputError(f'{error_prefix}"{key}" cannot be tuned.{suggest(key, _TUNABLE)}')
        if isinstance(entry, list):
            values = [_checked(key, value, error_prefix) for value in entry]
            space[key] = list(dict.fromkeys(values))
        elif isinstance(entry, dict) and key in _NUMBERS:
            space[key] = ends = validate_model(Range, entry, f"{error_prefix}{key}: ")
            for end in (ends.low, ends.high):
                _checked(key, end, error_prefix)
        else:
            or_range = ", or a table such as { low = 1, high = 2 }" if key in _NUMBERS else ""
            raise InputError(f"{error_prefix}{key} must be a list of values{or_range}.")
    return space


def _checked(key: str, value: object, error_prefix: str) -> Value:
    checked: Value = getattr(validate_model(TrainParameters, {key: value}, error_prefix), key)
    return checked
