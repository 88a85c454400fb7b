"""Backing up a home while it is in use. All is saved but what is known to be rebuilt.

Nothing is stopped, so the parts of a backup are from different moments. They are read in an order
in which each refers only to what is read later, and so exists by then: Prefect's runs to jobs, a
job to its run in MLflow, a registered version to its files, and a record to the folders beside it.
"""

import os
import sqlite3
import stat
import tarfile
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path
from typing import IO

from pixkiln.deployments.backup.archive import (
    HOME_MEMBER,
    SCRATCH_PREFIX,
    Contents,
    Header,
    read_header,
    scratch_folder,
    writing_archive,
)
from pixkiln.model_zoo.atomic import flush_to_disk
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.settings import settings_path
from pixkiln.tasks.orchestration.servers.state import SERVERS, Stack, is_this_home
from pixkiln.tasks.registry.address import (
    has_separate_registry,
    local_store,
    local_uri,
    registry_uri,
)
from pixkiln.tasks.registry.relocation import experiments_outside_home, follow_moved_home
from pixkiln.tasks.runtime.failures import mask_passwords
from pixkiln.tasks.runtime.home import home, lock, prefect_database
from pixkiln.tasks.runtime.progress import progress
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.storage.base import check_writable

REBUILT = ("cache", "logs", "locks", "lost+found", "prefect/ui", "prefect/concurrency_leases")
"""Paths inside the home. Leases belong to running processes, of which a restored home has none."""
OUTSIDE_SETTINGS = "pixkiln.saved.toml"
"""The name in the backup of a settings file that `PIXKILN_CONFIG` names outside the home."""

_DRAFTS = (".*.partial", f"{SCRATCH_PREFIX}*")
_JOURNAL_SUFFIXES = ("-wal", "-shm", "-journal")
_SQLITE_SIGNATURE = b"SQLite format 3\0"
_BUSY_SECONDS = 60
_MAX_ROUNDS = 5
_SERVER_CONTENTS = {
    "prefect": "Prefect's deployments, schedules and runs",
    "mlflow": "MLflow's runs, models and labels",
}


def back_up(path: Path) -> Contents:
    """Write the backup atomically. Only an earlier backup of this home is replaced."""
    _check_destination(path)
    if not home().is_dir() or {item.name for item in home().iterdir()}.issubset(REBUILT):
        raise InputError(f"There is nothing to back up in {home()}. Check PIXKILN_HOME.")
    with lock("mlflow"):
        follow_moved_home()
    header = Header(
        home=str(home()),
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        pixkiln_version=version("pixkiln"),
        not_held=list(_not_held()),
    )
    with scratch_folder(path.parent) as scratch:
        with (
            writing_archive(scratch / "backup", header) as archive,
            progress("Saving", None, "files") as report,
        ):
            saver = _Saver(archive, scratch, report)
            saver.add(home(), ())
            if not settings_path().is_relative_to(home()):
                saver.add(settings_path(), (OUTSIDE_SETTINGS,))
        _check_destination(path)
        (scratch / "backup").replace(path)
        flush_to_disk(path.parent)
    sizes = [member.size for member in saver.files]
    return Contents(header=header, files=len(sizes), bytes=sum(sizes))


def _check_destination(path: Path) -> None:
    if path.resolve().is_relative_to(home().resolve()):
        raise InputError(f"{path} is inside the home, and would be lost with it. Choose another.")
    check_writable(path.parent)
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name one, such as pixkiln-backup.tar.")
    with path.open("rb") as file:
        header = read_header(file)
    if header is None:
        raise InputError(f"{path} exists, and is not a backup. Move it, or choose another name.")
    if not is_this_home(header.home):
        raise InputError(f"{path} is a backup of another home, {header.home}. Choose another name.")


def _not_held() -> Iterator[str]:
    """The stack's saved addresses count too, because cron's environment may name no server."""
    stack = Stack.read()
    remote = {}
    for server in SERVERS:
        address = stack.external_address(server) or stack.saved_address(server)
        if address and address != local_uri() and not stack.is_local_address(server, address):
            remote[_SERVER_CONTENTS[server]] = address
    if has_separate_registry() and registry_uri() != local_uri():
        remote["The registered versions and their aliases"] = registry_uri()
    for what, address in remote.items():
        yield f"{what} are at {mask_passwords(address)}. Back up that database separately."
    if outside := experiments_outside_home():
        yield (
            f"The files of {format_list(outside)} are outside the home, such as in "
            f"{mask_passwords(next(iter(outside.values())))}. Back them up separately."
        )


