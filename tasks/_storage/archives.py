"""Tar and zip archives: read as a stream, or unpacked into the cache.

An unpacked archive is one file, `blob`, with an index. A member's name is only ever text in that
index, and never a path, so no archive can write outside the cache.
"""

import gzip
import json
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._storage import zip_names
from pixkiln.tasks._storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks._storage.store import describe_file, open_file
from pixkiln.tasks._system.home import cached_folder
from pixkiln.tasks._system.progress import progress

SUFFIXES = (".tar.gz", ".tar.bz2", ".tar.xz", ".tgz", ".tar", ".zip")
_ALWAYS_ALLOWED_BYTES = 2**26  # `limits.archive_expansion` applies only above this size.
_MAX_LINK_TARGETS = 100_000
_TAR_BLOCK_BYTES = 512
_READ_BYTES = 2**20
_PACKED_STAMP = "packed"
_DAMAGE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    lzma.LZMAError,
)


class Member(NamedTuple):
    """One file in an archive."""

    name: str
    content: bytes | None
    """None for a dangling link, and for a file that a `best_effort` read skipped."""
    label: str | None = None


def is_archive(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_packed(file: StoredFile) -> bool:
    """Whether the file is one of `list_unpacked`, and so only a part of its `location`."""
    return file.stamp == _PACKED_STAMP


def unpack(key: str, members: Callable[[], Iterable[Member]]) -> Path:
    """The cache folder for `key`. `members` is called only if that folder does not exist yet."""

    def fill(folder: Path) -> None:
        with (
            (folder / "blob").open("wb") as blob,
            (folder / "index.jsonl").open("w") as index,
            progress("Unpacking", None, "files") as report,
        ):
            for count, (name, content, label) in enumerate(members()):
                size = None if content is None else len(content)
                index.write(json.dumps([name, blob.tell(), size, label]) + "\n")
                blob.write(content or b"")
                report(count)

    return cached_folder("archives", key, fill)


def list_unpacked(folder: Path) -> list[StoredFile]:
    """The files in a folder from `unpack`. If a name occurs twice, the later wins, as in tar."""
    blob = str(folder / "blob")
    files = {}
    with (folder / "index.jsonl").open() as index:
        for name, offset, size, label in map(json.loads, index):
            stamp = "" if size is None else _PACKED_STAMP
            files[name] = StoredFile(name, blob, size or 0, stamp, offset, label)
    return sorted(files.values(), key=lambda file: file.name)


def read_archive(
    location: str | Path, title: str, limits: Limits, *, best_effort: bool = False
) -> Generator[Member, None, None]:
    """Yield each file of a tar or zip archive. `title` names the archive in errors.

    With `best_effort`, a member that is too large or damaged is skipped where possible, instead of
    failing the archive. Memory also stays bounded, so a link in a tar is followed only if its
    target is among the first `_MAX_LINK_TARGETS` members.
    """
    archive = describe_file(str(location), "")
    if archive.stamp and not archive.size:
        raise InputError(f"{title} is an empty file, of 0 bytes. Copy or download it again.")
    guard = SizeGuard(title, archive.size, limits, allow_large_files=best_effort)
    try:
        with open_file(archive) as stream:
            is_zip = stream.read(2) == b"PK" and zipfile.is_zipfile(stream)
            stream.seek(0)
            read_members = _read_zip if is_zip else _read_tar
            yield from read_members(stream, guard, best_effort)
    except UnreadableFileError as error:
        raise PixkilnError(f"{title} is {error}.") from None
    except (*_DAMAGE_ERRORS, EOFError, RuntimeError, OSError) as error:
        detail = str(error).partition("\n")[0].rstrip(":")
        raise InputError(f"{title} is not a valid tar or zip archive ({detail}).") from None


class SizeGuard:
    """Adds up the unpacked sizes and enforces the site's limits, which stop decompression bombs."""

    def __init__(
        self, title: str, archive_bytes: int, limits: Limits, *, allow_large_files: bool = False
    ) -> None:
        self.max_file_bytes = limits.file_mb * 2**20
        self._max_total_bytes = limits.archive_gb * 2**30
        self._max_expanded_bytes = max(
            archive_bytes * limits.archive_expansion, _ALWAYS_ALLOWED_BYTES
        )
        self._title = title
        self._limits = limits
        self._allow_large_files = allow_large_files
        self._total_bytes = 0

    def add(self, name: str, size: int, header_bytes: int = _TAR_BLOCK_BYTES) -> None:
        self._total_bytes += size + header_bytes  # With a header, empty files count too.
        if size > self.max_file_bytes and not self._allow_large_files:
            self._refuse("file_mb", name)
        if self._total_bytes > self._max_total_bytes:
            self._refuse("archive_gb", name)
        if self._total_bytes > self._max_expanded_bytes:
            self._refuse("archive_expansion", name)

    def _refuse(self, limit: str, name: str) -> NoReturn:
        value = getattr(self._limits, limit)
        raise InputError(
            f'{self._title} exceeds limits.{limit} = {value:g} at "{name}". If you trust the '
            "file, raise that limit in pixkiln.toml."
        )


def _read_zip(stream: IO[bytes], guard: SizeGuard, best_effort: bool) -> Iterator[Member]:
    with zipfile.ZipFile(stream) as archive:
        files = zip_names.files_in(archive)
        names = zip_names.member_names(files)
        # A zip file lists its sizes, so the limits are checked before anything is decompressed.
        for name, info in zip(names, files, strict=True):
            guard.add(name, info.file_size)
        for name, info in zip(names, files, strict=True):
            try:
                content = archive.read(info) if info.file_size <= guard.max_file_bytes else None
            except _DAMAGE_ERRORS:
                if not best_effort:
                    raise
                content = None
            yield Member(name, content)


def _read_tar(stream: IO[bytes], guard: SizeGuard, best_effort: bool) -> Iterator[Member]:
    with tarfile.open(fileobj=stream) as archive:
        links = []
        for info in iter(archive.next, None):
            if best_effort:  # tarfile keeps every header that it has read.
                del archive.members[_MAX_LINK_TARGETS:]  # type: ignore[attr-defined]
            guard.add(info.name, info.size)
            name = zip_names.normalize(info.name)
            file = archive.extractfile(info) if info.isfile() else None
            if file:
                yield Member(name, file.read() if info.size <= guard.max_file_bytes else None)
            elif not info.isdir():
                links.append((name, info))
        _check_tar_end(archive, guard)
        for name, info in links:
            content = _read_link_target(archive, info, int(guard.max_file_bytes) + 1)
            guard.add(name, len(content or b""))
            yield Member(name, content)


def _check_tar_end(archive: tarfile.TarFile, guard: SizeGuard) -> None:
    """tarfile accepts an archive that is cut between two members. A whole one ends in zeros."""
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(_TAR_BLOCK_BYTES) != bytes(_TAR_BLOCK_BYTES):
        raise EOFError("it ends early")
    # Reading to the end makes the decompressor verify its checksum.
    while archive.fileobj.read(_READ_BYTES):
        guard.add("its end", _READ_BYTES)


def _read_link_target(
    archive: tarfile.TarFile, link: tarfile.TarInfo, max_bytes: int
) -> bytes | None:
    try:
        file = archive.extractfile(link)  # This follows links inside the archive only.
    except (KeyError, RecursionError):
        return None
    return file.read(max_bytes) if file else None
