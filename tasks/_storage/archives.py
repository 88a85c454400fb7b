"""Tar and zip archives: read as a stream, or unpacked into one blob with an index.

A member's name is only ever text in that index, so no archive can write outside the cache.
"""

import gzip
import json
import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks._storage.paths import is_s3
from pixkiln.tasks._storage.store import describe_file
from pixkiln.tasks._system.home import cached_folder
from pixkiln.tasks._system.progress import progress

SUFFIXES = (".tar.gz", ".tar.bz2", ".tar.xz", ".tgz", ".tar", ".zip")
_EXPANSION_FREE_BYTES = 2**26
Admit = Callable[[str, int], str]
_LINKS_REACH = 100_000
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError)


class Member(NamedTuple):
    name: str
    content: bytes | None
    """None for a link that leads to no file in the archive, or what a lean reader passed over."""
    label: str | None = None


def is_archive(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def unpack(key: str, members: Callable[[], Iterable[Member]]) -> Path:
    """The cache entry that holds `members`, which is called only if there is none."""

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
    blob, files = str(folder / "blob"), {}
    with (folder / "index.jsonl").open() as index:
        for name, offset, size, label in map(json.loads, index):  # A later copy wins, as in tar.
            stamp = "" if size is None else "packed"
            files[name] = StoredFile(name, blob, size or 0, stamp, offset, label)
    return sorted(files.values(), key=lambda file: file.name)


def read_archive(
    location: str | Path, title: str, limits: Limits, *, lean: bool = False
) -> Generator[Member, None, None]:
    """A `lean` reader passes over a member that is too large or damaged, where it can.

    It also keeps memory bounded, so in a very long tar it cannot follow links.
    """
    stored = describe_file(str(location), "")
    allowed = max(stored.size * limits.archive_expansion, _EXPANSION_FREE_BYTES)
    total, largest = 0, limits.file_mb * 2**20

    def admit(name: str, size: int) -> str:
        nonlocal total
        total += size + 512
        for key, over in (
            ("file_mb", size > largest and not lean),
            ("archive_gb", total > limits.archive_gb * 2**30),
            ("archive_expansion", total > allowed),
        ):
            if over:
                raise InputError(
                    f'{title} passes limits.{key} = {getattr(limits, key):g} at "{name}". '
                    "If it is honest, raise that limit in pixkiln.toml."
                )
        return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")

    try:
        with _open(stored) as file:
            is_zip = file.read(2) == b"PK" and zipfile.is_zipfile(file)
            file.seek(0)
            yield from (_read_zip if is_zip else _read_tar)(file, admit, largest, lean)
    except UnreadableFileError as error:
        raise PixkilnError(f"{title} is {error}.") from None
    except (*_DAMAGE, EOFError, RuntimeError, OSError) as error:
        detail = str(error).partition("\n")[0].rstrip(":")
        raise InputError(f"{title} is not a whole tar or zip archive ({detail}).") from None


def _open(file: StoredFile) -> IO[bytes]:
    if is_s3(file.location):
        from pixkiln.tasks._storage import s3

        return s3.open_object(file)
    return Path(file.location).open("rb")


def _read_zip(file: IO[bytes], admit: Admit, largest: float, lean: bool) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        files = [info for info in archive.infolist() if not info.filename.endswith(("/", "\\"))]
        for name, info in [(admit(_zip_name(info), info.file_size), info) for info in files]:
            content = None
            with suppress(*_DAMAGE if lean else ()):
                content = archive.read(info) if info.file_size <= largest else None
            yield Member(name, content)


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without the flag that says so."""
    try:
        return info.filename if info.flag_bits & 0x800 else info.filename.encode("cp437").decode()
    except UnicodeError:
        return info.filename


def _read_tar(file: IO[bytes], admit: Admit, largest: float, lean: bool) -> Iterator[Member]:
    with tarfile.open(fileobj=file) as archive:
        links = []
        for info in iter(archive.next, None):
            if lean:
                del archive.members[_LINKS_REACH:]  # type: ignore[attr-defined]
            name = admit(info.name, info.size)
            if info.isfile() and (stream := archive.extractfile(info)):
                yield Member(name, stream.read() if info.size <= largest else None)
            elif not info.isdir():
                links.append((name, info))
        # tarfile takes a cut between two members for the end; a whole archive ends in zeros.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(512) != bytes(512):
            raise EOFError("it ends early")
        while archive.fileobj.read(2**20):
            admit("its end", 2**20)  # Reading to the end checks the compressor's checksum.
        for name, info in links:
            try:
                stream = archive.extractfile(info)  # Follows links inside the archive only.
            except (KeyError, RecursionError):
                stream = None
            content = stream.read(int(largest) + 1) if stream else None
            admit(name, len(content or b""))
            yield Member(name, content)
