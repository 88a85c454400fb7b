"""The steps from a data set's name to decoded pixels."""

from pixkiln.model_zoo._card import read_card
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._datasets import findings
from pixkiln.tasks._datasets.prepared import Dataset, freeze
from pixkiln.tasks._datasets.sources import Source, fetch_source
from pixkiln.tasks._datasets.survey import Survey, survey
from pixkiln.tasks._models.choice import image_size
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._parameters import EvaluateParameters
from pixkiln.tasks._request import Request
from pixkiln.tasks._settings import load_settings
from pixkiln.tasks._steps import log, step


@step
def fetch_dataset(dataset: str) -> Source:
    """Download and unpack whatever needs it."""
    return fetch_source(dataset, load_settings())


@step
def prepare_dataset(source: Source, request: Request) -> Dataset:
    """List the source once, decode what is new into the cache, and split it."""
    given, settings = request.given, request.settings
    start = read_card(request.start) if request.start else None
    found = survey(
        source, given, lambda side: image_size(given, settings, side, start), settings.limits
    )
    faults = findings.too_many_bad(found, given.max_skipped) or findings.cannot_train(found)
    return _freeze(found, faults)


@step
def prepare_test_images(source: Source, model: ResolvedModel, given: EvaluateParameters) -> Dataset:
    """As `prepare_dataset`, at the size that a trained model takes."""
    card = read_card(model.folder)
    found = survey(source, given, lambda _: card.preprocessing.size, load_settings().limits)
    faults = findings.too_many_bad(found, given.max_skipped)
    unknown = [name for name in found.classes if name not in card.classes]
    if not faults and unknown == found.classes:
        known = findings.some(card.classes)
        faults = [f"{model.title} knows {known}, but the data has {findings.some(unknown)}."]
    elif unknown:
        log.warning(f"The model does not know {findings.some(unknown)}: those count as wrong.")
    return _freeze(found, faults, warn=False)


def _freeze(found: Survey, faults: list[str], *, warn: bool = True) -> Dataset:
    if faults:
        raise InputError(" ".join(faults[:3]))
    data = freeze(found)
    counts = ", ".join(f"{count:,} {what}" for what, count in data.counts.items())
    log.info(
        f"{data.title}: {len(data.classes)} classes; {counts}. "
        f"Decoded {found.decoded:,} at {data.image_size} px; the cache had the rest."
    )
    for warning in findings.file_warnings(found) + (findings.class_warnings(found) if warn else []):
        log.warning(warning)
    return data
