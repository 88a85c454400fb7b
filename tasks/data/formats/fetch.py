"""Resolving the `dataset` parameter: check it, download and unpack it, and say what kind it is."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pixkiln.model_zoo.errors import InputError, suggest
from pixkiln.tasks.config.settings import Settings
from pixkiln.tasks.data.formats import builtin, parquet
from pixkiln.tasks.data.formats.label_files import READERS, is_label_file, suffix_of
from pixkiln.tasks.data.formats.official import (
    FASHION_CLASSES,
    FASHION_FILES,
    digit_images,
    expand_cifar,
    idx_classes,
    idx_images,
)
from pixkiln.tasks.runtime.home import expand_home, fingerprint
from pixkiln.tasks.storage import archives, downloads
from pixkiln.tasks.storage.base import (
    RELATIVE_PATH_REMEDY,
    in_deployment,
    is_s3,
    is_url,
    local_path,
    redact_url,
)
from pixkiln.tasks.storage.downloads import Remote, split_checksum, verify
from pixkiln.tasks.storage.store import describe_file

_MAX_NAME_LENGTH = 100
_LIKE_A_CHECKSUM = re.compile(r"#(md5|sha[-\d]*)[=:]", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Source:
    """A dataset that is ready to be listed."""

    title: str
    """The name for logs and errors. It holds no password or token."""
    kind: Literal["folder", "file", "unpacked"]
    location: str
    """A folder or s3:// prefix, a label or parquet file, or an unpacked archive's cache folder."""
    file_name: str = ""
    """The name of a downloaded file, whose location has none."""
    archive: Path | None = None
    """The archive that was unpacked."""


class CheckedDataset(str):
    """A `dataset` parameter that has passed `check_dataset`, so that no step checks it again."""


def check_dataset(dataset: str) -> CheckedDataset:
    """Check what can be known without reading or downloading anything."""
    if not isinstance(dataset, CheckedDataset):
        _check_location(dataset)
        _check_checksum(split_checksum(dataset))
    return CheckedDataset(dataset)


def _check_location(dataset: str) -> None:
    if not dataset.strip():
        raise InputError("dataset is empty. Give the path of your images, or a built-in dataset.")
    location = split_checksum(dataset).location
    if dataset in builtin.BUILT_IN or is_s3(location) or is_url(location):
        return
    not_found = f'There is no dataset "{dataset}".'
    if "://" in location:
        raise InputError(f"{not_found} Remote data must be at https:// or s3://.")
    is_bare_name = "/" not in location
    hint = suggest(location, builtin.BUILT_IN) if is_bare_name else ""
    if in_deployment.get() and not expand_home(location).is_absolute():
        raise InputError(f"{not_found}{hint} {RELATIVE_PATH_REMEDY}")
    path = local_path(location)
    if not path.exists():
        if not is_bare_name and path.parent.is_dir():
            hint = suggest(path.name, sorted(sibling.name for sibling in path.parent.iterdir()))
        remedy = hint or " Give the path of a folder, an archive or a label table."
        raise InputError(f"The dataset {path} does not exist.{remedy}")


def _check_checksum(remote: Remote) -> None:
    """Refuse a checksum that would not be checked."""
    location = remote.location
    title = redact_url(location)
    if is_url(location):
        if _LIKE_A_CHECKSUM.search(location):
            raise InputError(f"Write the checksum of {title} as #sha256=HEX or #md5=HEX.")
    elif remote.checksum and _is_folder(location):
        raise InputError(
            f"{title} is a folder, and only an archive or a table can have a checksum. Remove it."
        )


def _is_folder(location: str) -> bool:
    if is_s3(location):
        return not archives.is_archive(location) and not is_label_file(location)
    return local_path(location).is_dir()


def absolute_dataset(dataset: str) -> str:
    """Make a local path absolute. A built-in name or a remote address is unchanged."""
    if not dataset or dataset in builtin.BUILT_IN or "://" in dataset:
        return dataset
    return str(local_path(dataset))


