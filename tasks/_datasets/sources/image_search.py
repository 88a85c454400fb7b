"""Finding the image that a table names by a bare id, or by its path on another machine."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import takewhile
from urllib.parse import unquote

from pixkiln.tasks._datasets.filters import has_image_suffix, is_system_file
from pixkiln.tasks._datasets.sources.names import split_in
from pixkiln.tasks._storage.base import StoredFile

_WHOLE_NUMBER = re.compile(r"(\d+)(\.0+)?")
_UPLOAD_PREFIX = re.compile(r"(^/data/upload/\d+/|(?<=/))[0-9a-f]{8}-(?=[^/]+$)")
"""Label Studio puts its project's folder and a random prefix before a file's name."""


class ImageSearch:
    """An index of images by their file names, with and without the suffix."""

    def __init__(self, files: Iterable[StoredFile]) -> None:
        self._by_name: dict[str, list[StoredFile]] = defaultdict(list)
        self._by_number: dict[str, list[StoredFile]] = defaultdict(list)
        self._by_name_and_folder: dict[str, dict[str, list[StoredFile]]] = {}
        self._folder_names = set()
        self._split_in = cache(split_in)
        for file in files:
            if is_system_file(file.name) or has_image_suffix(file.name) is False:
                continue
            *folders, name = _parts(file.name)
            self._folder_names.update(folders)
            stem = posixpath.splitext(name)[0]
            for key in {name, stem}:
                self._by_name[key].append(file)
            if stem.startswith("0") and stem.isdecimal():
                self._by_number[stem.lstrip("0")].append(file)

    def find(self, path: str, split: str) -> list[StoredFile]:
        """The files that match best. `split` is that of the row or its table, and may be empty."""
        return (
            self._find(_parts(path), split)
            or self._find(_parts(unquote(path)), split)
            or self._find(_parts(_UPLOAD_PREFIX.sub("", unquote(path))), split)
        )

    def _find(self, parts: list[str], split: str) -> list[StoredFile]:
        *folders, name = parts
        matches = self._by_name.get(name, [])
        number = None if matches else _WHOLE_NUMBER.fullmatch(name)
        if number:  # A spreadsheet turns the id 007 into 7, and pandas may turn it into 7.0.
            matches = self._by_name.get(number[1]) or self._by_number.get(number[1].lstrip("0"), [])
        # Otherwise a missing cat/1.png would be taken for dog/1.png.
        if folders and folders[-1] in self._folder_names:
            matches = self._in_folder(name, matches, folders[-1])
            shared = [_shared_folders(folders, file) for file in matches]
            most = max([1, *shared])
            return [file for file, count in zip(matches, shared, strict=True) if count == most]
        if not split:
            return matches
        splits = [self._split_in(posixpath.dirname(file.name)) for file in matches]
        # Validation images often lie among the training images, but test images have their own ids.
        allowed = [split] if split in splits else ["", "train" if split == "val" else ""]
        return [file for file, found in zip(matches, splits, strict=True) if found in allowed]

    def _in_folder(self, name: str, matches: list[StoredFile], folder: str) -> list[StoredFile]:
        """Each class may have its own 1.png, so those are sorted by folder only once."""
        if len(matches) < 2:
            return matches
        if name not in self._by_name_and_folder:
            by_folder = self._by_name_and_folder[name] = defaultdict(list)
            for file in matches:
                by_folder[_parts(posixpath.dirname(file.name))[-1]].append(file)
        return self._by_name_and_folder[name][folder]


def _parts(path: str) -> list[str]:
    return unicodedata.normalize("NFC", path).split("/")


def _shared_folders(folders: list[str], file: StoredFile) -> int:
    """How many of the innermost folders the two paths have in common."""
    pairs = zip(reversed(folders), reversed(_parts(file.name)[:-1]), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
