"""Comparing a run's data and settings with the versions that are registered already."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from pixkiln.model_zoo.card import read_card, read_seen
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.job import Strategy
from pixkiln.model_zoo.model.labels import label_kind
from pixkiln.model_zoo.recipes import Recipe
from pixkiln.tasks import upgrade
from pixkiln.tasks.data.manifest import SPLITS, used
from pixkiln.tasks.data.prepared import Dataset, split_digests, stored_digests, used_entries
from pixkiln.tasks.planning.choice import RecipeChooser
from pixkiln.tasks.planning.fitting import fit_recipe
from pixkiln.tasks.planning.naming import dataset_place
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.registry.label_run import LABEL_BATCH_TAG
from pixkiln.tasks.registry.version import (
    DATASET_TAG,
    HARDWARE_TAG,
    PLACE_TAG,
    SETTINGS_TAG,
    SOURCE_TAG,
    VERDICT_TAG,
    WEIGHTS_TAG,
    ModelVersion,
)
from pixkiln.tasks.runtime.text import format_list


class _Hardware(NamedTuple):
    """What decides the recipe, besides the data and the settings digest.

    A version stores this and not its recipe, so that a release with better recipes starts no run.
    """

    gpu: bool
    strategy: Strategy


def version_tags(request: Request, data: Dataset) -> dict[str, str]:
    """The tags by which later runs find a version's model, and see what has changed since."""
    hardware = _Hardware(request.launcher.gpus > 0, request.recipes.spec.strategy)
    return {
        DATASET_TAG: data.digest,
        SOURCE_TAG: data.source_digest,
        SETTINGS_TAG: request.settings_digest,
        LABEL_BATCH_TAG: str(request.labels.last_number),
        HARDWARE_TAG: json.dumps(hardware._asdict()),
        PLACE_TAG: dataset_place(request.params.dataset, request.params.include),
        **(request.name_finder.tags(request.name) if request.name_finder else {}),
    }


def has_champion(request: Request) -> bool:
    return request.registry.find(request.name, "champion") is not None


def champions_splits(request: Request) -> dict[bytes, str]:
    """The split in which each image was used when the champion was trained, by its digest."""
    champion = request.registry.find(request.name, "champion")
    entries = request.registry.manifest(champion) if champion else []
    return {entry.digest: entry.split for entry in used(entries)}


def check_shares_an_image(request: Request, data: Dataset) -> None:
    """Refuse a name that was found by the dataset's place, if all images there were replaced."""
    if request.name_finder is None:
        return
    versions = [request.registry.find(request.name, alias) for alias in ("champion", "latest")]
    digests = set(split_digests(data, *SPLITS)) - stored_digests(data, "added")
    folders = (request.registry.model_folder(version) for version in versions if version)
    is_unrelated = (read_seen(folder).isdisjoint(digests) for folder in folders)
    if versions[0] and all(is_unrelated):
        raise InputError(
            f'{data.title} has none of the images that "{request.name}" was trained on. If they '
            f'are for that model, set name to "{request.name}". Otherwise set another name.'
        )


def check_shares_a_class(request: Request, data: Dataset) -> None:
    """Refuse data of another kind than that name's champion, or with none of its classes."""
    name = request.name
    champion = request.registry.find(name, "champion")
    if champion is None:
        return
    card = request.registry.card(champion)
    if label_kind(card) is not label_kind(data):
        raise InputError(
            f'"{name}" is a {label_kind(card).name} model, but this data is '
            f"{label_kind(data).name}. Register it under another name, or set multi_label."
        )
    known = card.classes
    own = [each for each in data.classes if each not in data.stored_labels.new_classes]
    if set(known).isdisjoint(own):
        raise InputError(
            f'"{name}" has the classes {format_list(known)}, but this data has '
            f"{format_list(own)}. Register it under another name."
        )