class _Saver:
    """Links are followed, since a folder such as `mlflow` may have been moved to a larger disk."""

    def __init__(
        self, archive: tarfile.TarFile, scratch: Path, report: Callable[[int], None]
    ) -> None:
        self._archive = archive
        self._scratch = scratch
        self._report = report
        self._open_folders: set[Path] = set()
        self.files: list[tarfile.TarInfo] = []

    def add(self, path: Path, names: tuple[str, ...]) -> None:
        """`names` are the parts of its path inside the home."""
        if "/".join(names) in REBUILT or _is_transient(path):
            return
        try:
            status = path.stat()
            if stat.S_ISDIR(status.st_mode):
                self._add_folder(path, names, status)
            elif stat.S_ISREG(status.st_mode):
                self._add_file(path, names)
        except FileNotFoundError:  # It was deleted a moment ago, as an old checkpoint is.
            if len(names) == 1 and path.is_symlink():
                raise PixkilnError(f"{path} links to nothing. Is its disk mounted?") from None
            if not self._scratch.exists():
                raise

    def _add_folder(self, path: Path, names: tuple[str, ...], status: os.stat_result) -> None:
        real_path = path.resolve()
        if real_path in self._open_folders:  # A link to a parent folder would loop for ever.
            return
        self._open_folders.add(real_path)
        member = _member(names, status)
        member.type, member.size = tarfile.DIRTYPE, 0
        self._archive.addfile(member)
        done: set[Path] = set()
        try:
            for _ in range(_MAX_ROUNDS):  # What was read may refer to a file that is newer.
                children = set(path.iterdir()) - done
                if not children:
                    break
                for child in sorted(children, key=_reading_order):
                    self.add(child, (*names, child.name))
                done |= children
        finally:
            self._open_folders.remove(real_path)

    def _add_file(self, path: Path, names: tuple[str, ...]) -> None:
        with path.open("rb") as file:
            if path.suffix != ".db" or file.read(len(_SQLITE_SIGNATURE)) != _SQLITE_SIGNATURE:
                self._copy(file, names)
                return
        snapshot = self._scratch / "snapshot"
        _snapshot_database(path, snapshot)
        with snapshot.open("rb") as file:
            self._copy(file, names)
        snapshot.unlink()

    def _copy(self, file: IO[bytes], names: tuple[str, ...]) -> None:
        """Of a file that grows, the start is saved. One that is cut short is read again."""
        offset = self._archive.offset
        while True:
            member = _member(names, os.fstat(file.fileno()))
            file.seek(0)
            try:
                self._archive.addfile(member, file)
                break
            except OSError as error:
                now = os.fstat(file.fileno())
                if error.errno or (now.st_size, now.st_mtime) == (member.size, member.mtime):
                    raise
                self._archive.fileobj.seek(offset)
                self._archive.offset = offset
        self.files.append(member)
        self._report(len(self.files))


def _is_transient(path: Path) -> bool:
    """A draft, or a database's journal, whose transactions are in the database's snapshot."""
    is_journal = path.name.endswith(tuple(f".db{suffix}" for suffix in _JOURNAL_SUFFIXES))
    return is_journal or any(fnmatchcase(path.name, pattern) for pattern in _DRAFTS)


def _reading_order(path: Path) -> tuple[bool, bool, bool, str]:
    is_prefect = path == prefect_database().parent
    return not is_prefect, path == local_store(), path.is_dir(), path.name


def _member(names: tuple[str, ...], status: os.stat_result) -> tarfile.TarInfo:
    member = tarfile.TarInfo("/".join((HOME_MEMBER, *names)))
    member.size, member.mtime = status.st_size, status.st_mtime
    member.mode = stat.S_IMODE(status.st_mode)
    return member


def _snapshot_database(path: Path, snapshot: Path) -> None:
    """SQLite copies one committed state, also while others write."""
    address = f"{path.as_uri()}?mode=rw"  # This creates no file.
    try:
        with (
            closing(sqlite3.connect(address, _BUSY_SECONDS, uri=True)) as database,
            closing(sqlite3.connect(snapshot)) as copy,
        ):
            database.backup(copy)
            (verdict,) = copy.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.OperationalError:
        path.stat()  # The database may have been deleted.
        raise
    except sqlite3.DatabaseError as error:
        verdict = str(error)
    if verdict != "ok":
        problem = " ".join(verdict.split())
        raise PixkilnError(f"{path} is damaged ({problem}), so no backup was written.")
    snapshot.chmod(stat.S_IMODE(path.stat().st_mode))
