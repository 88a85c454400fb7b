"""Making the paths among a run's parameters absolute."""

from typing import Any

from pydantic import BaseModel

from pixkiln.tasks.data.formats.fetch import absolute_dataset, absolute_image_folder
from pixkiln.tasks.registry.state_dicts import is_weights_file
from pixkiln.tasks.storage.base import local_path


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
