"""Reading JSON, TOML and YAML files of settings, and reporting each invalid value by its key."""

import json
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from pixkiln.model_zoo.errors import InputError, suggest
from pixkiln.tasks.config.fields import PATTERN_WORDS
from pixkiln.tasks.runtime.text import read_text

Model = TypeVar("Model", bound=BaseModel)
Location = tuple[int | str, ...]


def _parse_yaml(text: str) -> Any:
    import yaml  # Imports PyYAML, which `--help` does not need.

    return yaml.safe_load(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".json": json.loads,
    ".toml": tomllib.loads,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
}


def read_document(path: Path, suffix: str | None = None) -> dict[str, Any]:
    """`suffix` picks the format, and defaults to the file's own. An empty file has no keys."""
    parse = _PARSERS.get(suffix or path.suffix.lower())
    if parse is None:
        raise InputError(f"{path} must end in .json, .toml or .yaml.")
    text = read_text(path)
    try:
        document = parse(text) if text.strip() else None
    except Exception as error:  # PyYAML raises many kinds of exception for a malformed tag.
        raise InputError(f"{path} is not valid: {error}") from None
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold key-value pairs.")
    return {str(key): value for key, value in document.items()}


def validate_model(model: type[Model], values: Mapping[str, Any], error_prefix: str = "") -> Model:
    """Like `model.model_validate`, but it raises an `InputError` with a readable message."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(error_prefix + describe_errors(error, model)) from None


def describe_errors(error: ValidationError, model: type[BaseModel] | None = None) -> str:
    """A sentence for each invalid key. With `model`, a misspelled key gets a suggestion."""

    def hint(location: Location) -> str:
        return suggest(str(location[-1]), _sibling_keys(model, location) if model else [])

    return " ".join(describe_error(detail, hint) for detail in error.errors())


def describe_error(detail: ErrorDetails, hint: Callable[[Location], str]) -> str:
    """`hint` returns what to add for an unknown key."""
    key = ".".join(map(str, detail["loc"]))
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f'"{key}" is not a setting.{hint(detail["loc"])}'
    if detail["type"] == "missing":
        return f"{key} is required."
    if not key or isinstance(detail.get("ctx", {}).get("error"), InputError):
        return message
    value = repr(detail["input"])
    if "token" in f"{key} {value}":  # A secret stays out of messages and logs.
        value = "not valid"
    if words := PATTERN_WORDS.get(detail.get("ctx", {}).get("pattern", "")):
        return f"{key} is {value}. Give {words}."
    return f"{key} is {value}: {message[0].lower()}{message[1:]}."


def _sibling_keys(model: type[BaseModel], location: Location) -> list[str]:
    """The valid keys of the table that contains `location`, according to the JSON schema."""
    schema = model.model_json_schema()
    table = schema
    for key in location[:-1]:
        # A table has either fixed keys, or any keys whose values share one schema.
        fixed_keys = table.get("properties", {})
        table = fixed_keys.get(key) or table.get("additionalProperties") or {}
        if "$ref" in table:
            definition = table["$ref"].rpartition("/")[2]
            table = schema["$defs"][definition]
    return list(table.get("properties", ()))
