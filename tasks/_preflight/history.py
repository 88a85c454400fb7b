"""Comparing a run's data and settings with the versions that are registered already."""

import tempfile
from pathlib import Path

from pixkiln.model_zoo._card import read_card
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._datasets.manifest import MANIFEST_FILE, read_manifest, used
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._launch.jobs import all_jobs
from pixkiln.tasks._models.label_sets import kind_name
from pixkiln.tasks._preflight.request import Request
from pixkiln.tasks._system.text import format_list
from pixkiln.tasks._tracking.version import DATASET_TAG, SETTINGS_TAG, VERDICT_TAG, ModelVersion


def has_champion(request: Request) -> bool:
    from pixkiln.tasks._tracking import registry  # Imports mlflow.

    return registry.find(request.name, "champion") is not None


def has_released_photo_job(request: Request, data: Dataset) -> bool:
    """Whether this run may continue a job for which release 0.1's `auto` chose a ResNet-50."""
    params = request.params
    if params.recipe != "auto" or params.fresh:
        return False
    wanted = {"name": request.name, "dataset_digest": data.digest, "network": "resnet50"}
    for job in all_jobs():
        record = job.record
        is_released = any(run not in record.claims for run in record.flow_run_ids)
        is_this_runs = job.id == params.job_id if params.job_id else record.state != "done"
        if is_released and is_this_runs and wanted.items() <= record.settings.items():
            return True
    return False


def check_shares_a_class(name: str, data: Dataset) -> None:
    """Refuse data of another kind than that name's champion, or with none of its classes."""
    from pixkiln.tasks._tracking import registry  # Imports mlflow.

    champion = registry.find(name, "champion")
    if champion is None:
        return
    card = read_card(registry.model_folder(champion))
    if card.multi_label != data.multi_label:
        raise InputError(
            f'"{name}" is a {kind_name(card.multi_label)} model, but this data is '
            f"{kind_name(data.multi_label)}. Register it under another name, or set multi_label."
        )
    known = card.classes
    if set(known).isdisjoint(data.classes):
        raise InputError(
            f'"{name}" has the classes {format_list(known)}, but this data has '
            f"{format_list(data.classes)}. Register it under another name."
        )


def reason_to_skip(request: Request, data: Dataset) -> str | None:
    """Why this run would add nothing to the newest version, or None if it should train."""
    if not request.params.skip_unchanged:
        return None
    newest = _newest_version(request)
    # A version without a verdict is from a run that died before promotion.
    if newest is None or VERDICT_TAG not in newest.tags:
        return None
    if newest.tags.get(SETTINGS_TAG) != request.settings_digest:
        return None
    if newest.tags.get(DATASET_TAG) == data.digest:
        return f"Data and settings are unchanged since version {newest.number}."

    min_new_images = request.params.min_new_images
    if not min_new_images:
        return None
    labels_before = labels_at_training(newest, request.settings.jobs.outage_seconds)
    labels_now = _read_labels(data.folder / MANIFEST_FILE)
    new_images = len(labels_now.items() - labels_before.items())
    if new_images >= min_new_images:
        return None
    return (
        f"{new_images} image(s) are new since version {newest.number}, "
        f"and min_new_images is {min_new_images}."
    )


def _newest_version(request: Request) -> ModelVersion | None:
    """An experiment neither makes a regular run skip, nor makes it train again."""
    from pixkiln.tasks._tracking import catalog  # Imports mlflow.

    for version in catalog.list_versions(request.name):
        if request.params.no_promote or not version.is_experiment:
            return version
    return None


def labels_at_training(version: ModelVersion, timeout_seconds: float) -> dict[bytes, str]:
    """Each image's label when this version was trained, by the image's digest."""
    from pixkiln.tasks._tracking import registry  # Imports mlflow.

    with tempfile.TemporaryDirectory() as scratch:
        manifest = registry.fetch_artifact(version, MANIFEST_FILE, Path(scratch), timeout_seconds)
        return _read_labels(manifest)


def _read_labels(manifest: Path) -> dict[bytes, str]:
    return {entry.digest: entry.label for entry in used(read_manifest(manifest))}
