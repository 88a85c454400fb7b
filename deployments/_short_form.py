"""The forms of train/custom and tune/search, which ask only what a first run needs."""

from typing import Any

from pixkiln.tasks._datasets.sources.builtin import BUILT_IN

_ALWAYS = ("dataset", "name", "recipe", "time_limit_minutes", "group_by", "target", "no_promote")
SHORT_FORMS = {
    ("train", "custom"): (*_ALWAYS, "epochs", "image_size"),
    ("tune", "search"): (*_ALWAYS, "metric", "budget", "trials"),
}
"""The fields that are shown, by the names of the flow and of the deployment."""
_DATASET_HELP = (
    "Your labelled images: a folder with a subfolder for each class, an archive or a label table. "
    "Give an absolute path on the worker, or an s3:// or https:// address."
)


def short_form(schema: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """A flow's parameter schema, with few fields shown and the dataset required.

    The UI draws only `properties`. The server checks `patternProperties` too, so Prefect's API
    still accepts every other parameter.
    """
    fields = schema["properties"]
    shown = {name: field for name, field in fields.items() if name in names}
    hidden = {f"^{name}$": field for name, field in fields.items() if name not in names}
    built_in = "|".join(BUILT_IN)
    shown["dataset"] = {
        "title": "dataset",
        "position": 0,
        "type": "string",
        "description": _DATASET_HELP,
        "pattern": rf"^(/|~|\w+://|({built_in})$)",
    }
    return schema | {"properties": shown, "patternProperties": hidden, "required": ["dataset"]}
