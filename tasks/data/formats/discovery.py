"""Reading one source: find where its labels are, and give them to that format's reader."""

import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.config.specs import DatasetSpec
from pixkiln.tasks.data.filters import GlobFilter, has_image_suffix, is_system_file
from pixkiln.tasks.data.formats import (
    datumaro,
    folders,
    label_files,
    parquet,
    patients,
    shards,
    webdataset,
)
from pixkiln.tasks.data.formats.fetch import Source
from pixkiln.tasks.data.formats.label_files import Candidate, read_labels, suffix_of
from pixkiln.tasks.data.formats.locating import FileTree, ImageLocator
from pixkiln.tasks.data.formats.records import (
    Findings,
    LabelFile,
    Listing,
    Origin,
    place_of,
    splits_among,
    splits_of_paths,
)
from pixkiln.tasks.data.formats.split_columns import NO_COLUMN
from pixkiln.tasks.data.manifest import NOT_IN_TABLE, Entry, ReasonKind, class_names, used
from pixkiln.tasks.runtime.text import ENCODING_REMEDY, format_list
from pixkiln.tasks.storage import archives
from pixkiln.tasks.storage.base import StoredFile
from pixkiln.tasks.storage.store import describe_file, list_files

_MAX_STRAY_TABLE_BYTES = 2**25
"""Beside class folders, a table is read only for its splits and as a check, which must be quick."""
_NOT_MEANT = (ReasonKind.SYSTEM_FILE, ReasonKind.NOT_AN_IMAGE, ReasonKind.NOT_IN_TABLE)
_MAX_IMAGES_BESIDE_SHARDS = 10
"""A dataset's description may have some."""
_BATCH_FOLDER = re.compile(r".*(part|batch|chunk|session|study|visit)[-_ ]?\d+", re.IGNORECASE)
_IMAGE_FOLDER = re.compile(r"data|imgs?|photos|.*images", re.IGNORECASE)
_ID = re.compile(r"\d")
_MIN_NUMBERED_FOLDERS = 20


