"""The names of a zip file's members, which older programs write in the system's own encoding."""

import posixpath
import re
import struct
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from pixkiln.model_zoo._errors import InputError

VERSION = 2
"""Increase this whenever the same zip file would give other names, which are cached."""
_UTF8_FLAG = 0x800
_UNICODE_PATH_FIELD = 0x7075
_DEFAULT_ENCODING = "cp437"
# In Japanese and Chinese encodings, this byte can be the second half of a character.
_BACKSLASH_AFTER_ASCII = re.compile(r"(?<![^\x00-\x7f])\\")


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
