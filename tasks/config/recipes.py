"""Recipes and their search spaces: `[recipes.NAME]` and `[tune.RECIPE]` in `pixkiln.toml`."""

from dataclasses import asdict, fields
from typing import Any, Self

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from pixkiln.model_zoo.errors import InputError, suggest
from pixkiln.model_zoo.recipes import RECIPES, Recipe, for_network
from pixkiln.tasks.config.documents import describe_errors, validate_model
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.targets.base import SettingsTable

Value = bool | int | float | str

WHOLE_NUMBERS = ("batch_size", "image_size")
_NUMBERS = ("lr", "weight_decay", "epochs", *WHOLE_NUMBERS)
_TUNABLE = (*_NUMBERS, "augment", "optimizer", "schedule", "balance", "model")
"""All are parameters of train, so that a plain command repeats the winner."""


class _RecipeBounds(SettingsTable):
    """The bounds of the recipe keys that are not run parameters. The defaults are never used."""

    micro_batch_size: int = Field(default=2, ge=2)
    head_lr_factor: float = Field(default=1, gt=0, allow_inf_nan=False)
    warmup: float = Field(default=0, ge=0, lt=1)
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    shift: int = Field(default=0, ge=0, le=15)
    crop_area: float = Field(default=1, gt=0, le=1)
    rotation: float = Field(default=0, ge=0, le=180)
    jitter: float = Field(default=0, ge=0, le=1)
    frozen_blocks: int = Field(default=0, ge=0, le=12)
    layer_decay: float = Field(default=1, gt=0, le=1)
    average_decay: float = Field(default=0, ge=0, lt=1)


def recipe_from_table(table: dict[str, Any], error_prefix: str) -> Recipe:
    """The recipe that the table's `base` names, with the table's other keys applied to it."""
    overrides = dict(table)
    base = str(overrides.pop("base", ""))
    if base not in RECIPES:
        hint = suggest(base, RECIPES)
        raise InputError(f'{error_prefix}"base" must name a built-in recipe.{hint}')
    valid_keys = [field.name for field in fields(Recipe) if field.name != "name"]
    for key in overrides:
        if key not in valid_keys:
            raise InputError(f'{error_prefix}"{key}" is not a setting.{suggest(key, valid_keys)}')
    defaults = for_network(RECIPES[base], str(overrides.get("network")))
    try:
        recipe = TypeAdapter(Recipe).validate_python(asdict(defaults) | overrides)
    except ValidationError as error:
        raise InputError(error_prefix + describe_errors(error)) from None

    # A key that is also a run parameter has that parameter's bounds.
    for bounds in (TrainParameters, _RecipeBounds):
        values = {key: getattr(recipe, key) for key in overrides if key in bounds.model_fields}
        validate_model(bounds, values, error_prefix)
    return recipe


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
