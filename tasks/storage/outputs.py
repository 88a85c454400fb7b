"""The one rule for whether a command may replace a file or a folder of the user's.

pixkiln replaces only what it wrote itself, and only if nobody has changed that since. To know this,
it keeps a digest of each output in a hidden folder beside it. The digests therefore move with the
outputs, and every worker that shares the folder sees them.
"""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from pixkiln.model_zoo.atomic import atomic_file, atomic_folder
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.runtime.home import file_sha256, fingerprint
from pixkiln.tasks.storage.base import check_writable

log = logging.getLogger(__name__)
_DIGESTS_FOLDER = ".pixkiln-outputs"


@dataclass
class Draft:
    path: Path
    """Where the caller writes the file or the folder."""
    destination: Path
    """Where it is once the `with` block has ended."""


def check_output(path: Path, *, is_folder: bool = False) -> None:
    """Raise `InputError` if the output could not take its place. Call this before the work."""
    check_writable(path.parent)
    if _is_replaceable(path, is_folder):
        return
    if _recorded_digests(path) and path.is_dir() == is_folder:
        problem = "was changed after pixkiln wrote it"
    else:
        noun = "folder" if is_folder else "file"
        problem = f"exists, and nothing shows that it is a {noun} that pixkiln wrote"
    raise InputError(f"{path} {problem}. Move it, or choose another output.")


def check_train_output(folder: Path) -> None:
    check_output(folder / "model", is_folder=True)
    for name in ("manifest.csv", "result.json", "report.html"):
        check_output(folder / name)


def check_evaluate_output(folder: Path) -> None:
    result = folder / "result.json"
    if result.exists() and _recorded_digests(result):
        raise InputError(
            f"{folder} is a train run's output, whose report would be lost. Choose another folder."
        )
    for name in ("predictions.csv", "report.html"):
        check_output(folder / name)


@contextmanager
def writing_output(path: Path) -> Iterator[Draft]:
    """Yield a draft, which then replaces `path` atomically if the rule allows that.

    The work is done by now, so nothing is refused. If `path` is the user's, it stays, and the draft
    gets another name.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=path.parent) as scratch:
        draft = Draft(Path(scratch, path.name), path)
        yield draft
        if not _is_replaceable(path, draft.path.is_dir()):
            draft.destination = _free_name(path)
            log.warning(
                f"{path} was changed or is not from pixkiln, so it was not replaced. This run "
                f"wrote {draft.destination} instead."
            )
        _publish(draft)


def _is_replaceable(path: Path, is_folder: bool) -> bool:
    """Whether it is missing, empty, or just as pixkiln wrote it."""
    if path.is_symlink():  # pixkiln makes no links.
        return False
    if not path.exists():
        return True
    if path.is_dir() != is_folder:
        return False
    if _is_empty(path):
        return True
    recorded = _recorded_digests(path)
    return bool(recorded) and _digest(path) in recorded


def _is_empty(path: Path) -> bool:
    if path.is_dir():
        return not any(path.iterdir())
    return path.is_file() and path.stat().st_size == 0


def _publish(draft: Draft) -> None:
    digest = _digest(draft.path)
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
    return file_sha256(path) if path.is_file() else ""


def _digests_file(path: Path) -> Path:
    """Each output has its own, so that commands which write into one folder need no lock."""
    return path.parent / _DIGESTS_FOLDER / f"{path.name}.sha256"


def _recorded_digests(path: Path) -> list[str]:
    try:
        return _digests_file(path).read_text(errors="replace").split()
    except FileNotFoundError:
        return []


def _record_digests(path: Path, digests: list[str]) -> None:
    """In a shared folder, another user may own the digests. The output then has none."""
    with suppress(PermissionError), atomic_file(_digests_file(path)) as temporary:
        temporary.write_text("\n".join(digests) + "\n")


def _free_name(path: Path) -> Path:
    """A name that is not taken, such as `manifest.new-1.csv` for `manifest.csv`."""
    names = (path.with_stem(f"{path.stem}.new-{number}") for number in count(1))
    return next(name for name in names if not name.exists() and not name.is_symlink())
