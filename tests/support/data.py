"""Preparing a data set without Prefect."""

from pixkiln.tasks._datasets.sources import fetch_source
from pixkiln.tasks._datasets.survey import survey
from pixkiln.tasks._parameters import TrainParameters
from pixkiln.tasks._settings import load_settings


def look(dataset, size=16, **parameters):
    settings = load_settings()
    source = fetch_source(str(dataset), settings)
    return survey(source, TrainParameters(**parameters), lambda _: size, settings.limits)


def by_name(found):
    return {entry.file.name: entry for entry in found.entries}


def labels(found):
    return {e.file.name: e.label for e in found.entries if e.status == "used"}
