"""The form of the deployment train/custom, which asks only what a first run on own images needs."""

from typing import Any

from pixkiln.tasks._datasets.sources.builtin import BUILT_IN

_SHOWN = (
    *("dataset", "name", "recipe", "time_limit_minutes", "epochs", "image_size"),
    *("group_by", "target", "no_promote"),
)
_DATASET_HELP = (
    "Your labelled images: a folder with a subfolder for each class, an archive or a label table. "
    "Give an absolute path on the worker, or an s3:// or https:// address."
)


def short_form(schema: dict[str, Any]) -> dict[str, Any]:
    """The train flow's parameter schema, with few fields shown and the dataset required.

    The UI draws only `properties`. The server checks `patternProperties` too, so Prefect's API
    still accepts every other parameter.
    """
    fields = schema["properties"]
    shown = {name: field for name, field in fields.items() if name in _SHOWN}
    hidden = {f"^{name}$": field for name, field in fields.items() if name not in _SHOWN}
    built_in = "|".join(BUILT_IN)
    shown["dataset"] = {
        "title": "dataset",
        "position": 0,
        "type": "string",
        "description": _DATASET_HELP,
        "pattern": rf"^(/|~|\w+://|({built_in})$)",
    }
    return schema | {"properties": shown, "patternProperties": hidden, "required": ["dataset"]}
