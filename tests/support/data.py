"""Scanning a dataset without Prefect."""

from pixkiln.model_zoo._card import Preprocessing
from pixkiln.tasks._config.parameters import TrainParameters
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._datasets.manifest import used
from pixkiln.tasks._datasets.scan import scan_dataset
from pixkiln.tasks._datasets.sources.fetch import fetch_source


def look(dataset, size=16, scan_options=None, **parameters):
    """Fetch and scan a dataset, as a training run with these parameters would."""
    settings = load_settings()
    source = fetch_source(str(dataset), settings)
    return scan_dataset(
        source,
        TrainParameters(**parameters),
        lambda *_: Preprocessing(size=size),
        settings.limits,
        **(scan_options or {}),
    )


def by_name(scan):
    return {entry.file.name: entry for entry in scan.entries}


def labels(scan):
    """The label of each used image, by its name."""
    return {entry.file.name: entry.label for entry in used(scan.entries)}
