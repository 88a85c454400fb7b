"""The steps from a run's parameters to its checked and decoded dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from prefect.runtime import flow_run

from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.analysis_parameters import CompareParameters, ReviewParameters
from pixkiln.tasks.config.parameters import EvaluateParameters, TrainParameters
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.data import checks
from pixkiln.tasks.data.formats.fetch import Source, fetch_source
from pixkiln.tasks.data.normal_class import describe_use
from pixkiln.tasks.data.pixels import check_model_has_range
from pixkiln.tasks.data.prepared import Dataset, build_dataset
from pixkiln.tasks.data.scan import DatasetScan, scan_dataset
from pixkiln.tasks.labels.training import labels_for_scoring, labels_for_training
from pixkiln.tasks.orchestration.deployments import stored_deployment
from pixkiln.tasks.orchestration.steps import log, step
from pixkiln.tasks.planning import history
from pixkiln.tasks.planning.naming import NameFinder
from pixkiln.tasks.planning.request import Request, check_request, prechecked
from pixkiln.tasks.planning.resuming import classes_for_run, labels_for_run, scan_for_run
from pixkiln.tasks.registry.references import ResolvedModel
from pixkiln.tasks.review.findings import ReviewImages, backbone_chooser
from pixkiln.tasks.runtime.text import format_list

_MAX_ERRORS_SHOWN = 3
_MAX_CLASSES_SHOWN = 30


@step
def check_parameters(params: TrainParameters) -> Request:
    """Check the target, recipe, network, paths and registry, and find the model's name."""
    request = prechecked.get()
    if request is None or request.params != params:
        request = check_request(params)
    finder = NameFinder(params, request.settings, stored_deployment() if params.name else None)
    name = request.name if finder.is_given else finder.find()
    if name != request.name:
        _log_other_name(name, request.name)
        # The name decides the model of a warm start.
        renamed = check_request(params.model_copy(update={"name": name}))
        request = replace(renamed, start_time=request.start_time)
    labels = labels_for_run(request, flow_run.id if flow_run.run_count > 1 else None)
    return replace(request, name_finder=None if finder.is_given else finder, labels=labels)


@contextmanager
def settled_name(request: Request) -> Iterator[Request]:
    """Register the version inside this. Another dataset may have taken a free name meanwhile."""
    finder = request.name_finder
    while finder and finder.was_free:
        with request.registry.lock(request.name):
            is_free = request.registry.find(request.name, "latest") is None
            name = request.name if is_free else finder.find()
            if name == request.name:
                yield request
                return
        _log_other_name(name, request.name)
        params = request.params.model_copy(update={"name": name})
        request = replace(request, name=name, params=params)
    yield request


def _log_other_name(name: str, taken: str) -> None:
    log.info(
        f'"{taken}" is the name of another dataset\'s model, so this one is named "{name}". '
        "Set name to choose another."
    )


@step
def check_history(request: Request, data: Dataset) -> str | None:
    """Compare the data with earlier versions'. Returns the reason to skip the run, if any."""
    history.check_shares_a_class(request, data)
    history.check_shares_an_image(request, data)
    reason = history.reason_to_skip(request, data)
    if reason:
        log.info(f"Skipped: {reason}")
    return reason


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
    spec = params.dataset_spec()
    stored = labels_for_training(request.name, request.labels, request.registry)
    scan_with = partial(
        scan_dataset,
        source,
        spec,
        limits=limits,
        start_range=start_range,
        stored=stored,
        normal_class=params.normal_class,
    )
    scan = scan_for_run(request, partial(scan_with, known_classes=classes_for_run(request)))
    _log_understood(scan, checks.file_warnings(scan) + checks.class_warnings(scan))
    _raise_if_any(checks.too_many_bad(scan, params.max_skipped))
    _raise_if_any(checks.cannot_train(scan))
    if scan.is_for_detector:
        log.info(describe_use(scan.entries, scan.classes[0]))
    return _build_and_log(scan)


@step
def prepare_test_images(
    source: Source,
    model: ResolvedModel,
    params: EvaluateParameters | CompareParameters,
    *,
    labels_of: str | None = None,
) -> Dataset:
    """Like `prepare_dataset`, with the preprocessing of a trained model.

    The stored labels of the model, or else of `labels_of`, correct the dataset's.
    """
    card = read_card(model.folder)
    if params.multi_label is None and not card.normal_class:
        params = params.model_copy(update={"multi_label": card.multi_label})
    check_model_has_range(model.title, card.preprocessing.value_range, params.value_range)
    limits = load_settings().limits
    scan = scan_dataset(
        source,
        params.dataset_spec(),
        lambda *_: card.preprocessing,
        limits,
        for_trained_model=True,
        stored=labels_for_scoring(model.name or labels_of),
        known_classes=card.classes,
        normal_class=card.normal_class,
    )
    _log_understood(scan, checks.file_warnings(scan))
    errors = scan.findings.errors + checks.too_many_bad(scan, params.max_skipped)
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
    scan = scan_dataset(
        source, params.dataset_spec(), chooser.preprocessing, chooser.settings.limits
    )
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
