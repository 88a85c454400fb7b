"""Tar and zip archives: read as a stream, or unpacked into the cache.

An unpacked archive is one file, `blob`, with an index. A member's name is only ever text in that
index, and never a path, so no archive can write outside the cache.
"""

import gzip
import io
import json
import lzma
import posixpath
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.runtime.home import cached_folder
from pixkiln.tasks.runtime.progress import progress
from pixkiln.tasks.storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks.storage.store import describe_file, open_file, read_file

VERSION = 2
"""Increase this whenever the same zip file would give other names, which are cached."""
_UTF8_FLAG = 0x800
_UNICODE_PATH_FIELD = 0x7075
_DEFAULT_ENCODING = "cp437"
# In Japanese and Chinese encodings, this byte can be the second half of a character.
_BACKSLASH_AFTER_ASCII = re.compile(r"(?<![^\x00-\x7f])\\")

SUFFIXES = (".tar.gz", ".tar.bz2", ".tar.xz", ".tgz", ".tar", ".zip")
_ALWAYS_ALLOWED_BYTES = 2**26  # `limits.archive_expansion` applies only above this size.
_MAX_LINK_TARGETS = 100_000
_TAR_BLOCK_BYTES = 512
_READ_BYTES = 2**20
PACKED_STAMP = "packed"
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_OTHER_ZIP_METHODS = {9: "Deflate64", 93: "Zstandard", 95: "XZ", 98: "PPMd"}
_OTHER_ARCHIVES = {b"7z\xbc\xaf": "7z", b"Rar!": "RAR", b"\x28\xb5\x2f\xfd": "Zstandard"}
_ENCRYPTED_FLAG = 0x1
_UNPACK_REMEDY = "Unpack it first, such as with 7-Zip, and give the folder."
_DAMAGE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    lzma.LZMAError,
)


def normalize(name: str) -> str:
    """A relative path with forward slashes and without `..`."""
    return _relative(name.replace("\\", "/"))


def member_names(members: Sequence[zipfile.ZipInfo]) -> list[str]:
    """Each member's normalized name. One that is not Unicode is read as CP437."""
    has_slashes = any("/" in member.filename for member in members)
    names = []
    for member in members:
        name = _unicode_name(member)
        if name is None and has_slashes:
            names.append(_relative(_BACKSLASH_AFTER_ASCII.sub("/", member.filename)))
        else:
            names.append(normalize(name or member.filename))
    return names


def legacy_names(path: Path, title: str, encoding: str | None) -> dict[str, str]:
    """For each of `member_names` that is not Unicode, the name in this encoding."""
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        members = files_in(archive)
    renamed = {}
    for member, name in zip(members, member_names(members), strict=True):
        if _unicode_name(member) is None:
            try:
                renamed[name] = normalize(_raw_name(member).decode(encoding)) if encoding else name
            except UnicodeError:
                raise InputError(
                    f'The name "{name}" in {title} is not {encoding}. Give another --encoding.'
                ) from None
    return renamed


def files_in(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]


def _unicode_name(member: zipfile.ZipInfo) -> str | None:
    """macOS writes UTF-8 without setting the flag. WinZip and WinRAR add it in an extra field."""
    if member.flag_bits & _UTF8_FLAG or member.orig_filename.isascii():
        return member.filename
    try:
        return (_unicode_path_field(member) or _raw_name(member)).decode()
    except UnicodeError:
        return None


def _unicode_path_field(member: zipfile.ZipInfo) -> bytes | None:
    """The field holds the checksum of the name that it stands for, in case that was changed."""
    prefix = struct.pack("<BI", 1, zlib.crc32(_raw_name(member)))
    fields = member.extra
    while len(fields) >= 4:
        kind, size = struct.unpack_from("<HH", fields)
        content, fields = fields[4 : 4 + size], fields[4 + size :]
        if kind == _UNICODE_PATH_FIELD and content.startswith(prefix):
            return content.removeprefix(prefix)
    return None


def _raw_name(member: zipfile.ZipInfo) -> bytes:
    return member.orig_filename.encode(_DEFAULT_ENCODING)


def _relative(path: str) -> str:
    return posixpath.normpath("/" + path).lstrip("/")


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
    return file.stamp == PACKED_STAMP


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
            stamp = "" if size is None else PACKED_STAMP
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
    yield from read_members(describe_file(str(location), ""), title, limits, best_effort)


def read_members(
    archive: StoredFile, title: str, limits: Limits, best_effort: bool = False
) -> Generator[Member, None, None]:
    """Like `read_archive`, for a listed file, which may itself be in an archive."""
    if archive.stamp and not archive.size:
        raise InputError(f"{title} is an empty file, of 0 bytes. Copy or download it again.")
    guard = SizeGuard(title, archive.size, limits, allow_large_files=best_effort)
    try:
        with io.BytesIO(read_file(archive)) if is_packed(archive) else open_file(archive) as stream:
            signature = stream.read(4)
            if signature in _OTHER_ARCHIVES:
                raise InputError(
                    f"{title} is a {_OTHER_ARCHIVES[signature]} file. {_UNPACK_REMEDY}"
                )
            is_zip = signature.startswith(b"PK") and zipfile.is_zipfile(stream)
            stream.seek(0)
            if is_zip:
                yield from _read_zip(stream, title, guard, best_effort)
            else:
                yield from _read_tar(stream, guard, best_effort)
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


def _read_zip(
    stream: IO[bytes], title: str, guard: SizeGuard, best_effort: bool
) -> Iterator[Member]:
    with zipfile.ZipFile(stream) as archive:
        files = files_in(archive)
        names = member_names(files)
        # A zip file lists its sizes, so the limits are checked before anything is decompressed.
        for name, info in zip(names, files, strict=True):
            guard.add(name, info.file_size)
            if info.flag_bits & _ENCRYPTED_FLAG:
                raise InputError(f"{title} has a password. {_UNPACK_REMEDY}")
            if info.compress_type not in _ZIP_METHODS:  # Windows takes Deflate64 above 2 GB.
                method = _OTHER_ZIP_METHODS.get(info.compress_type, f"method {info.compress_type}")
                raise InputError(
                    f"{title} is compressed with {method}, which Python cannot read. "
                    f"{_UNPACK_REMEDY}"
                )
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
            name = normalize(info.name)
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
