"""`pixkiln models`, on a local registry."""

import shlex

import pytest

from pixkiln.tasks.config.command_line import train_command
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.registry import connection
from pixkiln.tasks.registry.version import ACCURACY_TAG, COMMAND_TAG, WEIGHTS_TAG
from tests.support.commands import command_json, parameters_from, run_command
from tests.support.constants import set_constants


def test_models_lists_what_is_registered_and_what_is_live(home, monkeypatch):
    set_constants(monkeypatch, registry_page_size=2)
    assert command_json("models") == {"models": []}
    mlflow = connection.client()
    for name in ("tiles", "empty", "Ann's forecast"):
        mlflow.create_registered_model(name)
    for number in (1, 2, 3):
        tags = {WEIGHTS_TAG: "a", ACCURACY_TAG: f"0.{number}"}
        if number == 3:  # The others are as release 0.1 registered them.
            tags[COMMAND_TAG] = "pixkiln train --dataset /tiles"
        mlflow.create_model_version("tiles", str(home), "run", tags)
    mlflow.set_registered_model_alias("tiles", "champion", "2")

    live = {"name": "tiles", "versions": 3, "champion": 2, "accuracy": 0.2}
    assert command_json("models") == {"models": [live]}
    versions = command_json("models", "tiles")["versions"]
    assert [(row["version"], row["aliases"], row["accuracy"]) for row in versions] == [
        (3, [], 0.3),
        (2, ["champion"], 0.2),
        (1, [], 0.1),
    ]
    _, newest, champion, _ = run_command("models", "tiles").stdout.splitlines()
    assert newest.endswith("pixkiln train --dataset /tiles")
    assert champion.split()[:3] == ["2", "champion", "20.00%"]
    assert 'Did you mean "tiles"' in run_command("models", "tile", status=2).stderr


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"dataset": "/my photos/$(date)", "name": "Tiles 2", "group_by": r"^(\d+)_'"},
        {"pretrained": False, "balance": True, "no_promote": True, "lr": 1e-05, "seed": 0},
        {"include": ["*.png", "-a/*"], "label_separator": " ", "augment": "strong"},
    ],
)
def test_a_versions_command_gives_its_parameters_again(values):
    command = train_command(TrainParameters(**values, job_id="old", skip_unchanged=True))
    parsed = parameters_from(*shlex.split(command)[1:])
    assert parsed.model_dump() == TrainParameters(**values).model_dump()


def test_a_versions_command_has_no_password_and_fits_in_a_tag():
    command = train_command(TrainParameters(dataset="https://ann:hunter2@host/a.zip"))
    assert command == "pixkiln train --dataset 'https://ann:***@host/a.zip'"
    assert train_command(TrainParameters(exclude=["a-long-file-name.png"] * 500)) == ""
