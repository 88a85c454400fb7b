"""The forms of Prefect's UI: a flow's parameter schema, as a person should see it."""

import re
from typing import Any

from pixkiln.tasks.config.fields import PATTERN_WORDS
from pixkiln.tasks.data.formats.builtin import BUILT_IN

Schema = dict[str, Any]

_OWN_IMAGES = (
    "dataset",
    "name",
    "recipe",
    "time_limit_minutes",
    "group_by",
    "target",
    "no_promote",
)
SHORT_FORMS = {
    ("train", "cifar"): (
        *("dataset", "name", "recipe", "model", "epochs", "target", "batch_size", "lr", "seed"),
        *("processes", "job_id", "output"),
    ),
    ("train", "custom"): (
        *_OWN_IMAGES,
        *("epochs", "image_size", "target_recall", "normal_class", "require_approval"),
        "extra_dataset",
    ),
    ("tune", "search"): (*_OWN_IMAGES, "metric", "budget", "trials", "target_recall"),
    ("labels", "add"): ("name", "source", "by", "new_class", "representative"),
}
"""The fields that are shown, by the names of the flow and of the deployment.

`prefect deployment run -p` takes only these. The API and a form's JSON tab take all parameters.
"""

_LOCATION = r"^\s*(/|~|\w+://)"
_DATASET = rf"{_LOCATION}|^\s*({'|'.join(BUILT_IN)})\s*$"
_LOCATION_WORDS = "an absolute path on the worker, such as /data/tiles, or an s3:// address"
_WORDS = PATTERN_WORDS | {_LOCATION: _LOCATION_WORDS, _DATASET: _LOCATION_WORDS}
_OWN_DATASET = {
    "type": "string",
    "pattern": _DATASET,
    "description": "Your labelled images: a folder with a subfolder for each class, an archive or "
    "a label table. Give an absolute path on the worker, or an s3:// or https:// address.",
}

_TYPE_WORDS = {
    "number": "a number",
    "integer": "a whole number",
    "string": "text",
    "boolean": "true or false",
    "array": "a list",
}
_BOUND_WORDS = {
    "exclusiveMinimum": "above {:,.15g}",
    "minimum": "of at least {:,.15g}",
    "exclusiveMaximum": "below {:,.15g}",
    "maximum": "of at most {:,.15g}",
    "minLength": "of at least {:,} character(s)",
    "maxLength": "of at most {:,} characters",
    "minItems": "of at least {:,} item(s)",
    "maxItems": "of at most {:,} items",
}
_CAPTIONS = ("title", "description", "position")
_CAN_BE_UNSET = ("model",)  # To give `weights` instead of the deployment's model.


def form_schema(schema: Schema, shown: tuple[str, ...] | None = None) -> Schema:
    """`shown` makes a short form. One for the user's own images needs their absolute path.

    The UI draws only `properties`, and the server checks `patternProperties` too.
    """
    fields = dict(schema["properties"])
    required = list(schema.get("required", ()))
    if shown and set(_OWN_IMAGES) <= set(shown):
        fields["dataset"] = {"title": "dataset", "position": 0, **_OWN_DATASET}
        required = ["dataset"]
    if shown and "source" in shown:
        fields["source"] = fields["source"] | {"pattern": _LOCATION}
    drawn = [name for name in fields if not shown or name in shown]
    return schema | {
        "properties": {name: _input(name, fields[name]) | _check(fields[name]) for name in drawn},
        "patternProperties": {f"^{n}$": _check(f) for n, f in fields.items() if n not in drawn},
        "required": required,
        # Without this, the server would accept a misspelt parameter, and the run would crash.
        "additionalProperties": False,
    }


def _input(name: str, field: Schema) -> Schema:
    """What the UI draws. The limits are left to `_check`."""
    captions = {key: field[key] for key in _CAPTIONS if key in field}
    kinds = [
        {key: value for key, value in kind.items() if key in ("type", "enum", "items", "format")}
        for kind in _kinds(field)
    ]
    # The UI hides each kind behind a tab. An empty box means "unset" too, and Prefect accepts a
    # null for a field that has no default.
    boxes = [kind for kind in kinds if kind["type"] != "null"]
    is_box = len(boxes) == 1 and boxes[0]["type"] != "boolean" and "enum" not in boxes[0]
    if is_box and field.get("default") is None and name not in _CAN_BE_UNSET:
        return captions | boxes[0]
    default = {"default": field["default"]} if "default" in field else {}
    kinds.sort(key=lambda kind: (kind["type"] == "null", kind["type"] != "string"))
    return captions | default | (kinds[0] if len(kinds) == 1 else {"anyOf": kinds})


def _check(field: Schema) -> Schema:
    """Prefect shows the validator's own message, and only that of `const` can hold our words.

    For epochs 0 it reads: 'A number above 0 and of at most 100,000' was expected.
    """
    words = ", or ".join(_describe(kind) for kind in _kinds(field) if kind["type"] != "null")
    allowed = [_allowing_padding(kind) for kind in _kinds(field)]
    return {"if": {"anyOf": allowed}, "else": {"const": words[0].upper() + words[1:]}}


def _kinds(field: Schema) -> list[Schema]:
    """Pydantic puts a limit on a whole union beside its members."""
    shared = {k: v for k, v in field.items() if k not in (*_CAPTIONS, "default", "anyOf")}
    return [shared | kind for kind in field.get("anyOf", [{}])]


def _describe(kind: Schema) -> str:
    if "enum" in kind:
        return f"one of {', '.join(map(str, kind['enum']))}"
    bounds = [words.format(kind[key]) for key, words in _BOUND_WORDS.items() if key in kind]
    if "pattern" in kind:
        return ", ".join([_WORDS[kind["pattern"]], *bounds])
    return f"{_TYPE_WORDS[kind['type']]} {' and '.join(bounds)}".strip()


def _allowing_padding(kind: Schema) -> Schema:
    """The flow trims what was pasted with a space or a line break."""
    whole = re.fullmatch(r"\^(.*)\$", kind.get("pattern", ""))
    if not whole or kind["pattern"] not in PATTERN_WORDS:
        return kind
    return kind | {"pattern": rf"^\s*(?:{whole[1]})\s*$"}
