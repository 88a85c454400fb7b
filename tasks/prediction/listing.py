"""Listing the files of a run's sources in a stable order, and dividing them into chunks.

A source is a file, a folder, an archive or a glob, either local or in S3. In this package, two
kinds of `StoredFile` are special:

- A file that the user named directly has an empty `name`, so that it is never ignored.
- An archive's member has the archive as its `location`, and its position, counted from 1, as its
  `offset`.

A chunk is the unit that is scored, stored and reused. The chunks' boundaries and digests must never
change, or no stored part could be reused.
"""

import hashlib
import heapq
import marshal
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice, takewhile
from pathlib import Path

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.prediction.output import expand_stored_lists
from pixkiln.tasks.storage.archives import Member, is_archive, read_archive
from pixkiln.tasks.storage.base import RefusedError, StoredFile, is_s3, local_path
from pixkiln.tasks.storage.store import find_file, walk_files

_WILDCARD = re.compile(r"[*?\[]")

_MIN_CHUNK_FILES = 16
_MAX_CHUNK_BYTES = 2**30
_FIRST_TARGET_FILES = 64
_MAX_TARGET_FILES = 4096


def open_sources(
    sources: Iterable[str], *, may_be_empty: bool = False
) -> list[Iterator[StoredFile]]:
    """Return an iterator for each source. A missing source fails here, before any is listed.

    With `may_be_empty`, a prefix in S3 or a glob that finds nothing does not count as missing.
    """
    return [_open_source(location, may_be_empty) for location in source_locations(sources)]


def source_locations(sources: Iterable[str]) -> list[str]:
    """Each source as an absolute path or an s3:// URI."""
    expanded = expand_stored_lists(sources)
    return [source if is_s3(source) else str(local_path(source)) for source in expanded]


def source_covers(location: str, path: str) -> bool:
    """Whether a folder, an archive or a glob would list a file of this path, if there were one."""
    if path.startswith(location.rstrip("/") + "/"):
        return True
    base, patterns = _split_glob(location)
    prefix = base.rstrip("/") + "/"
    return path.startswith(prefix) and _matches(path.removeprefix(prefix).split("/"), patterns)


def stream_files(
    sources: Iterable[str], limits: Limits, *, may_be_empty: bool = False
) -> Iterator[StoredFile]:
    """Yield each file once, sorted by path. An archive's members keep the archive's own order."""
    listings = open_sources(sources, may_be_empty=may_be_empty)
    files = heapq.merge(*listings, key=lambda file: (file.location, file.name))
    previous_location = None
    for file in files:
        if file.location == previous_location:
            continue
        previous_location = file.location
        # An archive is opened only if the user named it, and not if it lies in a listed folder.
        if not file.name and is_archive(file.location):
            yield from _list_archive(file.location, limits)
        else:
            yield file


class ArchiveMemberReader:
    """Reads listed members. If they are asked for in order, each archive is read only once."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._archive: str | None = None
        self._members: Iterator[Member] = iter(())
        self._position = 0

    def read(self, file: StoredFile) -> bytes | None:
        """Return the member's content, or None if the archive cannot give it."""
        if file.location != self._archive or file.offset <= self._position:
            self._archive = file.location
            self._members = read_archive(
                file.location, file.location, self._limits, best_effort=True
            )
            self._position = 0

        members_to_skip = file.offset - self._position - 1
        member = next(islice(self._members, members_to_skip, None), None)
        self._position = file.offset
        if member is None or member.name != file.name or _member_stamp(member) != file.stamp:
            raise PixkilnError(f"{self._archive} changed during the run. Run it again.")
        return member.content


def _list_archive(location: str, limits: Limits) -> Iterator[StoredFile]:
    members = read_archive(location, location, limits, best_effort=True)
    for position, member in enumerate(members, 1):
        size = len(member.content or b"")
        yield StoredFile(member.name, location, size, _member_stamp(member), position)


def _member_stamp(member: Member) -> str:
    return "" if member.content is None else f"{zlib.crc32(member.content):08x}"


