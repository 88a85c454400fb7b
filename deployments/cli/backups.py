"""The commands that back up a home and restore it."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from pixkiln.deployments.cli.options import Json, show
from pixkiln.tasks.runtime.home import home
from pixkiln.tasks.storage.base import local_path

if TYPE_CHECKING:
    from pixkiln.deployments.backup.archive import Contents

log = logging.getLogger(__name__)


def backup(
    file: Annotated[str, Parameter(help="The file to write, outside the home.")],
    *,
    json: Json = False,
) -> None:
    """Save all in PIXKILN_HOME that cannot be rebuilt to one file. The stack may be up.

    The file can hold secrets, so only you can read it.

    Example:
      pixkiln backup /mnt/backups/pixkiln.tar
    """
    from pixkiln.deployments.backup.saving import back_up  # Imports psutil.

    path = local_path(file)
    with _cleaning_up_when_terminated():
        contents = back_up(path)
    _show(json, str(path), contents, f"Saved {_size(contents)} of {home()} to {path}.")


def restore(
    file: Annotated[str, Parameter(help="A file that `pixkiln backup` wrote.")],
    *,
    json: Json = False,
) -> None:
    """Restore a backup into PIXKILN_HOME, which must be new or empty, and may have any path.

    Example:
      PIXKILN_HOME=/data/pixkiln pixkiln restore /mnt/backups/pixkiln.tar
    """
    from pixkiln.deployments.backup import restoring  # Imports psutil.

    path = local_path(file)
    with _cleaning_up_when_terminated():
        contents = restoring.restore(path)
    summary = f"Restored {_size(contents)} from {contents.header.time} to {home()}."
    _show(json, str(path), contents, summary, "To start its schedules, run: pixkiln up --detach")


@contextmanager
def _cleaning_up_when_terminated() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, so that no large draft is left."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _size(contents: "Contents") -> str:
    return f"{contents.files:,} files ({contents.bytes / 1e6:,.1f} MB)"


def _show(json: bool, file: str, contents: "Contents", *lines: str) -> None:
    for sentence in contents.header.not_held:
        log.warning(f"Not in the backup: {sentence}")
    sizes = {"files": contents.files, "bytes": contents.bytes}
    show(json, {"file": file, **asdict(contents.header), "home": str(home()), **sizes}, *lines)