@dataclass(frozen=True)
class SourceReader:
    source: Source
    spec: DatasetSpec
    limits: Limits
    earlier: Sequence[StoredFile] = ()
    """The images of the dataset that this source is joined to."""
    multi_label_classes: frozenset[str] = frozenset()
    """The classes of that dataset, if it is multi-label."""
    searches_earlier: bool = True
    """If not, a row finds an earlier image only by its whole name or by its hash."""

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
        if self.spec.label_from:
            folders.label_by_pattern(listing.entries, self.spec.label_from)
        if listing.format != folders.FORMAT:
            # A table's images are often all in one folder such as test/, and are then to be split.
            is_table_alone = self.source.kind == "file" and not self.earlier
            is_own_layout = not (listing.has_inner_paths or listing.has_copies)
            folders.assign_split_folders(
                [entry for entry in listing.entries if entry.file.stamp and _is_meant(entry)],
                listing.findings,
                one_is_enough=is_own_layout and not is_table_alone,
            )
            if not self.spec.group_by:
                images = [entry for entry in listing.entries if entry.file.stamp]
                patients.group_by_patient(list(filter(_is_meant, images)), listing.findings)
        listing.entries.sort(key=lambda entry: entry.file.name)
        return listing

    def _read_file(self) -> Listing:
        folder, name = posixpath.split(self.source.location)
        file = describe_file(self.source.location, self.source.file_name or name)
        tree = FileTree(folder)
        table = self._label_file(tree, file, self.source.title)
        locator = self._locator(tree)
        if suffix_of(file.name) in parquet.SUFFIXES and parquet.image_column(table):
            return shards.read_shards([table], locator)
        labels = read_labels(table)
        entries = locator.entries(table, labels)
        return Listing(
            format=labels.format,
            entries=entries,
            findings=table.findings,
            has_negatives=labels.has_negatives,
            has_copies=any(row.copy for row in labels.rows),
            origin=labels.origin,
            is_selected=labels.origin is Origin.TO_LABEL and any(row.digest for row in labels.rows),
        )

    def _list_archive(self, findings: Findings) -> list[StoredFile]:
        files = archives.list_unpacked(Path(self.source.location))
        if self.source.archive is None or all(file.name.isascii() for file in files):
            return files
        encoding = self.spec.encoding
        renamed = archives.legacy_names(self.source.archive, self.source.title, encoding)
        if renamed and not encoding:
            findings.warnings.append(
                f"The names in {self.source.title} are not Unicode, and were read as cp437, as in "
                f'"{next(iter(renamed))}". {ENCODING_REMEDY}'
            )
        return [replace(file, name=renamed.get(file.name, file.name)) for file in files]

    def _read_tree(self, tree: FileTree) -> Listing:
        entries = folders.list_entries(tree.files())
        images = used(entries)
        samples = self._read_samples(tree, entries)
        if samples:
            return samples
        tables = self._label_files(tree, label_files.possible_label_files(entries))
        if self.spec.label_from and images:
            listing = Listing(format="labels in paths", entries=entries)
            self._take_splits_from_tables(tree, listing, tables)
            return listing
        by_folders = folders.label_by_folders(entries)
        classes = {entry.label for entry in used(images)}
        spec = self.spec
        names_columns = spec.label_column or spec.path_column or spec.image_folder
        if len(classes) > 1 and len(splits_among(classes)) < 2 and not names_columns:
            self._check_links(by_folders)
            return self._prefer_folders(tree, by_folders, images, tables)

        files = [e.file for e in entries if e.cause and not has_image_suffix(e.file.name)]
        others = self._label_files(tree, files)
        datumaro.refuse_unread_formats(self.source.title, (other.file.name for other in others))
        parquet_files = filter(_may_be_shard, others)
        image_shards = [table for table in parquet_files if parquet.image_column(table)]
        if image_shards:
            return shards.read_shards(image_shards, self._locator(tree))
        voc_lists = [other for other in others if datumaro.VOC_LIST.search(other.file.name)]
        voc = None if spec.label_column else datumaro.read_voc(voc_lists)
        if voc:
            return self._read_candidates(tree, entries, images, [Candidate(voc_lists[0], voc)], {})
        candidates, errors = label_files.read_candidates(tables)
        if classes and not by_folders.findings.errors and not names_columns:
            candidates = [item for item in candidates if not item.labels.is_own_output]
        if candidates:
            return self._read_tables(tree, entries, images, candidates, errors, tables)
        likeliest = next(iter(label_files.damaged(errors) or errors.values()), None)
        has_no_class = all(map(_IMAGE_FOLDER.fullmatch, classes))
        if likeliest and (names_columns or has_no_class or by_folders.findings.errors):
            raise likeliest
        if names_columns:
            raise InputError(
                f"{self.source.title} has no label table, so path_column, label_column and "
                "image_folder do not apply."
            )
        if likeliest:
            by_folders.findings.warnings.append(str(likeliest))
        self._check_links(by_folders)
        return by_folders

    def _read_samples(self, tree: FileTree, entries: list[Entry]) -> Listing | None:
        """A WebDataset: a folder of shards, one shard, or shards that were unpacked."""
        others = [e.file for e in entries if e.cause and not is_system_file(e.file.name)]
        tars = self._label_files(tree, [file for file in others if webdataset.is_tar(file.name)])
        if (
            tars
            and len(used(entries)) <= _MAX_IMAGES_BESIDE_SHARDS
            and webdataset.is_shard(tars[0])
        ):
            entries = folders.list_entries(f for shard in tars for f in webdataset.unpack(shard))
        elif self.spec.label_from or not webdataset.is_unpacked(self.source.title, entries, others):
            return None
        files = [entry.file for entry in entries if not is_system_file(entry.file.name)]
        root = self._label_file(tree, StoredFile("", "", 0, ""), self.source.title)
        lists = [f for f in others if posixpath.basename(f.name) == webdataset.CLASSES_FILE]
        names_file = next(iter(self._label_files(tree, lists)), None)
        samples = Candidate(root, webdataset.read_samples(root, files, names_file))
        return self._read_candidates(FileTree(None, files), entries, used(entries), [samples], {})

    def _prefer_folders(
        self,
        tree: FileTree,
        by_folders: Listing,
        images: list[Entry],
        tables: list[LabelFile],
    ) -> Listing:
        """Class folders give the labels, unless a tool's label file or a table of patients does."""
        classes = class_names(by_folders.entries)
        are_patients = patients.are_patients(classes)
        readable = [
            table
            for table in tables
            if label_files.may_be_export(table.file)
            or table.file.size <= _MAX_STRAY_TABLE_BYTES
            or are_patients
        ]
        candidates, errors = label_files.read_candidates(readable)
        own_outputs = {item.name for item in candidates if item.labels.is_own_output}
        candidates = [item for item in candidates if item.name not in own_outputs]
        exports = [item for item in candidates if item.is_export]
        if any(not item.labels.is_inferred for item in exports):
            return self._read_candidates(tree, by_folders.entries, images, exports, errors)
        if are_patients and any(self._disagrees(tree, by_folders, item) for item in candidates):
            return self._read_tables(tree, by_folders.entries, images, candidates, errors, tables)
        by_folders.findings.errors += map(str, label_files.damaged_exports(errors))
        likely = {table.file.name for table in tables if label_files.may_hold_labels(table.file)}
        may_be_ids = are_patients or all(map(_BATCH_FOLDER.fullmatch, classes))
        are_numbered = len(classes) >= _MIN_NUMBERED_FOLDERS and all(map(_ID.search, classes))
        for name in sorted(likely & errors.keys()) if may_be_ids else ():
            by_folders.findings.errors.append(
                f"The folders {format_list(sorted(classes), 3)} do not look like classes. "
                f"{errors[name]} If they are classes, give --exclude {shlex.quote(name)}."
            )
        for item in candidates:
            is_trusted = may_be_ids or are_numbered or not item.labels.is_inferred
            if is_trusted and self._disagrees(tree, by_folders, item):
                by_folders.findings.errors.append(
                    f"The folders and {item.name} give the images different labels. To use the "
                    "table's, name its column with --label-column. To use the folders', give "
                    f"--exclude {shlex.quote(item.name)}."
                )
        self._take_splits_from_tables(tree, by_folders, tables)
        unused = sorted((likely - own_outputs) | {item.name for item in candidates})
        unused = [name for name in unused if name not in by_folders.label_files]
        if unused:
            by_folders.findings.warnings.append(
                f"The labels come from the folder names, and {format_list(unused)} was not used. "
                "To take the labels from a table, name its column with --label-column."
            )
        return by_folders

    def _disagrees(self, tree: FileTree, by_folders: Listing, table: Candidate) -> bool:
        """Folders such as batch1 and batch2 are no classes, if a table labels their images anew."""
        classes = {place_of(entry): entry.label for entry in used(by_folders.entries)}
        source = replace(table.source, findings=Findings())
        rows = self._locator(tree).entries(source, table.labels, required=False)
        rows = [entry for entry in rows if place_of(entry) in classes]
        listed = len(rows)
        rows = used(rows)
        pairs = {(classes[place_of(entry)], entry.labels) for entry in rows}
        only_renames = len(pairs) == len(dict(pairs)) == len({labels for _, labels in pairs})
        return listed * 2 > len(classes) and not only_renames

    def _take_splits_from_tables(
        self, tree: FileTree, listing: Listing, tables: Sequence[LabelFile]
    ) -> None:
        """A table may hold only the splits, in a column or, like test.txt, in its name."""
        images = [entry for entry in listing.entries if entry.file.stamp and _is_meant(entry)]
        is_named = (self.spec.split_column or NO_COLUMN).lower() != NO_COLUMN
        is_wanted = is_named and not listing.findings.has_split_column
        if not tables or (any(entry.split for entry in images) and not is_wanted):
            return
        # With label_from, a reader looks for no label column.
        spec = self.spec.model_copy(update={"label_from": "()", "label_column": None})
        small = [table for table in tables if table.file.size <= _MAX_STRAY_TABLE_BYTES]
        candidates, _ = label_files.read_candidates(
            [replace(table, spec=spec, findings=Findings()) for table in small]
        )
        candidates = [item for item in candidates if not item.labels.is_own_output]
        named = splits_of_paths([posixpath.splitext(item.name)[0] for item in candidates])
        if len(set(named.values())) < 2 or spec.split_column == NO_COLUMN:
            named = {}
        by_place = {place_of(entry): entry for entry in images}
        source_of: dict[tuple[str, int], str] = {}
        for source, labels in candidates:
            name = source.file.name
            split = named.get(posixpath.splitext(name)[0], "")
            if not (split or source.findings.questions or any(row.split for row in labels.rows)):
                continue
            rows = self._locator(tree).entries(source, labels, split, required=False)
            rows = [row for row in rows if place_of(row) in by_place]
            if not rows:
                continue
            listing.label_files.append(name)
            listing.findings.notes.append(f"Splits from {name}.")
            listing.findings.questions += source.findings.questions
            listing.findings.has_split_column |= source.findings.has_split_column
            for row in rows:
                image = by_place[place_of(row)]
                other = source_of.setdefault(place_of(row), name) if row.split else name
                if other != name and image.split != row.split:
                    listing.findings.questions.append(
                        f"{other} and {name} put {image.file.name} in different splits. Correct "
                        "one, or leave it out with --exclude."
                    )
                    return
                image.split = row.split or image.split

    def _check_links(self, listing: Listing) -> None:
        """A link to a folder on a disk that is not mounted would take a class or a split away."""
        globs = GlobFilter(None, self.spec.exclude)
        names = [
            entry.file.name
            for entry in listing.entries
            if not entry.file.stamp and entry.cause and entry.cause.kind is ReasonKind.NOT_AN_IMAGE
        ]
        names = [n for n in names if has_image_suffix(n) is None and not globs.why_rejected(n)]
        if names:
            listing.findings.errors.append(
                "These symbolic links are broken, so a class or a split may be missing: "
                f"{format_list(names)}. Mend them, or leave them out with --exclude."
            )

    def _read_tables(
        self,
        tree: FileTree,
        entries: list[Entry],
        images: list[Entry],
        candidates: list[Candidate],
        errors: dict[str, PixkilnError],
        tables: Sequence[LabelFile],
    ) -> Listing:
        """The labels of the `candidates`, and any splits that the other `tables` give."""
        listing = self._read_candidates(tree, entries, images, candidates, errors)
        others = [table for table in tables if table.file.name not in listing.label_files]
        self._take_splits_from_tables(tree, listing, others)
        return listing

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
        listing = Listing(format=kind, entries=[], label_files=[item.name for item, _ in chosen])
        listing.origin = first.labels.origin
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

    def _label_files(self, tree: FileTree, files: Sequence[StoredFile]) -> list[LabelFile]:
        globs = GlobFilter(None, self.spec.exclude)
        wanted = [file for file in files if not globs.why_rejected(file.name)]
        return [self._label_file(tree, file, file.name) for file in wanted]

    def _label_file(self, tree: FileTree, file: StoredFile, title: str) -> LabelFile:
        classes, is_extra = self.multi_label_classes, bool(self.earlier)
        return LabelFile(file, title, self.spec, self.limits, classes, is_extra, tree.get)

    def _locator(self, tree: FileTree) -> ImageLocator:
        is_bare_table = self.source.kind == "file"
        folder = self.spec.image_folder
        return ImageLocator(tree, folder, self.earlier, is_bare_table, self.searches_earlier)


def _may_be_shard(source: LabelFile) -> bool:
    """The `datasets` library leaves the results of `map` and `filter` in files named cache-*."""
    name = source.file.name
    is_leftover = is_system_file(name) or posixpath.basename(name).startswith("cache-")
    return suffix_of(name) in parquet.SUFFIXES and not is_leftover


def _is_meant(entry: Entry) -> bool:
    """Whether the source has the file as an image, even if it has no label for it yet."""
    return entry.cause is None or entry.cause.kind not in _NOT_MEANT
