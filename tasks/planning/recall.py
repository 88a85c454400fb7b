"""Checking, before any training, that enough images will be held out for a target recall."""

import difflib
import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.job import TrainingPlan
from pixkiln.tasks.data import prepared
from pixkiln.tasks.data.prepared import Dataset
from pixkiln.tasks.evaluation.accept_bound import max_target, min_images_to_accept
from pixkiln.tasks.jobs.lineage import job_images
from pixkiln.tasks.jobs.probe_files import out_of_fold_images
from pixkiln.tasks.runtime.text import format_list

log = logging.getLogger(__name__)

_SPLITS = ("train", "val")


def check_target_classes(targets: Mapping[str, float], data: Dataset) -> None:
    for name in targets:
        if name not in data.classes:
            by_folded = {each.casefold(): each for each in data.classes}
            similar = difflib.get_close_matches(name.casefold(), by_folded, n=1)
            hint = f' Did you mean "{by_folded[similar[0]]}"?' if similar else ""
            raise InputError(
                f'target_recall names "{name}", but the classes are '
                f"{format_list(data.classes)}.{hint}"
            )


def with_enough_held_out(
    plan: TrainingPlan, data: Dataset, targets: Mapping[str, float], *, may_freeze: bool
) -> TrainingPlan:
    """The plan, or an error that says how many images are needed.

    A fine-tuned network holds out only the validation images, and a frozen probe all of them. So
    with `may_freeze`, a probe is not fine-tuned if that would leave too few.
    """
    recipe = plan.recipe
    if recipe.keep == "last":
        raise InputError(
            f"The recipe {recipe.name} also trains on the validation images, so none is held out "
            "for target_recall. Set patience, which holds them out, or use another recipe."
        )
    if recipe.probe and recipe.head_only:
        if shortage := _shortage(out_of_fold_images(plan, data), data, targets):
            raise InputError(f"{shortage} Add images of it, or lower target_recall.")
        return plan

    shortage = _shortage(job_images(plan, data).val, data, targets)
    if not shortage:
        return plan
    if not (recipe.probe and may_freeze):
        remedy = "set head_only" if recipe.probe else "set recipe to probe"
        raise InputError(
            f"{shortage} Add images of it, lower target_recall, or {remedy}: a frozen probe holds "
            "out each training image in turn."
        )
    frozen = replace(plan, recipe=replace(recipe, head_only=True))
    with_enough_held_out(frozen, data, targets, may_freeze=False)
    log.info(f"The probe is not fine-tuned, as that holds out only validation images. {shortage}")
    return frozen


def _shortage(
    held_out: NDArray[np.int64], data: Dataset, targets: Mapping[str, float]
) -> str | None:
    labels = prepared.split_rows(data, *_SPLITS)["label"]
    groups = prepared.split_groups(data, *_SPLITS)
    label_matrix = prepared.label_matrix(data)
    for name, target in targets.items():
        is_case = label_matrix[labels, data.classes.index(name)]
        cases = groups[held_out][is_case[held_out]]
        count, needed = len(np.unique(cases)), min_images_to_accept(target)
        if count >= needed:
            continue
        unit = "" if count == len(cases) else ", if a group or near-duplicates count as one"
        text = (
            f'A recall of {target:g} for "{name}" needs {needed:,} held-out images of that class, '
            f"but there are {count:,}{unit}."
        )
        if not count:
            return text
        highest = math.floor(1000 * max_target(count)) / 1000
        return f"{text} Those support a target of at most {highest:g}."
    return None
