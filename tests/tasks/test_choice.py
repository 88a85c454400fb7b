from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

from pixkiln.model_zoo.card import read_card
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.recipes import LARGE_CONVNET, RECIPES
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.settings import Settings, load_settings
from pixkiln.tasks.planning import time_limit
from pixkiln.tasks.planning.choice import RecipeChooser
from pixkiln.tasks.planning.fitting import fit_recipe, unused_parameters
from pixkiln.tasks.planning.plan import make_plan
from tests.support.models import make_model


def choose(side=32, gpu=False, images=45_000, classes=("cat", "dog"), **parameters):
    spec, settings = TrainParameters(**parameters).model_spec(), Settings()
    chooser = RecipeChooser(spec, settings, has_gpu=lambda: gpu)
    size = chooser.preprocessing(side, images).size
    base = chooser.base_recipe(side, gpu=gpu)
    facts = {"classes": classes, "images": images, "gpu": gpu, "has_start": base.name == "finetune"}
    facts["has_time_to_fine_tune"] = chooser.has_time_to_fine_tune
    recipe = fit_recipe(base, spec, network=spec.model or base.network, **facts)
    return recipe, size


@pytest.mark.parametrize(
    ("case", "name", "size", "head_only"),
    [
        ({}, "sprint", 32, False),
        ({"gpu": True}, "speedrun", 32, False),
        ({"side": 8}, "sprint", 16, False),
        ({"side": 500}, "probe", 224, True),
        ({"side": 500, "gpu": True}, "probe", 224, False),
        ({"side": 500, "gpu": True, "head_only": True}, "probe", 224, True),
        ({"side": 500, "gpu": True, "recipe": "probe"}, "probe", 224, True),
        ({"side": 500, "gpu": True, "recipe": "compact"}, "compact", 224, True),
        ({"side": 500, "recipe": "compact", "model": "dinov2_small"}, "compact", 84, True),
        ({"side": 500, "recipe": "compact", "image_size": 112}, "compact", 112, True),
        ({"side": 500, "head_only": False}, "probe", 224, False),
        ({"side": 500, "model": "resnet50"}, "finetune", 224, True),
        ({"side": 500, "gpu": True, "strategy": "fsdp"}, "finetune", 224, False),
        ({"model": "dinov2_base"}, "probe", 112, True),
        ({"side": 500, "pretrained": False}, "resnet", 224, False),
        ({"model": "resnet50"}, "resnet", 32, False),
        ({"model": "resnet18", "pretrained": True, "gpu": True}, "finetune", 96, False),
        ({"side": 500, "recipe": "tutorial"}, "tutorial", 32, False),
    ],
)
def test_what_is_chosen(case, name, size, head_only):
    recipe, found = choose(**case)
    assert (recipe.name, found, recipe.head_only) == (name, size, head_only)


@pytest.mark.parametrize(
    ("case", "network", "size", "head_only"),
    [
        ({"time_limit_minutes": 0.1}, "dinov2_small", 56, True),
        ({"time_limit_minutes": 1.5}, "dinov2_small", 112, True),
        ({"time_limit_minutes": 4}, "dinov2_small", 224, True),
        ({"time_limit_minutes": 12}, "dinov2_base", 224, True),
        ({"time_limit_minutes": 30}, "dinov2_base", 224, False),
        ({"time_limit_minutes": 12, "model": "dinov2_small"}, "dinov2_small", 224, False),
        ({"time_limit_minutes": 1, "image_size": 280}, "dinov2_small", 280, True),
        ({"time_limit_minutes": 1, "gpu": True}, "dinov2_base", 224, False),
    ],
)
def test_a_time_limit_gives_the_best_probe_that_fits(
    home, monkeypatch, case, network, size, head_only
):
    monkeypatch.setattr(time_limit, "seconds_per_image", lambda card: 0.1)
    recipe, found = choose(side=500, images=1200, **case)
    assert (recipe.network, found, recipe.head_only) == (network, size, head_only)


def test_fine_tuning_on_gpus_takes_batches_that_eight_can_share():
    many, _ = choose(side=500, gpu=True, images=5000)
    few, _ = choose(side=500, gpu=True, images=640)
    assert (many.batch_size, many.lr) == (128, 2 * RECIPES["probe"].lr)
    assert (few.batch_size, few.lr) == (32, RECIPES["probe"].lr)


def test_a_run_that_resumes_chooses_the_same_on_a_busier_machine(home, monkeypatch):
    speeds = iter([0.1, 10])
    monkeypatch.setattr(time_limit, "seconds_per_image", lambda card: next(speeds))
    case = {"side": 500, "images": 1200, "time_limit_minutes": 30}
    assert choose(**case) == choose(**case)


def test_a_time_limit_lengthens_only_auto():
    assert choose(time_limit_minutes=30)[0].epochs > RECIPES["sprint"].epochs
    assert choose(time_limit_minutes=30, epochs=2)[0].epochs == 2
    assert choose(time_limit_minutes=30, recipe="sprint")[0] == RECIPES["sprint"]


