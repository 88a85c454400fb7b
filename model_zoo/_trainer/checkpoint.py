"""Checkpoints are written atomically and verified on loading. The newest two are kept."""

import shutil
import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from .._atomic import atomic_file, remove_temporary_files
from .._card import check_version
from .._errors import InputError
from .._events import emit
from .._job import EPOCHS_FOLDER, epoch_file_name

FORMAT_VERSION = 1
_KEPT_CHECKPOINTS = 2


class Checkpointer:
    def __init__(self, folder: Path, identity: str) -> None:
        """`identity` is the job's digest. A checkpoint that has a different one is refused."""
        self._folder = folder
        self._identity = identity

    def save(self, step: int, state: dict[str, Any]) -> None:
        """If the file cannot be written, emit a warning and keep the older checkpoints."""
        start_time = time.monotonic()
        checkpoint = {"format_version": FORMAT_VERSION, "identity": self._identity, **state}
        path = self._path(step)
        try:
            with atomic_file(path) as temporary, temporary.open("wb") as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:
            # torch.save can hide a failed write behind a RuntimeError of its own.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            message = f"Cannot save the checkpoint of step {step}: {cause}. Earlier ones are kept."
            emit("warning", message=message)
            return
        for old_path in self._newest_first()[_KEPT_CHECKPOINTS:]:
            old_path.unlink()
        emit("checkpoint", step=step, seconds=time.monotonic() - start_time)

    def keep(self, step: int, epoch: int) -> None:
        """Copy this step's checkpoint to where later ones do not replace it."""
        try:
            with atomic_file(self._folder.parent / EPOCHS_FOLDER / epoch_file_name(epoch)) as draft:
                shutil.copyfile(self._path(step), draft)
        except OSError as error:
            emit("warning", message=f"Cannot keep the checkpoint of epoch {epoch}: {error}.")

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


def _read_verified(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:  # torch.load does not check the zip file's CRCs.
        if archive.testzip() is not None:
            raise ValueError("wrong checksum")
    checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return checkpoint