def _open_source(source: str, may_be_empty: bool) -> Iterator[StoredFile]:
    """A source is taken as a glob only if no file or folder has that exact name."""
    file = find_file(source, "")  # With rights to `new/*` alone, asking for `new` is refused.
    if file.stamp:  # A missing file has no stamp.
        return iter([file])
    if _is_folder(source):
        return walk_files(source)

    base, patterns = _split_glob(source)
    if not patterns:
        if file.refusal:
            raise RefusedError(file.refusal)
        if may_be_empty and is_s3(source):
            return iter(())
        problem = "is empty" if is_s3(source) else "does not exist"
        raise InputError(f"{source} {problem}.")
    can_list_base = is_s3(base) or Path(base).is_dir()
    if can_list_base and (may_be_empty or _has_any(_glob(base, patterns))):
        return _glob(base, patterns)
    raise InputError(f"{source} matches nothing.")


def _is_folder(source: str) -> bool:
    if is_s3(source):
        return _has_any(walk_files(source))
    return Path(source).is_dir()


def _has_any(files: Iterator[StoredFile]) -> bool:
    return next(files, None) is not None


def _split_glob(source: str) -> tuple[str, list[str]]:
    """Return the folder before the first wildcard, and a pattern for each level below it."""
    names = source.rstrip("/").split("/")
    literal_names = list(takewhile(lambda name: not _WILDCARD.search(name), names))
    base = "/".join(literal_names) or "/"
    return base, names[len(literal_names) :]


def _glob(base: str, patterns: list[str]) -> Iterator[StoredFile]:
    leading_patterns = list(takewhile(lambda pattern: pattern != "**", patterns))

    def may_contain_matches(folder: str) -> bool:
        return all(map(fnmatchcase, folder.split("/"), leading_patterns))

    for file in walk_files(base, may_contain_matches):
        if _matches(file.name.split("/"), patterns):
            if is_archive(patterns[-1]):
                file.name = ""  # A glob such as *.zip counts as naming each archive.
            yield file


def _matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    """A pattern that matches a folder also matches everything under it."""
    if not patterns:
        return True
    if not names:
        return False
    if patterns[0] == "**":
        return any(_matches(names[skip:], patterns[1:]) for skip in range(len(names)))
    return fnmatchcase(names[0], patterns[0]) and _matches(names[1:], patterns[1:])


def split_into_chunks(files: Iterable[StoredFile]) -> Iterator[list[StoredFile]]:
    """Boundaries depend on a hash of the file name, so adding a file changes only one chunk.

    Chunks get larger along the listing. A small job therefore has enough chunks to share among
    workers, and a large job does not have too many.
    """
    chunk = []
    chunk_bytes = 0
    files_done = 0
    target_files = _FIRST_TARGET_FILES
    for file in files:
        chunk.append(file)
        chunk_bytes += file.size
        name_hash = zlib.crc32(ascii(file.name or file.location).encode())
        is_boundary = name_hash % target_files == 0 and len(chunk) >= _MIN_CHUNK_FILES
        is_full = len(chunk) >= 4 * target_files or chunk_bytes > _MAX_CHUNK_BYTES
        if is_boundary or is_full:
            yield chunk
            files_done += len(chunk)
            chunk = []
            chunk_bytes = 0
            if files_done > 32 * target_files and target_files < _MAX_TARGET_FILES:
                target_files *= 2
    if chunk:
        yield chunk


def file_fields(file: StoredFile) -> tuple[str, str, int, str, int]:
    """What is stored of a listed file, in the order of `StoredFile`'s arguments."""
    return file.name, file.location, file.size, file.stamp, file.offset


def pack_chunk(chunk: list[StoredFile]) -> bytes:
    # Version 2 of marshal's format has no back-references, so equal chunks give equal bytes.
    return marshal.dumps(list(map(file_fields, chunk)), 2)


def unpack_chunk(packed: bytes) -> list[StoredFile]:
    return [StoredFile(*fields) for fields in marshal.loads(packed)]


def digest_chunk(packed: bytes) -> str:
    return hashlib.sha256(packed).hexdigest()[:24]
