"""What earlier releases stored, in today's terms."""

from dataclasses import asdict

from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.tasks import upgrade


def test_a_later_setting_is_stored_only_where_it_is_used():
    first = {"lr": 0.1, "start_weights": None}
    unused = {"probe": False, "frozen_blocks": 0, "layer_decay": 1.0, "value_range": None}
    assert upgrade.comparable_job_settings(first | unused | {"time_limit": None}) == first
    limited = upgrade.comparable_job_settings(first | unused | {"time_limit": 5})
    assert limited == first | {"time_limit": 5}


def test_a_version_from_before_the_probe_is_compared_with_a_resnet_50():
    stored = asdict(RECIPES["finetune"])
    assert upgrade.base_recipe_then(RECIPES["probe"], stored) == RECIPES["probe"]
    del stored["probe"]
    then = upgrade.base_recipe_then(RECIPES["probe"], stored)
    assert (then.name, then.network) == ("finetune", "resnet50")
    assert upgrade.base_recipe_then(RECIPES["sprint"], stored) == RECIPES["sprint"]