def absolute_image_folder(folder: str, dataset: str) -> str:
    """A relative path starts at the dataset, unless only the working folder has it."""
    if "://" in folder:
        return folder
    location = Path(split_checksum(dataset).location)
    root = location if location.is_dir() else location.parent
    is_in_dataset = not folder.startswith("~") and (root / folder).is_dir()
    is_elsewhere = folder.startswith("~") or not (
        is_in_dataset or archives.is_archive(location.name)
    )
    return str(local_path(folder)) if is_elsewhere and expand_home(folder).is_dir() else folder


def default_name(dataset: str) -> str:
    """The default name of the registered model: the dataset's file name, without its suffix."""
    location = split_checksum(absolute_dataset(dataset)).location
    name = redact_url(location).rstrip("/").rpartition("/")[2]
    for suffix in (*archives.SUFFIXES, *READERS):
        if name.lower().endswith(suffix):
            name = name[: -len(suffix)]
    name = re.sub(r"[^\w.+-]+", "-", name).strip(".+-")
    return name[:_MAX_NAME_LENGTH] or "images"


def fetch_source(dataset: str, settings: Settings) -> Source:
    """Download and unpack the dataset if it needs that, and say what kind it is."""
    dataset = str(check_dataset(dataset))
    if dataset in builtin.BUILT_IN:
        return _built_in_source(dataset, settings)
    remote = split_checksum(dataset)
    if is_url(remote.location) or is_s3(remote.location):
        return _remote_source(remote, settings)
    return _local_source(remote, settings)


def _built_in_source(name: str, settings: Settings) -> Source:
    if name == "digits":
        return _unpacked_source(name, archives.unpack(fingerprint(name), digit_images))
    paths = builtin.download(name, settings)
    if name == "fashion-mnist":
        return _unpack_idx(name, paths, FASHION_CLASSES)
    return _unpack_archive(name, paths[0], settings)


def _remote_source(remote: Remote, settings: Settings) -> Source:
    """A URL must be an archive or a parquet file. On S3, all but an archive is read in place."""
    location = remote.location
    title = redact_url(location)
    if is_url(location) and suffix_of(title) in parquet.SUFFIXES:
        path = downloads.fetch([remote])
        return Source(title=title, kind="file", location=str(path), file_name=Path(title).name)
    if is_url(location) or archives.is_archive(location):
        return _unpack_archive(title, downloads.fetch([remote]), settings)
    if remote.checksum and describe_file(location, "").stamp:  # Its reader reports a missing table.
        verify(location, remote)
    return Source(
        title=title, kind="file" if is_label_file(location) else "folder", location=location
    )


def _local_source(remote: Remote, settings: Settings) -> Source:
    path = local_path(remote.location)
    title = str(path)
    if path.is_dir():
        idx_paths = [path / name for name in FASHION_FILES]
        if all(file.is_file() for file in idx_paths):
            return _unpack_idx(title, idx_paths, idx_classes(path))
        return Source(title=title, kind="folder", location=str(path))
    verify(str(path), remote)
    if is_label_file(path.name):
        return Source(title=title, kind="file", location=str(path))
    if suffix_of(path.name) in (".xls", ".ods", ".numbers"):
        raise InputError(f"{title} is not a format that pixkiln reads. Save it as .xlsx or CSV.")
    return _unpack_archive(title, path, settings)


def _unpack_archive(title: str, path: Path, settings: Settings) -> Source:
    key = _cache_key([path])
    if zipfile.is_zipfile(path):
        key = fingerprint(key, archives.VERSION)
    folder = archives.unpack(
        key, lambda: expand_cifar(archives.read_archive(path, title, settings.limits))
    )
    return Source(title=title, kind="unpacked", location=str(folder), archive=path)


def _unpack_idx(title: str, paths: list[Path], classes: Sequence[str]) -> Source:
    key = fingerprint(_cache_key(paths), classes)
    folder = archives.unpack(key, lambda: idx_images(paths, classes))
    return _unpacked_source(title, folder)


def _unpacked_source(title: str, folder: Path) -> Source:
    return Source(title=title, kind="unpacked", location=str(folder))


def _cache_key(paths: list[Path]) -> str:
    """Changes whenever one of these files does."""
    return fingerprint([(str(path), describe_file(str(path), "").stamp) for path in paths])
