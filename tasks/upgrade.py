"""What earlier releases stored, in today's terms.

The code that loads a job or a version calls these, and needs to know no release itself. Old model
cards and decoder version 1 are read in `model_zoo`, because a node has no `tasks`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pixkiln.model_zoo.recipes import RECIPES, Recipe

JOB_LEFTOVERS = ("pixels",)
"""In a job's folder. Releases 0.1 and 0.2 copied the images there for a rented server."""

_LATER_JOB_SETTINGS = {
    "probe": False,
    "frozen_blocks": 0,
    "layer_decay": 1.0,
    "time_limit": None,
    "value_range": None,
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


def base_recipe_then(today: Recipe, stored: Mapping[str, Any]) -> Recipe:
    """What the release that wrote the recipe `stored` chose, where this one chooses `today`."""
    if today.probe and "probe" not in stored:  # Release 0.1 had no probe.
        return replace(RECIPES["finetune"], network="resnet50")
    return today
