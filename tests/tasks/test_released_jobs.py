"""A photo job that release 0.1 left unfinished is resumed with its ResNet-50."""

import json
from types import SimpleNamespace

import pytest

from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.settings import Settings
from pixkiln.tasks.jobs import claiming
from pixkiln.tasks.planning.choice import RecipeChooser
from pixkiln.tasks.planning.history import has_released_photo_job

SETTINGS = {"name": "parts", "dataset_digest": "abc", "network": "resnet50"}


def store_job(home, released=True, state="stopped", **settings):
    with claiming.claim(
        SETTINGS | settings,
        job_id="old",
        flow_run_id="a",
        fresh=False,
        run_count=1,
        parameters_digest="",
    ):
        pass
    path = home / "jobs/old/record.json"
    record = json.loads(path.read_text()) | {"state": state}
    if released:
        del record["claims"]
    path.write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("job", "parameters", "expected"),
    [
        ({}, {}, True),
        ({}, {"job_id": "old"}, True),
        ({"state": "done"}, {"job_id": "old"}, True),
        ({"state": "done"}, {}, False),
        ({"released": False}, {}, False),
        ({"name": "other"}, {}, False),
        ({"dataset_digest": "def"}, {}, False),
        ({"network": "resnet18"}, {}, False),
        ({}, {"job_id": "new"}, False),
        ({}, {"fresh": True}, False),
        ({}, {"recipe": "probe"}, False),
    ],
)
def test_which_runs_continue_the_job(home, job, parameters, expected):
    store_job(home, **job)
    request = SimpleNamespace(name="parts", params=TrainParameters(**parameters))
    assert has_released_photo_job(request, SimpleNamespace(digest="abc")) is expected


@pytest.mark.parametrize("gpu", [False, True])
def test_the_released_choice_replaces_a_probe_that_was_chosen_before(gpu):
    chooser = RecipeChooser(TrainParameters(), Settings(), has_gpu=lambda: gpu)
    assert chooser.base_recipe(500, gpu=gpu).name == "probe"
    chooser.choose_as_released()
    recipe = chooser.base_recipe(500, gpu=gpu)
    assert (recipe.name, recipe.network) == ("finetune", "resnet50")
