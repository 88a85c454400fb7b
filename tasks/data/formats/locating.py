"""Turning a label file's rows into entries, by finding the image that each row names."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from urllib.parse import unquote

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.filters import has_image_suffix, is_system_file
from pixkiln.tasks.data.formats import contents, unhashed
from pixkiln.tasks.data.formats.delimited import QUOTE_REMEDY
from pixkiln.tasks.data.formats.records import (
    LabelFile,
    Labels,
    Origin,
    Row,
    split_in,
    splits_in_paths,
)
from pixkiln.tasks.data.manifest import Entry, Reason, ReasonKind
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.storage import archives
from pixkiln.tasks.storage.base import RefusedError, StoredFile, is_s3, local_path
from pixkiln.tasks.storage.store import find_file, list_files, walk_files

_S3_THREADS = 32

_WHOLE_NUMBER = re.compile(r"(\d+)(\.0+)?")
_UPLOAD = re.compile(r"(?P<folder>upload/\d+)?/[0-9a-f]{8}-(?P<name>[^/]+)$")
"""Label Studio puts its project's folder and a random prefix before a file's name."""
_MAX_UPLOAD_PATH = 100
_UPLOAD_ENDING = re.compile(r"_[0-9A-Za-z]{7}(\.\w+)$")
"""Django cuts a longer path short, and adds this."""

_SAMPLE_ROWS = 50
_SEARCH_DEPTH = 2
"""How many levels below its former folder an image is looked for. That folder may be a home."""


class FileTree:
    """A folder is listed only when all of its files are asked for."""

    def __init__(self, root: str | None, files: Sequence[StoredFile] | None = None) -> None:
        """`root` is None for an archive, whose paths can never name a file on the worker."""
        self._root = root
        self._by_name = None if files is None else {file.name: file for file in files}

    def files(self) -> list[StoredFile]:
        """Every file, sorted by name."""
        if self._by_name is None:
            self._by_name = {file.name: file for file in list_files(self._root or "")}
        return list(self._by_name.values())

    def get_all(self, paths: Sequence[str]) -> list[StoredFile]:
        """The file at each path. The stamp of a missing file is empty."""
        if is_s3(self._root or "") or any(map(is_s3, paths)):
            with ThreadPoolExecutor(_S3_THREADS) as pool:
                return list(pool.map(self.get, paths))
        return [self.get(path) for path in paths]

    def get(self, path: str) -> StoredFile:
        """The file's accents may be in another Unicode form than the path's."""
        file = self._describe(path, path)
        for form in ("NFC", "NFD"):
            if not file.stamp and not path.isascii():
                file = self._describe(unicodedata.normalize(form, path), path)
        return file

    def _describe(self, path: str, name: str) -> StoredFile:
        if is_s3(path):
            return find_file(path, name)
        if self._by_name is not None:
            path = posixpath.normpath(path)
            if path in self._by_name:
                return self._by_name[path]
        if self._root is None:
            return StoredFile(name, "", 0, "")
        if is_s3(self._root):  # A table in a bucket can never name a file on the worker.
            location = "s3://" + posixpath.normpath(f"{self._root.removeprefix('s3://')}/{path}")
        else:
            location = os.path.normpath(posixpath.join(self._root, path))
        if self._by_name is not None and not path.startswith(("/", "../")):
            return StoredFile(name, location, 0, "")  # The listing would have had it.
        return find_file(location, name)


class ImageSearch:
    """An index of images by their file names, with and without the suffix."""

    def __init__(self, files: Iterable[StoredFile]) -> None:
        self._by_name: dict[str, list[StoredFile]] = defaultdict(list)
        self._by_number: dict[str, list[StoredFile]] = defaultdict(list)
        self._by_folder: dict[tuple[str, ...], dict[str, list[StoredFile]]] = {}
        self._images: list[StoredFile] = []
        self._folder_names = set()
        self._split_in = cache(split_in)
        for file in files:
            if is_system_file(file.name) or has_image_suffix(file.name) is False:
                continue
            *folders, name = _parts(file.name)
            self._images.append(file)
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
            or self._find_upload(unquote(path), split)
        )

    def _find_upload(self, path: str, split: str) -> list[StoredFile]:
        """Several files can have the same name once they are uploaded. All of them match."""
        upload = _UPLOAD.search(path)
        if not upload:
            return []
        if not upload["folder"]:
            return self._find([*_parts(path[: upload.start()]), *_parts(upload["name"])], split)
        matches = self._by_upload_name.get(upload["name"], [])
        ending = _UPLOAD_ENDING.search(upload["name"])
        if not matches and ending and len(upload[0]) == _MAX_UPLOAD_PATH:
            start = upload["name"][: ending.start()]
            names = (name for name in self._by_upload_name if name.startswith(start))
            matches = [f for n in names if n.endswith(ending[1]) for f in self._by_upload_name[n]]
        return self._in_split(matches, split)

    @cached_property
    def _by_upload_name(self) -> dict[str, list[StoredFile]]:
        """As Django stores a name. It drops the accents of a name in the form that macOS uses."""
        by_name = defaultdict(list)
        for file in self._images:
            name = posixpath.basename(file.name).strip().replace(" ", "_")
            forms = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
            for stored in {re.sub(r"[^-\w.]", "", form) for form in forms}:
                by_name[stored].append(file)
        return by_name

    def _find(self, parts: list[str], split: str) -> list[StoredFile]:
        *folders, name = parts
        matches = self._by_name.get(name, [])
        number = None if matches else _WHOLE_NUMBER.fullmatch(name)
        if number:  # A spreadsheet turns the id 007 into 7, and pandas may turn it into 7.0.
            matches = self._by_name.get(number[1]) or self._by_number.get(number[1].lstrip("0"), [])
        # Otherwise a missing cat/1.png would be taken for dog/1.png.
        if folders and folders[-1] in self._folder_names:
            return self._in_most_folders(parts, matches)
        return self._in_split(matches, split)

    def _in_split(self, matches: list[StoredFile], split: str) -> list[StoredFile]:
        if not split:
            return matches
        splits = [self._split_in(posixpath.dirname(file.name)) for file in matches]
        # Validation images often lie among the training images, but test images have their own ids.
        allowed = [split] if split in splits else ["", "train" if split == "val" else ""]
        return [file for file, found in zip(matches, splits, strict=True) if found in allowed]

    def _in_most_folders(self, parts: list[str], matches: list[StoredFile]) -> list[StoredFile]:
        """The matches that share the most of the path's innermost folders, and at least one.

        Each patient may have a study1/view1.png, so such files are sorted by folder only once.
        """
        shared: list[StoredFile] = []
        for depth in range(2, len(parts) + 1):
            ending = tuple(parts[1 - depth :])
            by_folder = self._by_folder.get(ending)
            if by_folder is None:
                by_folder = defaultdict(list)
                for file in matches:
                    by_folder["".join(_parts(file.name)[-depth : 1 - depth])].append(file)
                if len(matches) > 1:
                    self._by_folder[ending] = by_folder
            matches = by_folder.get(parts[-depth], [])
            shared = matches or shared
            if len(matches) < 2:
                break
        return shared


def _parts(path: str) -> list[str]:
    return unicodedata.normalize("NFC", path).split("/")


@dataclass
class ImageLocator:
    tree: FileTree
    """The dataset's files, or those in and below a table's folder."""
    image_folder: str | None
    earlier: Sequence[StoredFile] = ()
    """The images of the dataset that this one is joined to, which its rows may also name."""
    is_bare_table: bool = False
    """Whether the user gave only a table, so that the files around it may be unrelated."""
    searches_earlier: bool = True
    """If not, a row finds an earlier image only by its whole name or by its hash."""

    def __post_init__(self) -> None:
        folder = self.image_folder or ""
        if is_s3(folder) or folder.startswith(("/", "~")):
            self.tree = FileTree(folder if is_s3(folder) else str(local_path(folder)))
            self.image_folder = "."

    def entries(
        self, source: LabelFile, labels: Labels, split: str = "", *, required: bool = True
    ) -> list[Entry]:
        """An entry for each row. `split` is for the rows that name none.

        If `required`, it is an error that none of the images can be found.
        """
        folder = self.image_folder or posixpath.join(
            posixpath.dirname(source.file.name), labels.image_folder
        )
        self._check_quotes(source, labels, folder)
        rows = labels.rows
        # If any path is right as it stands, a file that is not there is missing, and no other file
        # of that name may take its place.
        sample = rows[:: max(1, len(rows) // _SAMPLE_ROWS)]
        if any(file.stamp or file.refusal for file in self._look_up(sample, folder)):
            entries = [Entry(file) for file in self._look_up(rows, folder)]
        else:
            table_split = split or split_in(posixpath.splitext(source.file.name)[0])
            usual = f"{posixpath.normpath(folder)}/" if labels.image_folder else ""
            entries = [self._search_for(row, table_split, usual) for row in rows]
            if required and not any(row.digest for row in rows):
                _check_found(source, rows, entries)
        self._follow_contents(source, labels, entries, folder)
        if labels.origin is not Origin.USER:
            unhashed.skip_changed_files(source, labels.origin, rows, entries)
        for entry, row in zip(entries, rows, strict=True):
            entry.labels = row.labels
            entry.split = labels.split_of(row, split)
            entry.group = row.group
            if row.problem and not (entry.cause and row.problem.allows_negative):
                entry.leave_out(row.problem)
        if labels.is_train_implied:
            _keep_test_folder(entries)
        return entries

    def _follow_contents(
        self, source: LabelFile, labels: Labels, entries: Sequence[Entry], folder: str
    ) -> None:
        """Give each row that has a hash the file with that content, or else no file at all."""
        pairs = [(r, e) for r, e in zip(labels.rows, entries, strict=True) if r.may_be_used]
        damaged = [(row.bad_hash, entry) for row, entry in pairs if row.bad_hash]
        pairs = [(row, entry) for row, entry in pairs if row.digest]
        if not pairs and not damaged:
            return
        contents.keep_copies(row.copy for row, _ in pairs if row.copy)
        digests = contents.digests_of([entry.file for _, entry in pairs], source.limits)
        lost = [
            pair for pair, digest in zip(pairs, digests, strict=True) if digest != pair[0].digest
        ]
        may_be_foreign = labels.origin in (Origin.USER, Origin.LABEL_STUDIO)
        exist = [bool(entry.file.stamp) for _, entry in (*pairs, *damaged)]
        if may_be_foreign and len(lost) == len(pairs) and sum(exist) * 2 > len(exist):
            source.findings.notes.append(
                f"The sha256 column of {source.title} matches none of its files, and was ignored."
            )
            return
        for reason, entry in damaged:
            entry.skip(reason)
        unreadable = {
            id(entry) for (_, entry), digest in zip(pairs, digests, strict=True) if not digest
        }
        wanted = {row.digest for row, _ in lost}
        # The copies come first and alone, so that no folder is listed while they are all there.
        copies = self._look_up([Row(row.copy, ()) for row, _ in lost if row.copy], folder)
        found = contents.find_by_content(wanted, copies, source.limits)
        places = self._within_reach([row for row, _ in lost], folder)
        found |= contents.find_by_content(wanted - found.keys(), places, source.limits)
        for row, entry in lost:
            if row.digest in found:
                entry.file = found[row.digest]
                entry.use()
            elif entry.file.refusal or (entry.file.stamp and id(entry) in unreadable):
                continue  # Decoding it fails too, and says why.
            else:
                kind = (
                    ReasonKind.CONTENT_CHANGED if entry.file.stamp else ReasonKind.CONTENT_MISSING
                )
                entry.file = StoredFile(entry.file.name, "", 0, "")
                entry.skip(Reason(kind, {"digest": row.digest}))
        moved = [(row, entry) for row, entry in lost if row.digest in found]
        if moved:
            row, entry = moved[0]
            source.findings.notes.append(
                f'Found {len(moved):,} image(s) by their sha256, such as "{row.path}" at '
                f"{entry.file.name}."
            )

    def _within_reach(self, rows: Sequence[Row], folder: str) -> Iterator[StoredFile]:
        """The earlier images, the files near where these rows say, and the table's whole tree."""
        yield from self.earlier
        former = self._look_up(rows, folder)
        on_disk = (file for file in former if file.location and not archives.is_packed(file))
        folders = {posixpath.dirname(f.location): posixpath.dirname(f.name) for f in on_disk}
        for location, name in sorted(folders.items()):
            # The folder may be gone too, and a bucket may allow reading but not listing.
            with suppress(InputError, RefusedError):
                for file in walk_files(location, lambda path: path.count("/") < _SEARCH_DEPTH):
                    file.name = posixpath.join(name, file.name)
                    yield file
        with suppress(InputError, RefusedError):
            yield from self.tree.files()

    def _look_up(self, rows: Sequence[Row], folder: str) -> list[StoredFile]:
        files = self.tree.get_all([_join(folder, row.path) for row in rows])
        return [
            file if file.stamp else self._earlier_by_name.get(file.name, file) for file in files
        ]

    def _search_for(self, row: Row, table_split: str, usual_folder: str) -> Entry:
        """`usual_folder` is where the format keeps this file's images, if it has such a place."""
        path = _join("", row.path)
        matches = self._search.find(path, table_split)
        if usual_folder and len(matches) > 1:
            matches = [file for file in matches if file.name.startswith(usual_folder)] or matches
        if len(matches) > 1 and row.split:
            matches = self._search.find(path, row.split) or matches
        if self.earlier and self.searches_earlier and (self.is_bare_table or not matches):
            matches = _either(matches, self._earlier_search.find(path, ""))
        if len(matches) == 1:
            return Entry(matches[0])
        entry = Entry(StoredFile(path, "", 0, ""))
        if matches:
            names = format_list((file.name for file in matches), 3)
            entry.skip(Reason(ReasonKind.SEVERAL_FILES, {"names": names}))
        return entry

    def _check_quotes(self, source: LabelFile, labels: Labels, folder: str) -> None:
        """A note may span lines. But if one of them names an image, stray quotes enclose rows."""
        paths = labels.enclosed_paths
        if not paths:
            return
        is_direct = any(file.stamp for file in self._look_up(labels.rows[:_SAMPLE_ROWS], folder))
        for path, line in paths.items():
            if self.tree.get(_join(folder, path)).stamp or (
                not is_direct and self._search.find(_join("", path), "")
            ):
                raise InputError(
                    f"{source.title}, line {line} opens a quote that is not closed before the row "
                    f"of {path}. {QUOTE_REMEDY}"
                )

    @cached_property
    def _search(self) -> ImageSearch:
        folder = posixpath.normpath(self.image_folder or ".")
        prefix = "" if folder == "." else f"{folder}/"
        return ImageSearch(file for file in self.tree.files() if file.name.startswith(prefix))

    @cached_property
    def _earlier_search(self) -> ImageSearch:
        return ImageSearch(self.earlier)

    @cached_property
    def _earlier_by_name(self) -> dict[str, StoredFile]:
        """Of files with one name, the first. An archive's member has no other path, so it leads."""
        by_name: dict[str, StoredFile] = {}
        for file in sorted(self.earlier, key=lambda file: not archives.is_packed(file)):
            by_name.setdefault(file.name, file)
        return by_name


