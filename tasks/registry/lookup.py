"""Finding a version without importing mlflow, which takes longer than one prediction.

A server is asked through MLflow's REST API. For the local store, a snapshot of the registry is
used for as long as the database file has not changed. So neither answer is ever stale. Where
there is no answer, the caller asks MLflow's client.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from pixkiln.model_zoo.atomic import write_json
from pixkiln.tasks.registry.address import is_server, local_database, local_uri, registry_uri
from pixkiln.tasks.registry.version import ModelVersion
from pixkiln.tasks.runtime.home import cache, cache_entry, is_cached
from pixkiln.tasks.storage.store import describe_file

_SNAPSHOT_FILE = "registry.json"


def find_cached(name: str, which: str | int) -> tuple[ModelVersion, Path] | None:
    """The version with this alias or number, and its model folder, if the cache has that."""
    uri = registry_uri()
    if which == "latest" or os.environ.get("MLFLOW_WORKSPACE"):
        return None
    if uri == local_uri():
        version = _from_snapshot(name, which)
    elif is_server(uri):
        version = _from_server(uri, name, which)
    else:
        return None
    if version is None:
        return None
    folder = cache_entry("models", version.cache_key)
    return (version, folder) if is_cached(folder) else None


def database_stamp() -> str:
    """Changes with each write to the local store, whether SQLite uses a write-ahead log or not."""
    files = (describe_file(f"{local_database()}{suffix}", "") for suffix in ("", "-wal"))
    return " ".join(f"{file.size}:{file.stamp}" for file in files)


def save_snapshot(stamp: str, versions: Mapping[tuple[str, str | int], ModelVersion]) -> None:
    """`versions` are keyed by name and alias or number, and were read after taking `stamp`."""
    by_uri = {_uri(name, which): asdict(version) for (name, which), version in versions.items()}
    with suppress(OSError):  # It is only a cache.
        write_json(cache() / _SNAPSHOT_FILE, {"stamp": stamp, "versions": by_uri})


def _uri(name: str, which: str | int) -> str:
    return f"{name}/{which}" if isinstance(which, int) else f"{name}@{which}"


def _from_snapshot(name: str, which: str | int) -> ModelVersion | None:
    try:
        snapshot = json.loads((cache() / _SNAPSHOT_FILE).read_bytes())
        if snapshot["stamp"] != database_stamp():
            return None
        return ModelVersion(**snapshot["versions"][_uri(name, which)])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _from_server(uri: str, name: str, which: str | int) -> ModelVersion | None:
    import httpx  # Slow to import, and not needed for the local store.

    if isinstance(which, int):
        endpoint, key = "model-versions/get", "version"
    else:
        endpoint, key = "registered-models/alias", "alias"
    url = f"{uri.rstrip('/')}/api/2.0/mlflow/{endpoint}"
    user, password = (
        os.environ.get(f"MLFLOW_TRACKING_{each}") for each in ("USERNAME", "PASSWORD")
    )
    login = (user, password) if user and password else None
    try:
        response = httpx.get(url, params={"name": name, key: which}, auth=login).raise_for_status()
        found = response.json()["model_version"]
        tags = {tag["key"]: tag["value"] for tag in found["tags"]}
        number = int(found["version"])
        return ModelVersion(name=name, number=number, run_id=found["run_id"], tags=tags)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError):
        return None
