"""Turning a label file's rows into entries, by finding the image that each row names."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._datasets.manifest import Entry
from pixkiln.tasks._datasets.reasons import Reason, ReasonKind
from pixkiln.tasks._datasets.sources import contents
from pixkiln.tasks._datasets.sources.image_search import ImageSearch
from pixkiln.tasks._datasets.sources.names import split_in, splits_in_paths
from pixkiln.tasks._datasets.sources.records import LabelFile, Labels, Row
from pixkiln.tasks._datasets.sources.tables.delimited import QUOTE_REMEDY
from pixkiln.tasks._datasets.sources.tree import FileTree
from pixkiln.tasks._storage import archives
from pixkiln.tasks._storage.base import RefusedError, StoredFile
from pixkiln.tasks._storage.paths import is_s3, local_path
from pixkiln.tasks._storage.store import walk_files
from pixkiln.tasks._system.text import format_list

_SAMPLE_ROWS = 50
_SEARCH_DEPTH = 2
"""How many levels below its former folder an image is looked for. That folder may be a home."""


@dataclass
class ImageLocator:
    tree: FileTree
    """The dataset's files, or those in and below a table's folder."""
    image_folder: str | None
    earlier: Sequence[StoredFile] = ()
    """The images of the dataset that this one is joined to, which its rows may also name."""
    is_bare_table: bool = False
    """Whether the user gave only a table, so that the files around it may be unrelated."""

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
            entries = [self._search_for(row, table_split) for row in rows]
            if required and not any(row.digest for row in rows):
                _check_found(source, rows, entries)
        self._follow_contents(source, rows, entries, folder)
        if labels.is_snapshot:
            _skip_newer_files(source, rows, entries)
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
        self, source: LabelFile, rows: Sequence[Row], entries: Sequence[Entry], folder: str
    ) -> None:
        """Give each row that has a hash the file with that content, or else no file at all."""
        pairs = [(r, e) for r, e in zip(rows, entries, strict=True) if r.digest and r.may_be_used]
        if not pairs:
            return
        digests = contents.digests_of([entry.file for _, entry in pairs], source.limits)
        lost = [
            pair for pair, digest in zip(pairs, digests, strict=True) if digest != pair[0].digest
        ]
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
                entry.skip(Reason(kind))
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

    def _search_for(self, row: Row, table_split: str) -> Entry:
        path = _join("", row.path)
        matches = self._search.find(path, table_split)
        if len(matches) > 1 and row.split:
            matches = self._search.find(path, row.split) or matches
        if self.earlier and (self.is_bare_table or not matches):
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


def _skip_newer_files(source: LabelFile, rows: Sequence[Row], entries: Sequence[Entry]) -> None:
    """Without a hash, only a file's time can show that it is not the one that was listed."""
    pairs = zip(rows, entries, strict=True)
    unhashed = [entry for row, entry in pairs if not row.digest and row.may_be_used]
    changes = contents.changed_after(source.file, [entry.file for entry in unhashed])
    for entry in compress(unhashed, changes):
        entry.skip(Reason(ReasonKind.NEWER_THAN_TABLE))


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
