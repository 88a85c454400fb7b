"""The one rule for whether a command may replace a file or a folder of the user's.

pixkiln replaces only what it wrote itself, and only if nobody has changed that since. To know this,
it keeps a digest of each output in a hidden folder beside it. The digests therefore move with the
outputs, and every worker that shares the folder sees them.
"""

import hashlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from pathlib import Path

from pixkiln.model_zoo.atomic import atomic_file, atomic_folder
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.runtime.home import fingerprint
from pixkiln.tasks.storage.base import check_writable

log = logging.getLogger(__name__)
_DIGESTS_FOLDER = ".pixkiln-outputs"


@dataclass(frozen=True)
class OutputKind:
    noun: str
    """What messages call it, such as "a manifest"."""
    has_our_format: Callable[[Path], bool]
    """Recognizes an output that has no digest, such as one from release 0.1."""
    is_folder: bool = False


@dataclass
class Draft:
    path: Path
    """Where the caller writes the file or the folder."""
    destination: Path
    """Where it is once the `with` block has ended."""


class _State(Enum):
    REPLACEABLE = auto()
    """It is missing, empty, or just as pixkiln wrote it."""
    UNVERIFIED = auto()
    """It has pixkiln's format, but no digest shows whether it was edited."""
    EDITED = auto()
    FOREIGN = auto()


def check_output(path: Path, kind: OutputKind) -> None:
    """Raise `InputError` if the output could not take its place. Call this before the work."""
    check_writable(path.parent)
    state = _state_of(path, kind)
    remedy = "Move it, or choose another output."
    if state is _State.EDITED:
        raise InputError(f"{path} was changed after pixkiln wrote it. {remedy}")
    if state is _State.FOREIGN:
        raise InputError(f"{path} exists and is not {kind.noun} that pixkiln wrote. {remedy}")


@contextmanager
def writing_output(path: Path, kind: OutputKind) -> Iterator[Draft]:
    """Yield a draft, which then replaces `path` atomically if the rule allows that.

    The work is done by now, so nothing is refused. If `path` is the user's, it stays, and the draft
    gets another name. If it only may be the user's, it is kept under another name.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=path.parent) as scratch:
        draft = Draft(Path(scratch, path.name), path)
        yield draft
        digest = _digest(draft.path)
        state = _state_of(path, kind)
        if state in (_State.EDITED, _State.FOREIGN):
            draft.destination = _free_name(path, "new")
            log.warning(
                f"{path} was changed or is not from pixkiln, so it was not replaced. This run "
                f"wrote {draft.destination} instead."
            )
        elif state is _State.UNVERIFIED and _digest(path) != digest:
            kept = path.rename(_free_name(path, "old"))
            log.warning(f"{path} may have been edited, so it is kept as {kept}.")
        _publish(draft, digest)


def starts_with(path: Path, prefix: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(prefix)) == prefix


def _state_of(path: Path, kind: OutputKind) -> _State:
    if path.is_symlink():  # pixkiln makes no links.
        return _State.FOREIGN
    if not path.exists():
        return _State.REPLACEABLE
    if path.is_dir() != kind.is_folder:
        return _State.FOREIGN
    if _is_empty(path):
        return _State.REPLACEABLE
    recorded = _recorded_digests(path)
    if recorded:
        return _State.REPLACEABLE if _digest(path) in recorded else _State.EDITED
    return _State.UNVERIFIED if kind.has_our_format(path) else _State.FOREIGN


def _is_empty(path: Path) -> bool:
    if path.is_dir():
        return not any(path.iterdir())
    return path.is_file() and path.stat().st_size == 0


def _publish(draft: Draft, digest: str) -> None:
    path = draft.destination
    # Both digests count until the rename is over, so a crash leaves no output that seems edited.
    _record_digests(path, [digest, *_recorded_digests(path)])
    atomic = atomic_folder if draft.path.is_dir() else atomic_file
    with atomic(path) as temporary:
        draft.path.replace(temporary)
    _record_digests(path, [digest])


def _digest(path: Path) -> str:
    """A SHA-256 of a file's content, or of the names and contents in a folder."""
    if path.is_dir() and not path.is_symlink():
        return fingerprint({child.name: _digest(child) for child in path.iterdir()})
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digests_file(path: Path) -> Path:
    """Each output has its own, so that commands which write into one folder need no lock."""
    return path.parent / _DIGESTS_FOLDER / f"{path.name}.sha256"


def _recorded_digests(path: Path) -> list[str]:
    try:
        return _digests_file(path).read_text(errors="replace").split()
    except FileNotFoundError:
        return []


def _record_digests(path: Path, digests: list[str]) -> None:
    """In a shared folder, another user may own the digests. The output is then unverified."""
    with suppress(PermissionError), atomic_file(_digests_file(path)) as temporary:
        temporary.write_text("\n".join(digests) + "\n")


def _free_name(path: Path, label: str) -> Path:
    """A name that is not taken, such as `manifest.old-1.csv` for `manifest.csv`."""
    names = (path.with_stem(f"{path.stem}.{label}-{number}") for number in count(1))
    return next(name for name in names if not name.exists() and not name.is_symlink())
