"""Following a home that was moved, copied or restored. This imports no mlflow.

MLflow stores the absolute address of each experiment, run and version, and has no call that changes
one. So the addresses are rewritten in its database, where MLflow's own clients find them too.
"""

import json
import logging
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pixkiln.tasks import upgrade
from pixkiln.tasks.registry.address import local_artifacts, local_database, tracking_uri
from pixkiln.tasks.runtime.home import home, prefect_database

log = logging.getLogger(__name__)

_ADDRESS_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_PREFECT_TABLES = ("deployment", "deployment_schedule", "flow_run")
_FILE_SCHEME = "file://"
_SQLITE_SCHEME = "sqlite:///"
_BUSY_SECONDS = 60


def follow_moved_home() -> None:
    """Point all that is stored at the home's present path. Call this under the lock "mlflow"."""
    _follow(local_database(), is_in_home=True)
    uri = tracking_uri()
    if uri.startswith(_SQLITE_SCHEME):  # The artifacts of such a store are in the home too.
        _follow(Path(uri.removeprefix(_SQLITE_SCHEME)), is_in_home=False)


def relocate(draft: Path, former_home: Path) -> None:
    """Do the same in a folder that is about to become the home, and whose former path is known."""
    _rewrite_parameters(former_home, draft)
    path = draft / local_database().relative_to(home())
    if path.is_file():
        root = former_home / local_artifacts().relative_to(home())
        with closing(sqlite3.connect(path)) as database:
            _rewrite_addresses(database, root.as_uri())


def _follow(path: Path, *, is_in_home: bool) -> None:
    if not path.is_file():
        return
    with closing(sqlite3.connect(path, timeout=_BUSY_SECONDS)) as database:
        for root in _former_roots(database):
            former_home = _as_path(root).parents[1]
            if not is_in_home and _as_path(root).exists():
                continue  # This home is a copy, and shares the database with its original.
            for model in _paths_under(database, "model_versions", "source", root):
                upgrade.fetch_stranded_model(local_artifacts() / model, _as_path(root) / model)
            _rewrite_parameters(former_home, home())
            _rewrite_addresses(database, root)  # Last, so that an interrupted move is repeated.
            if former_home.resolve() != home().resolve():
                log.info(f"This home was at {former_home}. Its registry now points to {home()}.")


def _former_roots(database: sqlite3.Connection) -> list[str]:
    """The earlier addresses of the home's artifacts.

    A folder that the user chose as `artifact_root` may have a like name, but its runs are not here.
    """
    here = local_artifacts()
    suffix = f"/{here.relative_to(home())}"
    try:
        locations = database.execute("SELECT artifact_location FROM experiments").fetchall()
    except sqlite3.DatabaseError:  # MLflow creates the tables, or says what is wrong with them.
        return []
    roots = set()
    for (location,) in locations:
        before, found, _ = (location or "").rpartition(suffix)
        if found and before.startswith(_FILE_SCHEME) and before + suffix != here.as_uri():
            roots.add(before + suffix)
    return [root for root in sorted(roots) if _has_run_here(database, root)]


def _has_run_here(database: sqlite3.Connection, root: str) -> bool:
    runs = _paths_under(database, "runs", "artifact_uri", root)
    return any((local_artifacts() / run).is_dir() for run in runs)


def _paths_under(database: sqlite3.Connection, table: str, column: str, root: str) -> list[str]:
    query = f"SELECT {column} FROM {table} WHERE instr({column}, ?) = 1"
    rows = database.execute(query, (f"{root}/",))
    return [unquote(address.removeprefix(f"{root}/")) for (address,) in rows]


def _as_path(address: str) -> Path:
    return Path(unquote(address.removeprefix(_FILE_SCHEME), errors="surrogateescape"))


def _rewrite_addresses(database: sqlite3.Connection, root: str) -> None:
    values = {"old": root, "new": local_artifacts().as_uri()}
    with database:
        for table, column in _ADDRESS_COLUMNS:
            if column in _columns(database, table):
                database.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column} || '/', :old || '/') = 1",
                    values,
                )


def _columns(database: sqlite3.Connection, table: str) -> list[str]:
    """Empty if this version of the database has no such table."""
    return [name for (name,) in database.execute("SELECT name FROM pragma_table_info(?)", (table,))]


def experiments_outside_home() -> dict[str, str]:
    """For each local experiment whose runs keep their files elsewhere, one run's address."""
    if not local_database().is_file():
        return {}
    query = (
        "SELECT experiments.name, artifact_uri FROM runs JOIN experiments USING (experiment_id) "
        "WHERE instr(artifact_uri, ?) != 1 ORDER BY 1"
    )
    with closing(sqlite3.connect(local_database(), timeout=_BUSY_SECONDS)) as database:
        try:
            return dict(database.execute(query, (f"{local_artifacts().as_uri()}/",)))
        except sqlite3.DatabaseError:  # It has no tables yet, or is damaged.
            return {}


def _rewrite_parameters(former_home: Path, contents: Path) -> None:
    """Deployments, schedules and runs may name a dataset or an output inside the home.

    `contents` is the home, or the folder that is about to become it.
    """
    path = contents / prefect_database().relative_to(home())
    if not path.is_file():
        return
    stored_path = json.dumps(str(former_home)).strip('"')
    with closing(sqlite3.connect(path, timeout=_BUSY_SECONDS)) as database, database:
        for table in _PREFECT_TABLES:
            if "parameters" not in _columns(database, table):
                continue
            query = f"SELECT id, parameters FROM {table} WHERE instr(parameters, ?)"
            for row_id, parameters in database.execute(query, (stored_path,)).fetchall():
                moved = json.dumps(_moved(json.loads(parameters), former_home, contents))
                database.execute(f"UPDATE {table} SET parameters = ? WHERE id = ?", (moved, row_id))


def _moved(value: Any, former_home: Path, contents: Path) -> Any:
    if isinstance(value, dict):
        return {key: _moved(item, former_home, contents) for key, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, former_home, contents) for item in value]
    if not isinstance(value, str) or former_home not in Path(value).parents:
        return value
    inside = Path(value).relative_to(former_home)
    top = inside.parts[0]
    was_left_behind = (former_home / top).exists() and not (contents / top).exists()
    is_moved_already = Path(value).is_relative_to(home()) and home().is_relative_to(former_home)
    if was_left_behind or is_moved_already:
        return value
    return str(home() / inside) + ("/" if value.endswith("/") else "")  # That marks a folder.
