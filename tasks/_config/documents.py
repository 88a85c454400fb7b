"""JSON, TOML and YAML files of settings, and their mistakes named by key."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from pixkiln.model_zoo._errors import InputError, suggest
from pixkiln.tasks._system.text import read_text

Model = TypeVar("Model", bound=BaseModel)


def read_document(path: Path, suffix: str | None = None) -> dict[str, Any]:
    import yaml

    readers: dict[str, Any] = {
        ".json": json.loads,
        ".toml": tomllib.loads,
        ".yaml": yaml.safe_load,
        ".yml": yaml.safe_load,
    }
    reader = readers.get(suffix or path.suffix.lower())
    if reader is None:
        raise InputError(f"{path} must end in .json, .toml or .yaml.")
    text = read_text(path)
    try:
        document = reader(text) if text.strip() else None
    except Exception as error:  # On odd tags, PyYAML raises many kinds.
        raise InputError(f"{path} is not valid: {error}") from None
    if not isinstance(document, dict | None):
        raise InputError(f"{path} must hold names with their values.")
    return {str(key): value for key, value in (document or {}).items()}


def validate_model(model: type[Model], values: Mapping[str, Any], where: str = "") -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(where + describe(error, model)) from None


def describe(error: ValidationError, model: type[BaseModel] | None = None) -> str:
    sentences = []
    for fault in error.errors():
        key = ".".join(map(str, fault["loc"]))
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            known = _keys_beside(model, fault["loc"]) if model else []
            sentences.append(f'"{key}" is not a setting.{suggest(str(fault["loc"][-1]), known)}')
        elif fault["type"] == "missing":
            sentences.append(f"{key} is required.")
        elif key:
            sentences.append(f"{key} is {fault['input']!r}: {message[0].lower()}{message[1:]}.")
        else:
            sentences.append(message)
    return " ".join(sentences)


def _keys_beside(model: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    schema = node = model.model_json_schema()
    for key in location[:-1]:
        node = node.get("properties", {}).get(key) or node.get("additionalProperties") or {}
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
    return list(node.get("properties", ()))
