"""Reading a dataset whose images are inside parquet or Arrow files, one or more for each split."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.formats import parquet
from pixkiln.tasks.data.formats.locating import ImageLocator
from pixkiln.tasks.data.formats.records import LabelFile, Labels, Listing, splits_among
from pixkiln.tasks.data.manifest import Entry
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.storage.base import StoredFile

_SHARD_NUMBER = re.compile(r"([-_.]?\d+(-of-\d+)?(-[0-9a-f]{16})?)?\.\w+$")


def read_shards(shards: Sequence[LabelFile], locator: ImageLocator) -> Listing:
    """The files are such as `data/SPLIT-00000-of-00001.parquet`, or `CONFIG/SPLIT/0000.arrow`."""
    places = [_config_and_split(shard.file.name) for shard in shards]
    splits = splits_among({name for _, name in places})
    configs = sorted({config for config, name in places if name in splits})
    if len(configs) > 1:
        raise InputError(
            f"There are several configurations: {format_list(configs)}. Give the folder of one as "
            "the dataset, or leave the others out with --exclude."
        )
    listing = Listing(format=parquet.format_of(shards[0]), entries=[], has_inner_paths=True)
    unread = []
    for shard, (_, name) in zip(shards, places, strict=True):
        if "train" in splits.values() and name not in splits:
            unread.append(shard.file.name)
            continue
        labels = parquet.read_label_table(shard)
        split = splits.get(name, "") if len(shards) > 1 else ""
        listing.entries += _entries(shard, labels, split, locator)
        listing.has_negatives |= labels.has_negatives
        notes = list(listing.findings.notes or shard.findings.notes)  # The files are all alike.
        listing.findings.add(shard.findings)
        listing.findings.notes = notes
    if unread:
        listing.findings.warnings.append(
            f"These files are not named after a split, and were not read: {format_list(unread)}."
        )
    return listing


def _config_and_split(name: str) -> tuple[str, str]:
    path = _SHARD_NUMBER.sub("", name).rstrip("/")
    folder, last = posixpath.split(path)
    if not splits_among([last]) and splits_among([posixpath.basename(folder)]):
        return posixpath.split(folder)  # As in train/part-0.parquet.
    return folder, last


def _entries(shard: LabelFile, labels: Labels, split: str, locator: ImageLocator) -> list[Entry]:
    column = parquet.image_column(shard) or ""
    extracted = {file.name: file for file in parquet.extract_images(shard, column)}
    folder = posixpath.dirname(shard.file.name)
    entries = []
    outside = []
    for row in labels.rows:
        stored_path = parquet.stored_path(row.path)
        if row.path not in extracted and stored_path:  # The row has a path, and no bytes.
            outside.append(row._replace(path=stored_path))
            continue
        file = extracted.get(row.path) or StoredFile("", "", 0, "")
        file.name = posixpath.join(folder, row.path)
        entries.append(Entry(file, row.labels, labels.split_of(row, split), row.group))
        if row.problem:
            entries[-1].leave_out(row.problem)
    return entries + locator.entries(
        shard, replace(labels, rows=outside), split, required=not entries
    )
