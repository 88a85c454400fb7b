"""Checkpoints: written atomically, two kept, each checked before it is trusted."""

import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from .._atomic import atomic_file, remove_drafts
from .._card import check_version
from .._errors import InputError
from .._events import emit

FORMAT_VERSION = 1


class Checkpoints:
    def __init__(self, folder: Path, identity: str) -> None:
        self._folder, self._identity = folder, identity

    def save(self, step: int, state: dict[str, Any]) -> bool:
        """Returns False, with a warning, if the disk refused. Older checkpoints then stay."""
        began = time.monotonic()
        stored = {"format_version": FORMAT_VERSION, "identity": self._identity, **state}
        try:
            with (
                atomic_file(self._folder / f"step-{step:09}.pt") as draft,
                draft.open("wb") as file,
            ):
                torch.save(stored, file)
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            emit("warning", message=f"No checkpoint at step {step}: {cause}. Earlier ones stay.")
            return False
        for old in self._newest_first()[2:]:
            old.unlink()
        emit("checkpoint", step=step, seconds=time.monotonic() - began)
        return True

    def load(self) -> dict[str, Any] | None:
        """The newest checkpoint that is whole."""
        remove_drafts(self._folder)
        for path in self._newest_first():
            try:
                with zipfile.ZipFile(path) as archive:  # torch.load does not check the CRCs.
                    if archive.testzip() is not None:
                        raise ValueError("wrong checksum")
                stored: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
            except MemoryError:
                raise
            except Exception as error:  # Damage shows as many kinds.
                message = f"Checkpoint {path.name} is damaged ({error}); using what came before."
                emit("warning", message=message)
                path.replace(self._folder / "damaged.pt")
                continue
            check_version("checkpoint", stored["format_version"], FORMAT_VERSION)
            if stored["identity"] != self._identity:
                raise InputError(f"{path} was made with other data or settings.")
            return stored
        return None

    def _newest_first(self) -> list[Path]:
        return sorted(self._folder.glob("step-*.pt"), reverse=True)
