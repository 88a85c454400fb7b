"""From a source to the labelled images that a run wants. This is the same for every format."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.settings import Limits, load_settings
from pixkiln.tasks.config.specs import DatasetSpec
from pixkiln.tasks.data.filters import GlobFilter
from pixkiln.tasks.data.formats import roboflow
from pixkiln.tasks.data.formats.discovery import SourceReader
from pixkiln.tasks.data.formats.fetch import Source, fetch_source
from pixkiln.tasks.data.formats.records import Listing
from pixkiln.tasks.data.formats.split_columns import NO_COLUMN
from pixkiln.tasks.data.manifest import (
    IDENTITY_REMEDIES,
    Entry,
    Reason,
    ReasonKind,
    class_names,
    used,
)
from pixkiln.tasks.data.normal_class import label_flat_folder
from pixkiln.tasks.data.spelling import unify_spellings

_MAX_REASONS_SHOWN = 4
_TABLE_PARAMETERS = ("path_column", "label_column", "image_folder")


def read_dataset(
    source: Source,
    spec: DatasetSpec,
    limits: Limits,
    stored: Sequence[Entry] = (),
    known_classes: Collection[str] = (),
    normal_class: str | None = None,
) -> list[Listing]:
    """The listing of the dataset, that of each extra dataset, and that of any `stored` labels.

    `known_classes` are those of the model that it is read for, whose spelling is kept. The
    images of a dataset without classes get `normal_class`.
    """
    sources = [
        source,
        *(fetch_source(name, load_settings()) for name in spec.extra_dataset or ()),
    ]
    listings = [SourceReader(source, spec, limits).read()]
    if normal_class:
        label_flat_folder(listings[0].entries, normal_class)
    for extra in sources[1:]:
        listings.append(_read_extra(extra, spec, limits, listings))
    _ask_questions(spec, listings)
    if stored:
        has_negatives = any(not entry.labels for entry in stored)
        listings.append(
            Listing(format="label store", entries=list(stored), has_negatives=has_negatives)
        )
    unify_spellings(listings, spec, known_classes)
    multi_label = _is_multi_label(spec, listings)
    _set_kind(stored, multi_label)
    # `include` picks a part of the dataset, and would drop every image that came from elsewhere.
    _apply_globs(stored, GlobFilter(None, spec.exclude))
    has_unlabelled = any(entry.is_unlabelled for entry in listings[0].entries)
    awaits_labels = len(sources) > 1 or (bool(stored) and has_unlabelled)
    for each_source, listing in zip(sources, listings, strict=False):
        _set_kind(listing.entries, multi_label)
        # The globs come after the labels, so that they cannot change how the layout is read.
        _apply_globs(listing.entries, GlobFilter(spec.include, spec.exclude))
        # A table of corrections may be empty, and they may be the only labels that there are.
        is_optional = each_source.kind == "file" if each_source is not source else awaits_labels
        if not is_optional and not used(listing.entries):
            raise _no_images_error(each_source, listing.entries)

    images = [entry for listing in listings for entry in used(listing.entries)]
    if not images:
        raise _no_images_error(source, listings[0].entries)
    if spec.group_by:
        _assign_groups(images, spec.group_by)
    for listing in listings:
        photos = roboflow.group_variants(used(listing.entries))
        if photos:
            note = f"{photos:,} photo(s) have variants from Roboflow, which stay in one split."
            listing.findings.notes.append(note)
    return listings


def read_for_store(reader: SourceReader) -> Listing:
    """The listing of one source of labels. It may have none, as a table that is not filled in."""
    listing, spec = reader.read(), reader.spec
    _ask_questions(spec, [listing])
    if listing.findings.errors:
        raise InputError(listing.findings.errors[0])
    _set_kind(listing.entries, _is_multi_label(spec, [listing]))
    _apply_globs(listing.entries, GlobFilter(spec.include, spec.exclude))
    if reader.source.kind != "file" and not any(entry.labels for entry in listing.entries):
        raise _no_images_error(reader.source, listing.entries)
    return listing


def _ask_questions(spec: DatasetSpec, listings: Sequence[Listing]) -> None:
    answer = (spec.split_column or NO_COLUMN).strip()
    if answer.lower() != NO_COLUMN and not any(each.findings.has_split_column for each in listings):
        raise InputError(
            f'split_column is "{answer}", but no table that was read has that column. Give its '
            f"heading or its number, or {NO_COLUMN}."
        )
    for listing in listings:
        if listing.findings.questions:
            raise InputError(listing.findings.questions[0])


def _read_extra(
    source: Source, spec: DatasetSpec, limits: Limits, earlier: Sequence[Listing]
) -> Listing:
    files = [entry.file for listing in earlier for entry in listing.entries if entry.file.stamp]
    classes: frozenset[str] = frozenset()
    if _is_multi_label(spec, earlier):
        classes = frozenset(name for listing in earlier for name in class_names(listing.entries))
    for fewer_flags in _flags_to_try(source, spec):
        with suppress(InputError):
            return SourceReader(source, fewer_flags, limits, files, classes).read()
    return SourceReader(source, spec, limits, files, classes).read()


def _flags_to_try(source: Source, spec: DatasetSpec) -> list[DatasetSpec]:
    """The flags describe the main dataset, so an extra one is first read with fewer of them."""
    unset: dict[str, object] = dict.fromkeys(_TABLE_PARAMETERS)
    if source.kind == "file":
        unset["label_from"] = None
    if (spec.split_column or "").partition("=")[0].isdecimal():
        unset["split_column"] = None
    updates = [unset, unset | {"label_from": None}]
    if spec.label_column and not any(name.isdecimal() for name in spec.label_column):
        # A heading means the same in any table. A column's number does not.
        updates.insert(0, unset | {"label_column": spec.label_column})
    attempts = []
    for update in updates:
        attempt = spec.model_copy(update=update)
        if attempt not in attempts:
            attempts.append(attempt)
    return [] if attempts == [spec] else attempts


def _is_multi_label(spec: DatasetSpec, listings: Sequence[Listing]) -> bool:
    if spec.multi_label is None:
        return any(map(_needs_multi_label, listings))
    return spec.multi_label


def _needs_multi_label(listing: Listing) -> bool:
    return listing.has_negatives or any(len(entry.labels) > 1 for entry in listing.entries)


def _set_kind(entries: Sequence[Entry], multi_label: bool) -> None:
    for entry in entries:
        entry.multi_label = multi_label
        if multi_label and entry.cause and entry.cause.allows_negative:
            entry.use()
        elif not multi_label and len(entry.labels) > 1:
            if not entry.cause:
                labels = " and ".join(f'"{name}"' for name in entry.labels)
                entry.skip(Reason(ReasonKind.CONFLICTING_LABELS, {"labels": labels}))
            entry.labels = ()


def _apply_globs(entries: Sequence[Entry], globs: GlobFilter) -> None:
    for entry in entries:
        if entry.labels or entry.status != "ignored" or entry.is_unlabelled:
            reason = globs.why_rejected(entry.file.name)
            if reason:
                entry.ignore(reason)


def _no_images_error(source: Source, entries: Sequence[Entry]) -> InputError:
    if not entries:
        what = "rows" if source.kind == "file" else "files"
        return InputError(f"{source.title} has no labelled images: it is empty, with no {what}.")
    reasons = sorted({entry.reason for entry in entries})[:_MAX_REASONS_SHOWN]
    remedies = {IDENTITY_REMEDIES.get(entry.cause.kind) for entry in entries if entry.cause}
    advice = "".join(f" {remedy}" for remedy in sorted(filter(None, remedies)))
    if not advice and source.kind != "file":
        advice = (
            " Put the images of each class in a folder named after it, add a label table, or give "
            "--label-from with a pattern for the class in a file's name."
        )
    return InputError(
        f"{source.title} has no labelled images: its {len(entries)} file(s) are: "
        f"{'; '.join(reasons)}.{advice}"
    )


def _assign_groups(images: Sequence[Entry], group_by: str) -> None:
    """An image's group is what the pattern's first capture group matches in its path."""
    pattern = re.compile(group_by)
    any_matched = False
    for entry in images:
        match = pattern.search(entry.file.name)
        if match and match[1]:
            entry.group = match[1]
            any_matched = True
    if not any_matched:
        raise InputError(
            f'group_by matches no path. Check it against a path such as "{images[0].file.name}".'
        )