def test_auto_leaves_cifar_to_the_recipe_and_fits_small_data():
    assert choose()[0] == choose(recipe="sprint")[0] == RECIPES["sprint"]
    assert choose(gpu=True)[0] == RECIPES["speedrun"]
    small, _ = choose(images=1200, classes="0123456789")
    assert (small.batch_size, small.epochs, small.mirror, small.views) == (60, 15, "never", "plain")


def test_given_values_win_and_zero_is_a_value():
    recipe, _ = choose(recipe="resnet", epochs=2, weight_decay=0, optimizer="adamw")
    assert (recipe.epochs, recipe.weight_decay, recipe.lr, recipe.mix) == (2, 0, 1e-3, False)


def test_long_runs_mix_and_average_unless_nothing_may_be_hidden():
    long, _ = choose(recipe="resnet", epochs=200)
    assert long.mix and long.average_decay
    whole, _ = choose(recipe="resnet", epochs=200, augment="no_crop")
    assert (whole.mix, whole.shift, whole.crop_area, whole.mirror) == (False, 0, 1, "random")
    unturned, _ = choose(recipe="speedrun", augment="no_flip")
    assert (unturned.mirror, unturned.views, unturned.shift) == ("never", "plain", 2)


def test_a_sites_recipe(home):
    (home / "pixkiln.toml").write_bytes(
        '[recipes.long]\r\nbase = "resnet"\r\nepochs = 90\r\nmix = true\r\n'.encode("utf-8-sig")
    )
    recipe = load_settings().recipe("long")
    assert (recipe.epochs, recipe.mix, recipe.optimizer) == (90, True, "sgd")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[jobs]\nstall_second = 5",
            '"jobs.stall_second" is not a setting. Did you mean "stall_seconds"',
        ),
        ("[jobs\n", "is not valid.*line 1"),
        ("format_version = 9\nnew = 1", "Upgrade pixkiln"),
        ('[recipes.mine]\nbase = "resnet"\nepoch = 3', 'recipes.mine, "epoch" is not a setting'),
        ('[recipes.mine]\nbase = "resnet"\nepochs = "x"', "epochs is 'x'"),
        ('[recipes.mine]\nbase = "resnet"\nbatch_size = 0', "batch_size is 0"),
        ('[recipes.mine]\nbase = "resnet"\nwarmup = 5', "warmup is 5"),
    ],
)
def test_a_mistake_in_the_settings_is_named_by_key(home, text, message):
    (home / "pixkiln.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_settings().recipe("mine")


def test_a_sites_compact_recipe_on_dinov2_stays_small(home):
    (home / "pixkiln.toml").write_text('[recipes.mine]\nbase = "compact"\nnetwork = "dinov2_base"')
    assert load_settings().recipe("mine").image_size == 84


def test_compact_refuses_to_start_from_another_network(home, tmp_path):
    start = make_model(tmp_path / "champion")
    chooser = RecipeChooser(
        TrainParameters(recipe="compact").model_spec(), Settings(), read_card(start)
    )
    with pytest.raises(InputError, match="compact needs a mobilenet"):
        make_plan(chooser, SimpleNamespace(side=500), start, gpu=False)


@pytest.mark.parametrize("earlier", [RECIPES["convnet"], LARGE_CONVNET])
def test_a_warm_start_from_a_convnet_is_a_convnet_with_its_turns(tmp_path, earlier):
    earlier = replace(earlier, rotation=180.0, views="turns")
    card = read_card(make_model(tmp_path / "champion"))
    card = replace(card, network=earlier.network, provenance={"recipe": asdict(earlier)})
    chooser = RecipeChooser(TrainParameters().model_spec(), Settings(), card)
    assert chooser.base_recipe(64, gpu=False) == earlier


def test_parameters_that_a_frozen_probe_does_not_read_are_named():
    def unused(**parameters):
        recipe, _ = choose(side=500, **parameters)
        return unused_parameters(recipe, TrainParameters(**parameters).model_spec())

    assert unused(lr=0.05, epochs=3, seed=1, balance=True) == ["epochs", "lr"]
    assert unused(lr=0.05, head_only=False) == unused() == []


@pytest.mark.parametrize(
    "text", ['[label_studio]\ntoken = ["s3cr3t"]', '[[label_studio]]\ntoken = "s3cr3t"']
)
def test_a_mistake_in_the_settings_does_not_show_a_token(tmp_path, monkeypatch, text):
    (tmp_path / "site.toml").write_text(text)
    monkeypatch.setenv("PIXKILN_CONFIG", str(tmp_path / "site.toml"))
    with pytest.raises(InputError, match=r"label_studio\S* is not valid") as error:
        load_settings()
    assert "s3cr3t" not in str(error.value)
