"""Preparing a data set without Prefect."""

from pixkiln.model_zoo._card import Preprocessing
from pixkiln.tasks._config.parameters import TrainParameters
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._datasets.scan import scan_dataset
from pixkiln.tasks._datasets.sources.fetch import fetch_source


def look(dataset, size=16, **parameters):
    settings = load_settings()
    source = fetch_source(str(dataset), settings)
    return scan_dataset(
        source, TrainParameters(**parameters), lambda _: Preprocessing(size=size), settings.limits
    )


def by_name(found):
    return {entry.file.name: entry for entry in found.entries}


def labels(found):
    return {e.file.name: e.label for e in found.entries if e.status == "used"}
