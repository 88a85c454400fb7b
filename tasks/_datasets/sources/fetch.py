"""From what the user typed as `dataset` to something that can be listed."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pixkiln.model_zoo._errors import InputError, suggest
from pixkiln.tasks._config.settings import Settings
from pixkiln.tasks._datasets.sources import builtin, official
from pixkiln.tasks._storage import archives, downloads
from pixkiln.tasks._storage.paths import (
    RELATIVE_PATH_REASON,
    in_deployment,
    is_s3,
    is_url,
    local_path,
)
from pixkiln.tasks._storage.store import describe_file
from pixkiln.tasks._system.home import expand_home, fingerprint

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True, kw_only=True)
class Source:
    """A data set that is ready to be listed."""

    title: str
    kind: Literal["folder", "unpacked", "table"]
    location: str


class CheckedDataset(str):
    """A `dataset` parameter that `check_dataset` has passed, so that no step checks it again."""


def check_dataset(dataset: str) -> CheckedDataset:
    """Check what can be known without reading or downloading anything."""
    if not isinstance(dataset, CheckedDataset):
        _check_location(dataset)
    return CheckedDataset(dataset)


def _check_location(dataset: str) -> None:
    if not dataset.strip():
        raise InputError("dataset is empty. Name a built-in data set, or where your images are.")
    location = downloads.split_checksum(dataset).location
    if dataset in builtin.BUILT_IN or is_s3(location) or is_url(location):
        return
    unknown = f'There is no dataset "{dataset}".'
    if "://" in location:
        raise InputError(f"{unknown} Remote data must be at https:// or s3://.")
    hint = "" if "/" in location else suggest(location, builtin.BUILT_IN)
    if in_deployment.get() and not expand_home(location).is_absolute():
        raise InputError(f"{unknown}{hint} If it is a relative path: {RELATIVE_PATH_REASON}")
    if not (path := local_path(location)).exists():
        if "/" in location and path.parent.is_dir():
            hint = suggest(path.name, (sibling.name for sibling in path.parent.iterdir()))
        raise InputError(f"{unknown} {path} does not exist.{hint}")


def absolute_dataset(dataset: str) -> str:
    stays = dataset in builtin.BUILT_IN or "://" in dataset or not dataset
    return dataset if stays else str(local_path(dataset))


def default_name(dataset: str) -> str:
    """A registered model's name for this data set."""
    location = downloads.redact_url(downloads.split_checksum(absolute_dataset(dataset)).location)
    name = location.rstrip("/").rpartition("/")[2]
    for suffix in (*archives.SUFFIXES, *_TABLE_SUFFIXES):
        if name.lower().endswith(suffix):
            name = name[: -len(suffix)]
    return re.sub(r"[^\w.+-]+", "-", name).strip(".+-")[:100] or "images"


def fetch_source(dataset: str, settings: Settings) -> Source:
    """Download and unpack whatever needs it."""
    dataset = str(check_dataset(dataset))
    if dataset == "digits":
        return _unpacked(dataset, archives.unpack(fingerprint(dataset), official.digit_images))
    if dataset == "fashion-mnist":
        return _fashion(dataset, builtin.download(dataset, settings))
    if dataset in builtin.BUILT_IN:
        return _archive(dataset, builtin.download(dataset, settings)[0], settings)

    remote = downloads.split_checksum(dataset)
    location, title = remote.location, downloads.redact_url(remote.location)
    if is_url(location) or (is_s3(location) and archives.is_archive(location)):
        return _archive(title, downloads.fetch([remote]), settings)
    if is_s3(location):
        is_table = location.lower().endswith(_TABLE_SUFFIXES)
        return Source(title=title, kind="table" if is_table else "folder", location=location)

    path = local_path(location)
    if path.is_dir():
        if all((path / name).is_file() for name in official.FASHION_FILES):
            return _fashion(str(path), [path / name for name in official.FASHION_FILES])
        return Source(title=str(path), kind="folder", location=str(path))
    downloads.verify(path, remote)
    if path.suffix.lower() in _TABLE_SUFFIXES:
        return Source(title=str(path), kind="table", location=str(path))
    return _archive(str(path), path, settings)


def _key(paths: list[Path]) -> str:
    return fingerprint([(str(path), describe_file(str(path), "").stamp) for path in paths])


def _unpacked(title: str, folder: Path) -> Source:
    return Source(title=title, kind="unpacked", location=str(folder))


def _fashion(title: str, paths: list[Path]) -> Source:
    return _unpacked(title, archives.unpack(_key(paths), lambda: official.fashion_images(paths)))


def _archive(title: str, path: Path, settings: Settings) -> Source:
    members = official.expand_cifar(archives.read_archive(path, title, settings.limits))
    return _unpacked(title, archives.unpack(_key([path]), lambda: members))
