"""The steps that can end a train run before it costs anything."""

import tempfile
from pathlib import Path

from pixkiln.model_zoo._card import read_card
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._datasets.findings import some
from pixkiln.tasks._datasets.manifest import MANIFEST_FILE, read_manifest, used
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._parameters import TrainParameters
from pixkiln.tasks._request import Request, check_request
from pixkiln.tasks._steps import log, step
from pixkiln.tasks._tracking.version import Version

DATASET_TAG, SETTINGS_TAG = "pixkiln.dataset_digest", "pixkiln.settings_digest"
VERDICT_TAG = "pixkiln.verdict"


@step
def check_parameters(given: TrainParameters) -> Request:
    """Check the target, recipe, network, paths and registry."""
    return check_request(given)


@step
def check_history(request: Request, data: Dataset) -> str | None:
    """Compare the data with earlier versions'. Returns the reason to skip the run, if any."""
    from pixkiln.tasks._tracking import registry

    if champion := registry.find(request.name, "champion"):
        known = read_card(registry.model_folder(champion)).classes
        if not set(known) & set(data.classes):
            raise InputError(
                f'"{request.name}" tells {some(known)} apart, but this data has '
                f"{some(data.classes)}. Register it under another name."
            )
    newest = registry.find(request.name, "latest") if request.given.skip_unchanged else None
    # A version without a verdict is from a run that died before promotion.
    if not newest or VERDICT_TAG not in newest.tags:
        return None
    if newest.tags.get(SETTINGS_TAG) != request.settings_digest:
        return None
    reason = None
    if newest.tags.get(DATASET_TAG) == data.digest:
        reason = f"Data and settings are unchanged since version {newest.number}."
    elif least := request.given.min_new_images:
        before = labels_of(newest, request.settings.jobs.outage_seconds)
        now = _labels(data.folder / MANIFEST_FILE)
        if (new := len(now.items() - before.items())) < least:
            reason = (
                f"{new} image(s) are new since version {newest.number}, "
                f"and min_new_images is {least}."
            )
    if reason:
        log.info(f"Skipped: {reason}")
    return reason


def labels_of(version: Version, patience: float) -> dict[bytes, str]:
    """Each image's label when this version was trained, by digest."""
    from pixkiln.tasks._tracking.registry import fetch_artifact

    with tempfile.TemporaryDirectory() as scratch:
        return _labels(fetch_artifact(version, MANIFEST_FILE, Path(scratch), patience))


def _labels(manifest: Path) -> dict[bytes, str]:
    return {entry.digest: entry.label for entry in used(read_manifest(manifest))}
