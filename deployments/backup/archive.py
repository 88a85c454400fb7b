"""A backup's file: a tar archive that starts with a header, and is followed by its own checksum.

`tar` ignores what follows an archive, so a backup can also be unpacked without pixkiln.
"""

import fcntl
import hashlib
import io
import json
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from pydantic import TypeAdapter

from pixkiln.model_zoo.atomic import flush_to_disk
from pixkiln.model_zoo.card import check_version
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.runtime.progress import progress

FORMAT_VERSION = 1
HOME_MEMBER = "home"
"""The folder in the archive that holds the home's files."""
SCRATCH_PREFIX = ".pixkiln-scratch-"

_HEADER_MEMBER = "pixkiln-backup.json"
_LOCK_FILE = "lock"
_MAX_HEADER_BYTES = 2**20
_TRAILER_BYTES = len("sha256 \n") + 64
_BLOCK_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class Header:
    """The names of the fields are stored keys."""

    home: str
    time: str
    """When the backup began, in ISO 8601."""
    pixkiln_version: str
    not_held: list[str]
    """A sentence for each thing that the home relied on, and that is stored elsewhere."""


@dataclass(frozen=True, kw_only=True)
class Contents:
    header: Header
    files: int
    bytes: int


@contextmanager
def writing_archive(path: Path, header: Header) -> Iterator[tarfile.TarFile]:
    """Yield an archive to add members to. The file is new, and only its owner can read it."""
    path.touch(0o600, exist_ok=False)
    with path.open("r+b") as file:
        with tarfile.TarFile(fileobj=file, mode="w", copybufsize=_BLOCK_BYTES) as archive:
            content = json.dumps({"format_version": FORMAT_VERSION, **asdict(header)}).encode()
            member = tarfile.TarInfo(_HEADER_MEMBER)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
            yield archive
        file.truncate()
        file.write(_trailer(file, file.tell()))
        file.flush()
        os.fsync(file.fileno())


def read_header(file: IO[bytes]) -> Header | None:
    """None if the file does not start as a backup does. Refuses a backup of a newer format."""
    file.seek(0)
    start = file.read(_MAX_HEADER_BYTES)
    try:
        member = tarfile.TarInfo.frombuf(start[: tarfile.BLOCKSIZE], "utf-8", "replace")
        if member.name != _HEADER_MEMBER:
            return None
        stored = json.loads(start[tarfile.BLOCKSIZE :][: member.size])
        check_version("backup", stored.pop("format_version"), FORMAT_VERSION)
        return TypeAdapter(Header).validate_python(stored)
    except InputError:
        raise
    except (tarfile.TarError, ValueError, KeyError, TypeError, AttributeError):
        return None


def check_archive(file: IO[bytes], name: Path) -> Contents:
    """Read the whole file, and fail unless it is exactly as it was written."""
    header = read_header(file)
    if header is None:
        raise InputError(f"{name} is damaged, or is not a file that `pixkiln backup` wrote.")
    size = file.seek(0, os.SEEK_END) - _TRAILER_BYTES
    damaged = InputError(f"{name} is damaged or incomplete. Copy it again, or use another backup.")
    if _trailer(file, size) != file.read():
        raise damaged
    try:
        sizes = [member.size for _, member, _ in _members(file) if member.isfile()]
    except tarfile.TarError:
        raise damaged from None
    return Contents(header=header, files=len(sizes), bytes=sum(sizes))


def unpack(file: IO[bytes], folder: Path) -> None:
    """Write a checked archive's home into an empty folder, with each file's mode and time."""
    folders = []
    for archive, member, name in _members(file):
        path = folder / name
        if member.isdir():
            path.mkdir(0o700, parents=True, exist_ok=True)
            folders.append((path, member))
            continue
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with path.open("wb") as copy:
            shutil.copyfileobj(archive.extractfile(member) or io.BytesIO(), copy, _BLOCK_BYTES)
        _finish(path, member.mode | 0o600, member.mtime)
    for path, member in reversed(folders):
        _finish(path, member.mode | 0o700, member.mtime)


def _finish(path: Path, mode: int, time: float) -> None:
    path.chmod(mode & 0o2777)
    os.utime(path, (time, time))
    flush_to_disk(path)


def _members(file: IO[bytes]) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo, PurePosixPath]]:
    """Each file and folder, with its path inside the home. None may lead out of the home."""
    file.seek(0)
    with tarfile.TarFile(fileobj=file) as archive:
        for member in archive:
            if member.name == _HEADER_MEMBER:
                continue
            path = PurePosixPath(member.name)
            is_inside = path.is_relative_to(HOME_MEMBER) and ".." not in path.parts
            if not (is_inside and (member.isfile() or member.isdir())):
                raise tarfile.TarError(member.name)
            yield archive, member, path.relative_to(HOME_MEMBER)


def _trailer(file: IO[bytes], size: int) -> bytes:
    """The line that follows the file's first `size` bytes. The file is left at that position."""
    digest = hashlib.sha256()
    file.seek(0)
    with progress("Checksum", size // _BLOCK_BYTES, "MB") as report:
        for start in range(0, size, _BLOCK_BYTES):
            digest.update(file.read(min(_BLOCK_BYTES, size - start)))
            report(start // _BLOCK_BYTES)
    return f"sha256 {digest.hexdigest()}\n".encode()


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A private, hidden folder. Those that killed commands have left in `parent` are removed."""
    parent.mkdir(parents=True, exist_ok=True)
    for folder in parent.glob(f"{SCRATCH_PREFIX}*"):
        # It may be in use, or be another user's.
        with suppress(OSError), (folder / _LOCK_FILE).open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
    with (
        tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent) as scratch,
        Path(scratch, _LOCK_FILE).open("ab") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield Path(scratch)
