"""Checkpoints are written atomically and verified on loading. The newest two are kept."""

import shutil
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..atomic import atomic_file, describe_full_disk, full_disk_error, remove_temporary_files
from ..card import check_version
from ..errors import InputError
from ..events import emit
from ..job import EPOCHS_FOLDER, epoch_file_name

T = TypeVar("T")

FORMAT_VERSION = 1
_KEPT_CHECKPOINTS = 2


class Checkpointer:
    def __init__(self, folder: Path, identity: str) -> None:
        """`identity` is the job's digest. A checkpoint that has a different one is refused."""
        self._folder = folder
        self._identity = identity

    def save(self, step: int, state: dict[str, Any]) -> None:
        """If the file cannot be written, emit a warning and keep the previous checkpoint."""
        start_time = time.monotonic()
        checkpoint = {"format_version": FORMAT_VERSION, "identity": self._identity, **state}
        path = self._path(step)

        def write() -> None:
            with atomic_file(path) as temporary, temporary.open("wb") as file:
                torch.save(checkpoint, file)

        try:
            self.making_room(write)
        except (OSError, RuntimeError) as error:
            emit("warning", message=f"{_explain(error, path)} The previous checkpoint is kept.")
            return
        for old_path in self._newest_first()[_KEPT_CHECKPOINTS:]:
            old_path.unlink()
        emit("checkpoint", step=step, seconds=time.monotonic() - start_time)

    def making_room(self, write: Callable[[], T]) -> T:
        """Call `write`. On a full disk, give up the spare checkpoint, and call it once more."""
        try:
            return write()
        except OSError as error:
            spare_paths = self._newest_first()[1:]
            if not spare_paths or not full_disk_error(error):
                raise
        for path in spare_paths:
            path.unlink()
        return write()

    def keep(self, step: int, epoch: int) -> None:
        """Copy this step's checkpoint to where later ones do not replace it."""
        path = self._folder.parent / EPOCHS_FOLDER / epoch_file_name(epoch)
        try:
            with atomic_file(path) as draft:
                shutil.copyfile(self._path(step), draft)
        except OSError as error:
            emit("warning", message=_explain(error, path))

    def load(self) -> dict[str, Any] | None:
        """The newest checkpoint that is not damaged, if there is one."""
        remove_temporary_files(self._folder)
        for path in self._newest_first():
            try:
                checkpoint = _read_verified(path)
            except MemoryError:
                raise
            except Exception as error:  # A damaged file can raise many types of exception.
                message = f"Checkpoint {path.name} is damaged ({error}), so it is skipped."
                emit("warning", message=message)
                path.replace(self._folder / "damaged.pt")
                continue
            check_version("checkpoint", checkpoint["format_version"], FORMAT_VERSION)
            if checkpoint["identity"] != self._identity:
                raise InputError(f"{path} was made with other data or settings.")
            return checkpoint
        return None

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:09}.pt"

    def _newest_first(self) -> list[Path]:
        return sorted(self._folder.glob("step-*.pt"), reverse=True)


def _explain(error: Exception, path: Path) -> str:
    full_disk = full_disk_error(error)
    if full_disk:
        return describe_full_disk(path, full_disk.errno)
    # torch.save can hide a failed write behind a RuntimeError of its own.
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return f"Cannot write {path}: {cause}."


def _read_verified(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:  # torch.load does not check the zip file's CRCs.
        if archive.testzip() is not None:
            raise ValueError("wrong checksum")
    checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return checkpoint