def reason_to_skip(request: Request, data: Dataset) -> str | None:
    """Why this run would add nothing to the newest version, or None if it should train."""
    params = request.params
    if not params.skip_unchanged:
        return None
    versions = request.registry.list_versions(request.name)
    # An experiment neither makes a regular run skip, nor makes it train again.
    regular = [version for version in versions if params.no_promote or not version.is_experiment]
    # Two schedules that feed one model from two places must not set each other off.
    place = dataset_place(params.dataset, params.include)
    from_here = [version for version in regular if version.tags.get(PLACE_TAG) == place]
    own_weights = {version.tags.get(WEIGHTS_TAG) for version in versions}
    for newest in {version.number: version for version in regular[:1] + from_here[:1]}.values():
        reason = _adds_too_little(request, data, newest)
        if reason and _trains_as(newest, request, data, own_weights):
            return f"{reason} It waits for approval." if "pending" in newest.aliases else reason
    return None


def _adds_too_little(request: Request, data: Dataset, newest: ModelVersion) -> str | None:
    # A version without a verdict is from a run that died before promotion.
    if VERDICT_TAG not in newest.tags or newest.tags.get(SETTINGS_TAG) != request.settings_digest:
        return None
    if newest.tags.get(SOURCE_TAG, newest.tags.get(DATASET_TAG)) == data.source_digest:
        return f"Data and settings are unchanged since version {newest.number}."

    min_new_images = request.params.min_new_images
    if not min_new_images:
        return None
    labels_before = request.registry.labels(newest)
    labels = {entry.digest: entry.label for entry in used_entries(data)}
    new_images = len(labels.items() - labels_before.items())
    if new_images >= min_new_images:
        return None
    return (
        f"{new_images} image(s) are new since version {newest.number}, "
        f"and min_new_images is {min_new_images}."
    )


def _trains_as(
    version: ModelVersion, request: Request, data: Dataset, own_weights: set[str | None]
) -> bool:
    """Whether equal settings still mean the same starting weights and the same recipe."""
    if request.params.weights and request.start:
        # A model that starts from itself would otherwise train again after each promotion.
        start = read_card(request.start).weights_sha256
        if start not in own_weights:
            earlier_start = request.registry.card(version).provenance["start_weights_sha256"]
            if start != earlier_start:
                return False

    strategy = request.recipes.spec.strategy
    recipes = {gpu: _recipe(request, data, _Hardware(gpu, strategy)) for gpu in (False, True)}
    # Counting a target's GPUs can take seconds.
    gpu = recipes[False] != recipes[True] and request.launcher.gpus > 0
    if HARDWARE_TAG in version.tags:
        earlier = _Hardware(**json.loads(version.tags[HARDWARE_TAG]))
    else:
        stored = request.registry.card(version).provenance["recipe"]
        strategies: tuple[Strategy, ...] = (strategy, "ddp", "fsdp")
        candidates = [_Hardware(on_gpu, each) for each in strategies for on_gpu in (gpu, not gpu)]
        earlier = upgrade.hardware_then(
            stored, candidates, lambda hardware: _recipe(request, data, hardware, stored)
        )
    return recipes[gpu] == _recipe(request, data, earlier)


def _recipe(
    request: Request, data: Dataset, hardware: _Hardware, stored: dict[str, Any] | None = None
) -> Recipe | None:
    """None if the hardware cannot train it. Unlike the plan, this needs no torch and no timing.

    With a version's `stored` recipe, the choice is that of the release that trained it.
    """
    spec = replace(request.recipes.spec, strategy=hardware.strategy)
    start = read_card(request.start) if request.start else None
    chooser = RecipeChooser(spec, request.settings, start)
    base = chooser.base_recipe(data.side, gpu=hardware.gpu)
    if stored:
        base = upgrade.base_recipe_then(base, stored)
    try:
        return fit_recipe(
            base,
            spec,
            network=start.network if start else spec.model or base.network,
            classes=data.classes,
            images=data.counts["train"],
            gpu=hardware.gpu,
            has_start=bool(start or spec.weights) or spec.pretrained is not False,
        )
    except InputError:
        return None
