"""What is particular to Roboflow's exports: its tables, and its augmented variants of a photo."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from pixkiln.model_zoo.atomic import atomic_file
from pixkiln.model_zoo.card import DIGEST_BYTES
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks import upgrade
from pixkiln.tasks.data.formats.records import Row
from pixkiln.tasks.data.manifest import MANIFEST_FILE, NOT_ANNOTATED, Entry, read_manifest, used
from pixkiln.tasks.data.splits import split_key
from pixkiln.tasks.runtime.home import cache, home, lock

CLASSES_FILE = "_classes.csv"
"""Every column after the first is a class, whatever its heading."""
_UNLABELLED_COLUMN = "Unlabeled"
_VARIANT = re.compile(r"([^/]+)\.rf\.[0-9A-Za-z]+\.\w+$")
_KEYS_FILE = "roboflow-splits-v1"
"""In the home: for each image that has been seen, its digest and the start of its `split_key`."""
_KEY_BYTES = 8


def without_placeholder(row: Row) -> Row:
    """The table has a column for the images that nobody has labelled, which is no class."""
    if _UNLABELLED_COLUMN in row.labels:
        return row._replace(labels=(), problem=NOT_ANNOTATED)
    return row


def photo_in_class(entry: Entry) -> str:
    """Names the photo that this file is a variant of. Empty for a file from elsewhere."""
    photo = _photo(entry)
    return photo and "/".join((*entry.labels, photo))


def _photo(entry: Entry) -> str:
    match = _VARIANT.search(entry.file.name) if ".rf." in entry.file.name else None
    return match[1] if match else ""


def group_variants(images: Sequence[Entry]) -> int:
    """Give the augmented variants of each photo one group. Returns the number of such photos."""
    # Photos of different classes may share a name, such as 1_jpg. Across the user's own splits, one
    # group for them all would leave innocent images out of training.
    by_class = any(entry.split in ("val", "test") for entry in images)
    variants = defaultdict(list)
    for entry in images:
        photo = photo_in_class(entry) if by_class else _photo(entry)
        if photo and not entry.group:
            variants[photo].append(entry)
    # A photo with one file has no group: see `keep_photos_in_place`.
    groups = {group: entries for group, entries in variants.items() if len(entries) > 1}
    for group, entries in groups.items():
        for entry in entries:
            entry.group = group
    return len(groups)


def keep_photos_in_place(images: Sequence[Entry]) -> None:
    """Split each photo as it was first split, whatever variants it has gained or lost since.

    A lone file is split by its content, and several variants by their shared name. The files alone
    cannot show which of the two a photo began as, so the home remembers it.
    """
    photos = _by_photo(images)
    if not photos:
        return
    path = home() / _KEYS_FILE
    with lock(_KEYS_FILE):
        stored = _unpack_keys(path.read_bytes()) if path.exists() else {}
        keys = dict(stored) if path.exists() else upgrade.roboflow_split_keys(_cached_variants())
        for variants in photos:
            known = [keys[entry.digest] for entry in variants if entry.digest in keys]
            key = known[0] if known else split_key(variants[0])[:_KEY_BYTES]
            for entry in variants:
                entry.split_key = keys.setdefault(entry.digest, key)
        if keys != stored:
            with atomic_file(path) as draft:
                draft.write_bytes(b"".join(digest + key for digest, key in keys.items()))


def _by_photo(images: Iterable[Entry]) -> list[list[Entry]]:
    """The variants of each photo, except those that the user has grouped in another way."""
    photos: dict[str | bytes, list[Entry]] = defaultdict(list)
    for entry in images:
        photo = _photo(entry)
        if photo and entry.group in ("", photo, photo_in_class(entry)):
            photos[entry.group or entry.digest].append(entry)
    return list(photos.values())


def _unpack_keys(content: bytes) -> dict[bytes, bytes]:
    size = DIGEST_BYTES + _KEY_BYTES
    records = (content[start : start + size] for start in range(0, len(content) - size + 1, size))
    return {record[:DIGEST_BYTES]: record[DIGEST_BYTES:] for record in records}


def _cached_variants() -> Iterator[list[upgrade.StoredVariant]]:
    """Those of each manifest in the cache that can be read, oldest first."""
    manifests = (cache() / "datasets").glob(f"*/{MANIFEST_FILE}")
    for path in sorted(manifests, key=lambda path: path.stat().st_mtime):
        with suppress(OSError, ValueError, EOFError, zlib.error, PixkilnError):
            yield [
                upgrade.StoredVariant(
                    entry.digest,
                    photo_in_class(entry),
                    bool(entry.group),
                    split_key(entry)[:_KEY_BYTES],
                )
                for variants in _by_photo(used(read_manifest(path)))
                for entry in variants
            ]
