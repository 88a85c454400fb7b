"""Restoring a backup into a home that holds nothing.

The home is made ready in a scratch folder, and then renamed into place.
"""

import json
import logging
import os
import sqlite3
import uuid
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from pixkiln.deployments.backup.archive import (
    SCRATCH_PREFIX,
    Contents,
    check_archive,
    scratch_folder,
    unpack,
)
from pixkiln.deployments.backup.saving import OUTSIDE_SETTINGS, REBUILT
from pixkiln.model_zoo.atomic import flush_to_disk
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.jobs.backends.clore.ledger import rentals
from pixkiln.tasks.orchestration.servers.state import Stack
from pixkiln.tasks.registry.relocation import relocate
from pixkiln.tasks.runtime.home import home, prefect_database
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.storage.base import check_writable

log = logging.getLogger(__name__)

_SETTINGS_FILE = "pixkiln.toml"
_STACK_FILE = "stack.json"
_READY_FOLDER = ".restored"
"""In a home that cannot be renamed: what is complete, but has not been moved into place yet."""

_INTERRUPTED = (
    "The home was restored from a backup. Press Retry: it goes on from what it had saved."
)
_OVERDUE = "The home was restored from a backup, and this run may have run since. If not, retry it."
_ENDINGS = (
    ("state_type IN ('PENDING', 'RUNNING', 'PAUSED')", "Crashed", _INTERRUPTED),
    ("state_type = 'CANCELLING'", "Cancelled", "The run was cancelled."),
    ("state_type = 'SCHEDULED' AND next_scheduled_start_time <= :now", "Cancelled", _OVERDUE),
)


def restore(path: Path) -> Contents:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    with file:
        was_interrupted = (home() / _READY_FOLDER).exists()
        if not was_interrupted:
            _check_unused()
        contents = check_archive(file, path)
        if was_interrupted:
            log.warning("An earlier restore was interrupted at its end, and is completed instead.")
            _move_in(home() / _READY_FOLDER)
        else:
            _unpack_into_home(file, contents)
    _warn_of_loose_ends()
    return contents


def _unpack_into_home(file: IO[bytes], contents: Contents) -> None:
    target = home().resolve()
    is_renamed = _can_be_replaced(target)
    parent = target.parent if is_renamed else target
    check_writable(parent)
    with scratch_folder(parent) as scratch:
        draft = scratch / "home"
        draft.mkdir()
        unpack(file, draft)
        _prepare(draft, Path(contents.header.home))
        _check_unused()
        draft.rename(target if is_renamed else target / _READY_FOLDER)
    if not is_renamed:
        _move_in(target / _READY_FOLDER)
    flush_to_disk(parent)


def _check_unused() -> None:
    """Settings and what a stack leaves behind are no data: a new machine may have them already."""
    if home().exists() and not home().is_dir():
        raise InputError(f"{home()} is not a folder. Set PIXKILN_HOME to a new or empty one.")
    if Stack.read().any_running():
        raise InputError(
            f"The stack of {home()} is up, so nothing was restored. Set PIXKILN_HOME to a new or "
            "empty folder."
        )
    spare = (*REBUILT, _SETTINGS_FILE, _STACK_FILE)
    names = sorted(item.name for item in home().glob("*") if item.name not in spare)
    data = [name for name in names if not name.startswith(SCRATCH_PREFIX)]
    if data:
        raise InputError(
            f"{home()} is in use: it holds {format_list(data)}. Nothing was restored. Move it "
            "aside, or set PIXKILN_HOME to a new or empty folder."
        )


def _can_be_replaced(target: Path) -> bool:
    if not target.exists():
        return True
    is_fixed = target.is_mount() or target == Path.cwd() or not os.access(target.parent, os.W_OK)
    return not is_fixed and not any(target.iterdir())


def _move_in(ready: Path) -> None:
    """These few renames are not one step, so the next restore completes them."""
    for item in sorted(ready.iterdir()):
        existing = ready.parent / item.name
        is_settings = item.name == _SETTINGS_FILE and existing.exists()
        if is_settings and existing.read_bytes().strip() not in (b"", item.read_bytes().strip()):
            item.rename(ready.parent / OUTSIDE_SETTINGS)
        elif existing.exists() and item.name not in (_SETTINGS_FILE, _STACK_FILE):
            raise InputError(
                f"A restore into {home()} was interrupted, and the home has been used since. Move "
                "it aside, and restore again."
            )
        else:
            item.rename(existing)
    # The home may be more private than the folder that was there, such as a mount point.
    with suppress(PermissionError):
        ready.parent.chmod(ready.parent.stat().st_mode & (ready.stat().st_mode | ~0o077))
    ready.rmdir()


def _prepare(draft: Path, former_home: Path) -> None:
    stack_file = draft / _STACK_FILE
    if stack_file.exists():  # The original's processes may still run, also at this same path.
        stack_file.write_text(json.dumps(json.loads(stack_file.read_bytes()) | {"processes": {}}))
    database = draft / prefect_database().relative_to(home())
    if database.exists():
        _settle_runs(database)
    if former_home != home():
        relocate(draft, former_home)


def _settle_runs(path: Path) -> None:
    """No run is running in a restored home, and none that was due since the backup may start.

    This is done in the database, because a server would already hand those runs to workers.
    """
    now = {"now": datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S.%f")}
    with closing(sqlite3.connect(path)) as database, database:
        if not database.execute("SELECT 1 FROM pragma_table_info('automation_bucket')").fetchone():
            return  # The server has never finished making its tables.
        database.execute("PRAGMA foreign_keys = ON")
        # The scheduler makes those of the future anew.
        has_not_begun = "state_type = 'SCHEDULED' AND NOT run_count"
        database.execute(f"DELETE FROM flow_run WHERE auto_scheduled AND {has_not_begun}")
        for table in ("flow_run", "task_run"):
            for condition, name, message in _ENDINGS:
                runs = database.execute(f"SELECT id FROM {table} WHERE {condition}", now).fetchall()
                for (run,) in runs:
                    state = {"id": str(uuid.uuid4()), "type": name.upper(), "name": name}
                    _end_run(database, table, state | now | {"run": run, "message": message})
        database.execute("UPDATE concurrency_limit_v2 SET active_slots = 0")
        database.execute("UPDATE concurrency_limit SET active_slots = '[]'")
        database.execute("DELETE FROM automation_bucket")  # These wait for those runs' events.


def _end_run(database: sqlite3.Connection, table: str, values: dict[str, str]) -> None:
    database.execute(
        f"INSERT INTO {table}_state (id, {table}_id, type, name, message, timestamp) "
        "VALUES (:id, :run, :type, :name, :message, :now)",
        values,
    )
    database.execute(
        f"UPDATE {table} SET state_id = :id, state_type = :type, state_name = :name, "
        "state_timestamp = :now, next_scheduled_start_time = NULL, "
        "end_time = CASE WHEN start_time IS NOT NULL THEN :now END WHERE id = :run",
        values,
    )


def _warn_of_loose_ends() -> None:
    saved_settings = home() / OUTSIDE_SETTINGS
    if saved_settings.exists():
        log.warning(f"The backup's settings are in {saved_settings}, which pixkiln does not read.")
    if any(not rental.ended for rental in rentals()):
        log.warning(
            "A Clore rental was open at the time of the backup. This home takes it for its own, "
            "and ends it if no run of this home follows it. To see it, run: pixkiln jobs"
        )