def _join(folder: str, path: str) -> str:
    name = path.replace("\\", "/").removeprefix("./")
    return name if is_s3(name) or folder in ("", ".") else posixpath.join(folder, name)


def _either(nearby: list[StoredFile], earlier: list[StoredFile]) -> list[StoredFile]:
    """A correction names an earlier image, which may also be nearby. Any other match is a rival."""
    if len(earlier) == 1 and any(file.size == earlier[0].size for file in nearby):
        return earlier
    return earlier + nearby


def _keep_test_folder(entries: Sequence[Entry]) -> None:
    """A column such as is_valid cannot name test images, unless it divides that folder too."""
    folders = {posixpath.dirname(entry.file.name) for entry in entries}
    tests = {folder for folder, split in splits_in_paths(folders).items() if split == "test"}
    inside = [entry for entry in entries if posixpath.dirname(entry.file.name) in tests]
    if all(entry.split == "train" for entry in inside):
        for entry in inside:
            entry.split = "test"


def _check_found(source: LabelFile, rows: Sequence[Row], entries: Sequence[Entry]) -> None:
    """Say where the images were found, or fail if none was."""
    pairs = [(row, entry) for row, entry in zip(rows, entries, strict=True) if row.path]
    for row, entry in pairs:
        if entry.file.stamp:
            source.findings.notes.append(
                f'Found its images by name, such as "{row.path}" at {entry.file.name}.'
            )
            return
    if pairs:
        row, entry = pairs[0]
        detail = f": it {entry.reason}" if entry.cause else ""
        raise InputError(
            f'Found none of the images in {source.title}, such as "{row.path}"{detail}. Give their '
            "folder with --image-folder, or another column with --path-column, or write full paths."
        )
