"""Reading one source: find where its labels are, and give them to that format's reader."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._config.parameters import DatasetSelection
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets.filters import GlobFilter, is_system_file
from pixkiln.tasks._datasets.manifest import Entry, used
from pixkiln.tasks._datasets.reasons import NOT_IN_TABLE, ReasonKind
from pixkiln.tasks._datasets.sources import folders, label_files, parquet, shards
from pixkiln.tasks._datasets.sources.fetch import Source
from pixkiln.tasks._datasets.sources.formats import read_labels, suffix_of
from pixkiln.tasks._datasets.sources.label_files import Candidate
from pixkiln.tasks._datasets.sources.locating import ImageLocator
from pixkiln.tasks._datasets.sources.names import splits_among, splits_of_paths
from pixkiln.tasks._datasets.sources.records import Findings, LabelFile, Listing
from pixkiln.tasks._datasets.sources.tree import FileTree
from pixkiln.tasks._storage import archives, zip_names
from pixkiln.tasks._storage.base import StoredFile
from pixkiln.tasks._storage.store import describe_file, list_files
from pixkiln.tasks._system.text import ENCODING_REMEDY, format_list

_MAX_STRAY_TABLE_BYTES = 2**25
"""Beside class folders, a table is read only to warn that it is unused, which must be quick."""


@dataclass(frozen=True)
class SourceReader:
    source: Source
    params: DatasetSelection
    limits: Limits
    earlier: Sequence[StoredFile] = ()
    """The images of the dataset that this source is joined to."""
    multi_label_classes: frozenset[str] = frozenset()
    """The classes of that dataset, if it is multi-label."""

    def read(self) -> Listing:
        """An entry for each file, sorted by name. No image is decoded."""
        if self.source.kind == "file":
            listing = self._read_file()
        elif self.source.kind == "folder":
            location = self.source.location
            listing = self._read_tree(FileTree(location, list_files(location)))
        else:
            findings = Findings()
            listing = self._read_tree(FileTree(None, self._list_archive(findings)))
            listing.findings.add(findings)
        if self.params.label_from:
            folders.label_by_pattern(listing.entries, self.params.label_from)
        listing.entries.sort(key=lambda entry: entry.file.name)
        return listing

    def _read_file(self) -> Listing:
        folder, name = posixpath.split(self.source.location)
        file = describe_file(self.source.location, self.source.file_name or name)
        table = self._label_file(file, self.source.title)
        locator = self._locator(FileTree(folder))
        if suffix_of(file.name) == ".parquet" and parquet.image_column(table):
            return shards.read_shards([table], locator)
        labels = read_labels(table)
        entries = locator.entries(table, labels)
        if not self.earlier:
            _warn_of_unused_split_folders(entries, table.findings)
        return Listing(
            format=labels.format,
            entries=entries,
            findings=table.findings,
            has_negatives=labels.has_negatives,
        )

    def _list_archive(self, findings: Findings) -> list[StoredFile]:
        files = archives.list_unpacked(Path(self.source.location))
        if self.source.archive is None or all(file.name.isascii() for file in files):
            return files
        encoding = self.params.encoding
        renamed = zip_names.legacy_names(self.source.archive, self.source.title, encoding)
        if renamed and not encoding:
            findings.warnings.append(
                f"The names in {self.source.title} are not Unicode, and were read as cp437, as in "
                f'"{next(iter(renamed))}". {ENCODING_REMEDY}'
            )
        return [replace(file, name=renamed.get(file.name, file.name)) for file in files]

    def _read_tree(self, tree: FileTree) -> Listing:
        entries = folders.list_entries(tree.files())
        images = used(entries)
        if self.params.label_from and images:
            folders.assign_split_folders(images)
            return Listing(format="labels in paths", entries=entries)
        tables = self._label_files(label_files.possible_label_files(entries))
        by_folders = folders.label_by_folders(entries)
        _warn_of_dangling_links(by_folders)
        classes = {entry.label for entry in used(images)}
        params = self.params
        names_columns = params.label_column or params.path_column or params.image_folder
        if len(classes) > 1 and len(splits_among(classes)) < 2 and not names_columns:
            return self._prefer_folders(tree, by_folders, images, tables)

        parquet_files = self._label_files(_parquet_files(entries))
        image_shards = [table for table in parquet_files if parquet.image_column(table)]
        if image_shards:
            return shards.read_shards(image_shards, self._locator(tree))
        candidates, errors = label_files.read_candidates(tables)
        if classes and not by_folders.findings.errors and not names_columns:
            candidates = [item for item in candidates if not item.labels.is_own_output]
        if candidates:
            return self._read_candidates(tree, entries, images, candidates, errors)
        likeliest = next(iter(label_files.damaged(errors) or errors.values()), None)
        if likeliest and (names_columns or not classes or by_folders.findings.errors):
            raise likeliest
        if names_columns:
            raise InputError(
                f"{self.source.title} has no label table, so path_column, label_column and "
                "image_folder do not apply."
            )
        if likeliest:
            by_folders.findings.warnings.append(str(likeliest))
        return by_folders

    def _prefer_folders(
        self,
        tree: FileTree,
        by_folders: Listing,
        images: list[Entry],
        tables: list[LabelFile],
    ) -> Listing:
        """Class folders give the labels, unless a tool's own label file lies among them."""
        readable = [
            table
            for table in tables
            if label_files.is_export_file(table.file) or table.file.size <= _MAX_STRAY_TABLE_BYTES
        ]
        candidates, errors = label_files.read_candidates(readable)
        own_outputs = {item.name for item in candidates if item.labels.is_own_output}
        candidates = [item for item in candidates if item.name not in own_outputs]
        exports = [item for item in candidates if label_files.is_export_file(item.source.file)]
        if any(not item.labels.is_inferred for item in exports):
            return self._read_candidates(tree, by_folders.entries, images, exports, errors)
        by_folders.findings.errors += map(str, label_files.damaged_exports(errors))
        likely = {table.file.name for table in tables if label_files.may_hold_labels(table.file)}
        unused = sorted((likely - own_outputs) | {item.name for item in candidates})
        if unused:
            by_folders.findings.warnings.append(
                f"The labels come from the folder names, and {format_list(unused)} was not used. "
                "To take the labels from a table, name its column with --label-column."
            )
        return by_folders

    def _read_candidates(
        self,
        tree: FileTree,
        entries: list[Entry],
        images: list[Entry],
        candidates: list[Candidate],
        errors: dict[str, PixkilnError],
    ) -> Listing:
        chosen = label_files.choose(candidates)
        first, _ = chosen[0]
        is_metadata = label_files.is_metadata_file(first.source.file)
        kind = "Hugging Face image folder" if is_metadata else first.labels.format
        listing = Listing(format=kind, entries=[])
        listing.findings.errors += map(str, label_files.damaged(errors, like=first.name))
        locator = self._locator(tree)
        for (table, labels), split in chosen:
            rows = label_files.without_blank_answers(labels) if split else labels
            listing.entries += locator.entries(table, rows, split)
            listing.findings.add(table.findings)
            listing.has_negatives |= labels.has_negatives
        without_split = [item.name for item, split in chosen if not split]
        if 0 < len(without_split) < len(chosen):
            listing.findings.warnings.append(
                f"These are not named after a split, so their images count as training images: "
                f"{format_list(without_split)}. To hold a folder out, name it val or test."
            )
        if not any(entry.split for entry in listing.entries):
            folders.assign_split_folders([entry for entry in listing.entries if entry.file.stamp])

        unread = {item.name for item in candidates if not item.labels.is_own_output}
        unread -= {item.name for item, _ in chosen}
        if unread:
            listing.findings.warnings.append(
                f"These may also hold labels, and were not read: {format_list(sorted(unread))}."
            )
        for entry in images:
            entry.labels = ()
            entry.split = ""
            entry.ignore(NOT_IN_TABLE)
        named = {entry.file.name for entry in listing.entries}
        listing.entries += [entry for entry in entries if entry.file.name not in named]
        return listing

    def _label_files(self, files: Sequence[StoredFile]) -> list[LabelFile]:
        globs = GlobFilter(None, self.params.exclude)
        wanted = [file for file in files if not globs.why_rejected(file.name)]
        return [self._label_file(file, file.name) for file in wanted]

    def _label_file(self, file: StoredFile, title: str) -> LabelFile:
        return LabelFile(file, title, self.params, self.limits, self.multi_label_classes)

    def _locator(self, tree: FileTree) -> ImageLocator:
        is_bare_table = self.source.kind == "file"
        return ImageLocator(tree, self.params.image_folder, self.earlier, is_bare_table)


def _parquet_files(entries: Sequence[Entry]) -> list[StoredFile]:
    files = (entry.file for entry in entries if entry.cause)
    return [f for f in files if suffix_of(f.name) == ".parquet" and not is_system_file(f.name)]


def _warn_of_unused_split_folders(entries: Sequence[Entry], findings: Findings) -> None:
    """Release 0.1 split such a table by hash, and an image must keep its split."""
    if any(entry.split for entry in entries):
        return
    splits = splits_of_paths({posixpath.dirname(entry.file.name) for entry in entries})
    if len(set(splits.values())) > 1:
        findings.warnings.append(
            "The images lie in folders that are named after splits, but the table has no split "
            "column, so pixkiln makes its own splits. To keep yours, add that column, or give the "
            "table's folder as the dataset."
        )


def _warn_of_dangling_links(listing: Listing) -> None:
    """A link to a folder on a disk that is not mounted would silently take a class away."""
    names = [
        entry.file.name
        for entry in listing.entries
        if not entry.file.stamp and entry.cause and entry.cause.kind is ReasonKind.NOT_AN_IMAGE
    ]
    if names:
        listing.findings.warnings.append(
            "These symbolic links are broken, so a class or a split may be missing: "
            f"{format_list(names)}."
        )
