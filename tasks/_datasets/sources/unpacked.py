"""The reader for an archive or a built-in dataset, once it is unpacked into the cache."""

from pathlib import Path

from pixkiln.tasks._datasets.manifest import Entry
from pixkiln.tasks._datasets.sources.folders import label_by_folders
from pixkiln.tasks._storage.archives import list_unpacked


def read_unpacked(location: str) -> list[Entry]:
    """The members' names give the labels and splits, as the paths in a folder do."""
    return label_by_folders(list_unpacked(Path(location)))
