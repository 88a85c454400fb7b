"""The files that sources name, as one stream in a stable order."""

import heapq
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice, takewhile
from pathlib import Path

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._storage.archives import Member, is_archive, read_archive
from pixkiln.tasks._storage.base import StoredFile
from pixkiln.tasks._storage.paths import is_s3, local_path
from pixkiln.tasks._storage.store import describe_file, walk_files

# In this package, a file that the user named has no `name`, so that it is never ignored. An
# archive's member has the archive as its `location`, and its number from 1 as its `offset`.
_WILDCARD = re.compile(r"[*?\[]")


def path_of(file: StoredFile) -> str:
    return f"{file.location}/{file.name}" if file.offset else file.location


def open_sources(sources: Iterable[str]) -> list[Iterator[StoredFile]]:
    """A source that does not exist fails here, before any file is listed."""
    return [_open(source if is_s3(source) else str(local_path(source))) for source in sources]


def stream_files(sources: Iterable[str], limits: Limits) -> Iterator[StoredFile]:
    """By path, each file once. An archive's members come in the archive's own order."""
    last = None
    for file in heapq.merge(*open_sources(sources), key=lambda file: (file.location, file.name)):
        if file.location != last:
            last = file.location
            if file.name or not is_archive(last):
                yield file
                continue
            for number, member in enumerate(read_archive(last, last, limits, lean=True), 1):
                size = len(member.content or b"")
                yield StoredFile(member.name, last, size, _stamp(member), number)


def _stamp(member: Member) -> str:
    return "" if member.content is None else f"{zlib.crc32(member.content):08x}"


def _open(source: str) -> Iterator[StoredFile]:
    if (file := describe_file(source, "")).stamp:
        return iter([file])
    if next(walk_files(source), None) if is_s3(source) else Path(source).is_dir():
        return walk_files(source)
    names = source.rstrip("/").split("/")
    fixed = list(takewhile(lambda name: not _WILDCARD.search(name), names))
    base, patterns = "/".join(fixed) or "/", names[len(fixed) :]
    if patterns and (is_s3(base) or Path(base).is_dir()) and next(_glob(base, patterns), None):
        return _glob(base, patterns)
    fault = "matches nothing" if patterns else "is empty" if is_s3(source) else "does not exist"
    raise InputError(f"{source} {fault}.")


def _glob(base: str, patterns: list[str]) -> Iterator[StoredFile]:
    leading = list(takewhile(lambda pattern: pattern != "**", patterns))
    for file in walk_files(base, lambda name: all(map(fnmatchcase, name.split("/"), leading))):
        if _matches(file.name.split("/"), patterns):
            if is_archive(patterns[-1]):
                file.name = ""
            yield file


def _matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    """A pattern that matches a folder takes in all that lies under it."""
    if not patterns or not names:
        return not patterns
    if patterns[0] == "**":
        return any(_matches(names[skip:], patterns[1:]) for skip in range(len(names)))
    return fnmatchcase(names[0], patterns[0]) and _matches(names[1:], patterns[1:])


def member_reader(limits: Limits) -> Callable[[StoredFile], bytes | None]:
    """Reads members that are asked for in their order, with one pass over each archive."""
    members: Generator[Member, None, None] | None = None
    archive, passed = "", 0

    def read(file: StoredFile) -> bytes | None:
        nonlocal members, archive, passed
        if members is None or file.location != archive or file.offset <= passed:
            archive, passed = file.location, 0
            members = read_archive(archive, archive, limits, lean=True)
        member = next(islice(members, file.offset - passed - 1, None), None)
        passed = file.offset
        if not member or (member.name, _stamp(member)) != (file.name, file.stamp):
            raise PixkilnError(f"{archive} changed during the run. Run it again.")
        return member.content

    return read
