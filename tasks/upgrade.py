"""What earlier releases stored, in today's terms.

The code that loads a job, a version or a home's files hands over what it has read, and needs to
know no release itself. Old model cards and decoder version 1 are read in `model_zoo`, because a
node has no `tasks`.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pixkiln.model_zoo.atomic import atomic_folder
from pixkiln.model_zoo.card import ModelCard
from pixkiln.model_zoo.recipes import RECIPES, Recipe

Hardware = TypeVar("Hardware")

# Jobs

JOB_LEFTOVERS = ("pixels",)
"""In a job's folder. Releases 0.1 and 0.2 copied the images there for a rented server."""

_LATER_JOB_SETTINGS = {
    "probe": False,
    "frozen_blocks": 0,
    "layer_decay": 1.0,
    "time_limit": None,
    "value_range": None,
    "rotation": 0.0,
}
"""Each setting that was added after release 0.1, with the value that earlier jobs trained with."""


def comparable_job_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The form in which every release stores these settings: a later one only where it is used.

    Checkpoints and searches are found by a hash of the settings, so one more key would lose them.
    """
    return {
        key: value
        for key, value in settings.items()
        if key not in _LATER_JOB_SETTINGS or value != _LATER_JOB_SETTINGS[key]
    }


def job_claim(
    claims: Mapping[str, Mapping[str, Any]], flow_run_id: str, parameters_digest: str
) -> Mapping[str, Any]:
    """A flow run's claim on a job that it has had. `parameters_digest` is that of the run now.

    Release 0.1 stored no claims. It gave a flow run only one job, so any parameters match.
    """
    return claims.get(flow_run_id, {"parameters_digest": parameters_digest, "run_count": None})


def had_other_downloads(settings: Mapping[str, Any]) -> bool:
    """Whether a job's network may have been pretrained with other weights than it is today.

    Releases 0.1 and 0.2 downloaded torchvision's weights for `convnext_tiny`.
    """
    return settings.get("network") == "convnext_tiny"


def recipe_before_probe(settings: Mapping[str, Any]) -> Recipe | None:
    """What `auto` gave this job, if it has since come to give the job's network the probe."""
    if settings.get("network") != "convnext_tiny" or settings.get("probe"):
        return None
    return RECIPES[settings["recipe"]] if settings["recipe"] in ("finetune", "resnet") else None


# Models and their versions


class EarlierVersion(NamedTuple):
    weights_sha256: str | None
    dataset_digest: str | None
    """None if pixkiln did not register it."""
    read_splits: Callable[[], Iterable[tuple[bytes, str]]]
    """Gives each used image's digest and split."""


def backbone_was_trained(provenance: Mapping[str, Any]) -> bool:
    """A model of release 0.1 does not say, so it may have been."""
    return bool(provenance.get("backbone_was_trained", True))


def spared_images(card: ModelCard, versions: Sequence[EarlierVersion]) -> set[bytes]:
    """The list that models of releases 0.1 and 0.2 lack, from their versions, newest first.

    It has the validation images that no possible ancestor of the model was trained on.
    """
    weights = [version.weights_sha256 for version in versions]
    lineage = versions[weights.index(card.weights_sha256) :]
    if card.provenance.get("start_weights_sha256") not in set(filter(None, weights)):
        lineage = lineage[:1]

    by_split: dict[str, set[bytes]] = {"train": set(), "val": set(), "test": set()}
    of_each_dataset = {each.dataset_digest: each for each in lineage if each.dataset_digest}
    for version in of_each_dataset.values():
        for digest, split in version.read_splits():
            by_split[split].add(digest)
    return by_split["val"] - by_split["train"]


def base_recipe_then(today: Recipe, stored: Mapping[str, Any]) -> Recipe:
    """What the release that wrote the recipe `stored` chose, where this one chooses `today`."""
    if today.probe and "probe" not in stored:  # Release 0.1 had no probe.
        return replace(RECIPES["finetune"], network="resnet50")
    return today


def hardware_then(
    stored: Mapping[str, Any],
    candidates: Sequence[Hardware],
    recipe_on: Callable[[Hardware], Recipe | None],
) -> Hardware:
    """Versions of releases 0.1 and 0.2 store their recipe, and not their hardware.

    It is the first candidate that leads to that kind of recipe, or else the first of all.
    """

    def kind(recipe: Mapping[str, Any]) -> tuple[str, object]:
        return recipe["name"], recipe.get("frozen_blocks" if recipe.get("probe") else "head_only")

    for hardware in candidates:
        recipe = recipe_on(hardware)
        if recipe and kind(vars(recipe)) == kind(stored):
            return hardware
    return candidates[0]


def fetch_stranded_model(here: Path, there: Path) -> None:
    """After a home had moved, releases 0.1 and 0.2 stored new versions at its former path.

    The arguments are a model's folder in the home and at that path. Its whole run is copied.
    """
    if not here.exists() and there.is_dir():
        with atomic_folder(here.parent) as draft:
            for folder in filter(Path.exists, (here.parent, there.parent)):
                shutil.copytree(folder, draft, dirs_exist_ok=True)


# Datasets


class StoredVariant(NamedTuple):
    """A file of a Roboflow export, as a manifest has it."""

    digest: bytes
    photo: str
    has_group: bool
    split_key: bytes


def roboflow_split_keys(manifests: Iterable[Sequence[StoredVariant]]) -> dict[bytes, bytes]:
    """Releases 0.1 and 0.2 kept no keys, but their manifests show them. The last one counts."""
    keys = {}
    for variants in manifests:
        files = Counter(variant.photo for variant in variants)
        for variant in variants:
            # Release 0.1 scattered a photo's variants, so that photo has no split to keep.
            if variant.has_group or files[variant.photo] == 1:
                keys[variant.digest] = variant.split_key
    return keys
