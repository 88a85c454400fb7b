"""Scanning a dataset without Prefect."""

from pixkiln.model_zoo.card import Preprocessing
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.data.formats.fetch import fetch_source
from pixkiln.tasks.data.manifest import used
from pixkiln.tasks.data.scan import scan_dataset


def look(dataset, size=16, scan_options=None, **parameters):
    """Fetch and scan a dataset, as a training run with these parameters would."""
    settings = load_settings()
    source = fetch_source(str(dataset), settings)
    return scan_dataset(
        source,
        TrainParameters(**parameters).dataset_spec(),
        lambda *_: Preprocessing(size=size),
        settings.limits,
        **(scan_options or {}),
    )


def by_name(scan):
    return {entry.file.name: entry for entry in scan.entries}


def labels(scan):
    """The label of each used image, by its name."""
    return {entry.file.name: entry.label for entry in used(scan.entries)}
