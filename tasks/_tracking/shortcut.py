"""Finding a version without importing mlflow, which takes longer than one prediction.

It always asks the registry, so it is never stale. When it has no answer, the real client is asked.
"""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from pixkiln.tasks._home import cache_entry, hold
from pixkiln.tasks._tracking.address import local_store, local_uri, tracking_uri
from pixkiln.tasks._tracking.version import Version

_BY_ALIAS = "registered-models/alias", "alias"
_ALIASED = "(SELECT version FROM registered_model_aliases WHERE name = :name AND alias = :which)"


def find_cached(name: str, which: str | int) -> tuple[Version, Path] | None:
    """The version and its model folder, if the cache has that."""
    uri, version = tracking_uri(), None
    if which == "latest" or os.environ.get("MLFLOW_WORKSPACE"):
        return None
    if uri == local_uri():
        version = _from_own_database(name, which)
    elif uri.startswith(("http://", "https://")):
        version = _from_server(uri, name, which)
    if version and hold(folder := cache_entry("models", version.cache_key)):
        return version, folder
    return None


def _from_server(uri: str, name: str, which: str | int) -> Version | None:
    import httpx

    path, key = ("model-versions/get", "version") if isinstance(which, int) else _BY_ALIAS
    try:
        reply = httpx.get(
            f"{uri.rstrip('/')}/api/2.0/mlflow/{path}", params={"name": name, key: which}
        )
        found = reply.raise_for_status().json()["model_version"]
        tags = {tag["key"]: tag["value"] for tag in found["tags"]}
        return Version(name=name, number=int(found["version"]), run_id=found["run_id"], tags=tags)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError):
        return None


def _from_own_database(name: str, which: str | int) -> Version | None:
    number = ":which" if isinstance(which, int) else _ALIASED
    query = (
        "SELECT version, run_id, key, value FROM model_versions JOIN model_version_tags "
        f"USING (name, version) WHERE name = :name AND version = {number} "
        "AND current_stage != 'Deleted_Internal'"
    )
    try:
        address = f"{(local_store() / 'mlflow.db').as_uri()}?mode=ro"
        with closing(sqlite3.connect(address, uri=True)) as database:
            rows = database.execute(query, {"name": name, "which": which}).fetchall()
    except (sqlite3.Error, OverflowError):
        return None
    tags = {key: value for *_, key, value in rows}
    return Version(name=name, number=rows[0][0], run_id=rows[0][1], tags=tags) if rows else None
