"""The steps from a dataset's name to its decoded pixels."""

import tempfile
from dataclasses import replace
from pathlib import Path

from pixkiln.model_zoo._card import read_card
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.analysis_parameters import CompareParameters, ReviewParameters
from pixkiln.tasks._config.parameters import EvaluateParameters
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._datasets import checks
from pixkiln.tasks._datasets.leakage import leave_out_near_duplicates
from pixkiln.tasks._datasets.manifest import MANIFEST_FILE, read_manifest, used
from pixkiln.tasks._datasets.prepared import Dataset, build_dataset
from pixkiln.tasks._datasets.scan import DatasetScan, scan_dataset
from pixkiln.tasks._datasets.sources.fetch import Source, fetch_source
from pixkiln.tasks._datasets.value_range import check_model_has_range
from pixkiln.tasks._launch.jobs import all_jobs
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._prefect.steps import log, step
from pixkiln.tasks._preflight.request import Request
from pixkiln.tasks._review.images import ReviewImages, backbone_chooser
from pixkiln.tasks._system.home import fingerprint
from pixkiln.tasks._system.text import format_list

_MAX_ERRORS_SHOWN = 3
_MAX_CLASSES_SHOWN = 30


@step
def fetch_dataset(dataset: str) -> Source:
    """Download and unpack the dataset, if it needs that."""
    return fetch_source(dataset, load_settings())


@step
def prepare_dataset(source: Source, request: Request) -> Dataset:
    """List the source once, decode the new images into the cache, and split them."""
    params = request.params
    start_range = read_card(request.start).preprocessing.value_range if request.start else None
    limits = request.settings.limits
    scan = scan_dataset(
        source, params, request.recipes.preprocessing, limits, start_range=start_range
    )
    if not _resumes_job_with_near_duplicates(request, scan.digest):
        leave_out_near_duplicates(scan, lambda: _champions_splits(request))
    _log_understood(scan, checks.file_warnings(scan) + checks.class_warnings(scan))
    _raise_if_any(checks.too_many_bad(scan, params.max_skipped))
    _raise_if_any(checks.cannot_train(scan))
    return _build_and_log(scan)


def _resumes_job_with_near_duplicates(request: Request, dataset_digest: str) -> bool:
    """A job that release 0.2 began needs all its images. Its scores still leave them out."""
    params = request.params
    parameters_digest = fingerprint(params.model_dump(exclude_defaults=True))
    for job in [] if params.fresh else all_jobs():
        record = job.record
        claimed_by = [claim.get("parameters_digest") for claim in record.claims.values()]
        has_same_parameters = parameters_digest in claimed_by or not claimed_by
        is_this_runs = job.id == params.job_id if params.job_id else has_same_parameters
        has_same_data = record.settings.get("dataset_digest") == dataset_digest
        is_same_model = record.settings.get("name") == request.name
        if is_this_runs and has_same_data and is_same_model and record.state != "done":
            return True
    return False


def _champions_splits(request: Request) -> dict[bytes, str]:
    from pixkiln.tasks._tracking import registry  # Imports mlflow.

    timeout_seconds = request.settings.jobs.outage_seconds
    champion = registry.find(request.name, "champion", timeout_seconds)
    if champion is None:
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        manifest = registry.fetch_artifact(champion, MANIFEST_FILE, Path(scratch), timeout_seconds)
        return {entry.digest: entry.split for entry in used(read_manifest(manifest))}


@step
def prepare_test_images(
    source: Source, model: ResolvedModel, given: EvaluateParameters | CompareParameters
) -> Dataset:
    """Like `prepare_dataset`, with the preprocessing of a trained model."""
    card = read_card(model.folder)
    if given.multi_label is None:
        given = given.model_copy(update={"multi_label": card.multi_label})
    check_model_has_range(model.title, card.preprocessing.value_range, given.value_range)
    limits = load_settings().limits
    scan = scan_dataset(
        source, given, lambda *_: card.preprocessing, limits, for_trained_model=True
    )
    _log_understood(scan, checks.file_warnings(scan))
    errors = scan.findings.errors + checks.too_many_bad(scan, given.max_skipped)
    known_classes = set(card.classes)
    unknown = [name for name in scan.classes if name not in known_classes]
    if not errors and unknown == scan.classes:
        known = format_list(card.classes)
        raise InputError(
            f"{model.title} has the classes {known}, but the data has {format_list(unknown)}. Use "
            "a dataset with the same class names."
        )
    if unknown:
        log.warning(f"The model does not know {format_list(unknown)}. Their images count as wrong.")
    _raise_if_any(errors)
    return _build_and_log(scan)


@step
def prepare_review(source: Source, params: ReviewParameters) -> ReviewImages:
    """Like `prepare_dataset`, for the backbone that a review looks through. No split is needed."""
    chooser = backbone_chooser(params, load_settings())
    scan = scan_dataset(source, params, chooser.preprocessing, chooser.settings.limits)
    _log_understood(scan, checks.file_warnings(scan) + checks.class_warnings(scan))
    # Copies under two labels count as bad files, but to show those is what a review is for.
    others = [entry for entry in scan.entries if not entry.digest or entry.status != "skipped"]
    _raise_if_any(checks.too_many_bad(replace(scan, entries=others), params.max_skipped))
    _raise_if_any(scan.findings.errors)
    return ReviewImages(scan, _build_and_log(scan), chooser)


def _raise_if_any(errors: list[str]) -> None:
    if errors:
        raise InputError(" ".join(errors[:_MAX_ERRORS_SHOWN]))


def _log_understood(scan: DatasetScan, warnings: list[str]) -> None:
    """This comes before any error, which it may explain."""
    counts = checks.counts_by_class(scan)
    classes = (f"{name} ({sum(counts[name].values()):,})" for name in scan.classes)
    log.info(" ".join(checks.describe(scan)))
    log.info(f"Classes: {format_list(classes, _MAX_CLASSES_SHOWN)}.")
    for warning in warnings:
        log.warning(warning)


def _build_and_log(scan: DatasetScan) -> Dataset:
    data = build_dataset(scan)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in data.counts.items())
    log.info(
        f"{data.title}: {len(data.classes)} classes; {counts}. "
        f"Newly decoded into the cache, at {data.preprocessing.size} px: {scan.decoded:,}."
    )
    return data
