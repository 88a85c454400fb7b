"""The `[recipes.NAME]` tables of `pixkiln.toml`, each of which overrides a built-in recipe."""

from dataclasses import asdict, fields
from typing import Any

from pydantic import Field, TypeAdapter, ValidationError

from pixkiln.model_zoo._errors import InputError, suggest
from pixkiln.model_zoo._recipes import RECIPES, Recipe
from pixkiln.tasks._config.documents import describe_errors, validate_model
from pixkiln.tasks._config.parameters import TrainParameters
from pixkiln.tasks._config.targets.base import SettingsTable


class _RecipeBounds(SettingsTable):
    """The bounds of the recipe keys that are not run parameters. The defaults are never used."""

    micro_batch_size: int = Field(default=2, ge=2)
    head_lr_factor: float = Field(default=1, gt=0, allow_inf_nan=False)
    warmup: float = Field(default=0, ge=0, lt=1)
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    shift: int = Field(default=0, ge=0, le=15)
    crop_area: float = Field(default=1, gt=0, le=1)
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
    try:
        recipe = TypeAdapter(Recipe).validate_python(asdict(RECIPES[base]) | overrides)
    except ValidationError as error:
        raise InputError(error_prefix + describe_errors(error)) from None

    # A key that is also a run parameter has that parameter's bounds.
    for bounds in (TrainParameters, _RecipeBounds):
        values = {key: getattr(recipe, key) for key in overrides if key in bounds.model_fields}
        validate_model(bounds, values, error_prefix)
    return recipe
