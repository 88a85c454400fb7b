"""What `deploy --models` makes of a file, before it calls a server."""

import re
import tomllib

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from pixkiln.deployments.models_file import ModelsFile
from pixkiln.tasks import TrainParameters
from pixkiln.tasks.config.command_line import model_table
from tests.support.commands import command_json, run_command

VALID = """\
[models.tiles]
dataset = "tiles"
include = [
  "*.png",  # schedule = "in a comment"
]
schedule = "0 3 * * 1"
timezone = "Europe/Berlin"

[models.tiles.predict]
images = "inbox"
output = "labels/"
schedule = "0 1 * * *"

[models."roof v2"]
dataset = "s3://photos/roofs"
lr_schedule = "step"
predict = { images = "s3://photos/new", output = "roofs.csv", timezone = "Asia/Tokyo" }
"""


@pytest.fixture
def path(home, tmp_path):
    (tmp_path / "repository/tiles").mkdir(parents=True)
    with temporary_settings({PREFECT_API_URL: ""}):
        yield tmp_path / "repository/models.toml"


@pytest.mark.parametrize(
    "saved", [VALID, "\ufeff" + VALID.replace("\n", "\r\n")], ids=["lf", "bom"]
)
def test_each_model_gets_its_name_its_time_zone_and_paths_from_the_files_folder(path, saved):
    path.write_bytes(saved.encode())
    train, predict, roof, roof_predict = ModelsFile(path).deployments
    assert train.parameters == {
        "dataset": f"{path.parent}/tiles",
        "name": "tiles",
        "include": ["*.png"],
        "skip_unchanged": True,
    }
    assert predict.parameters == {
        "images": [f"{path.parent}/inbox"],
        "model": "tiles",
        "output": f"{path.parent}/labels/",
    }
    assert (predict.keys.schedule, predict.keys.timezone) == ("0 1 * * *", "Europe/Berlin")
    assert (roof.keys.schedule, roof.parameters["schedule"]) == (None, "step")
    assert (roof_predict.name, roof_predict.keys.timezone) == ("predict/roof v2", "Asia/Tokyo")
    assert command_json("deploy", "--models", path, "--dry-run")["changes"] is None


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("timezone = ", "timzone = ", 7, 'Did you mean "timezone"?'),
        ("include", "inclde", 3, 'Did you mean "include"?'),
        ('output = "roofs', 'outptu = "roofs', 17, 'Did you mean "output"?'),
        ("[models.tiles.predict]", "[models.tiles.predicts]", 9, 'Did you mean "predict"?'),
        ("[models.tiles.predict]", "[[models.tiles.predict]]", 9, "must be one table"),
        ('[models."roof v2"]', "[model.roof]", 14, 'Did you mean "models"?'),
        ('lr_schedule = "step"', "top_k = 2", 16, "belongs under [models.NAME.predict]"),
        ('lr_schedule = "step"', 'lr_schedule = "slow"', 16, "lr_schedule is 'slow'"),
        ('lr_schedule = "step"', 'schedule = "step"', 16, "is lr_schedule"),
        ('lr_schedule = "step"', "epochs = -1", 16, "greater than 0"),
        ('lr_schedule = "step"', "epochs = true", 16, "takes a number"),
        ('lr_schedule = "step"', 'recipe = "sprnt"', 16, 'Did you mean "sprint"?'),
        ('lr_schedule = "step"', 'target = "locl"', 16, 'Did you mean "local"?'),
        ('lr_schedule = "step"', "budget = 3", 16, "only to rented servers"),
        ('lr_schedule = "step"', 'name = "tiles"', 16, "Remove name"),
        ('lr_schedule = "step"', 'job_id = "weekly"', 16, "for a single run"),
        ('lr_schedule = "step"', "epochs = ", 16, "is not valid"),
        ("0 1 * * *", "every night", 12, "not a cron expression"),
        ("0 1 * * *", "0 0 30 2 *", 12, "not a cron expression"),
        ("0 1 * * *", "0 0 1 * * *", 12, "not a cron expression"),
        ("Europe/Berlin", "Berlin", 7, 'Did you mean "Europe/Berlin"?'),
        ("roofs.csv", "./labels", 17, "predict/tiles already writes to"),
        ("roofs.csv", "labels/roofs.csv", 17, "predict/tiles already writes to"),
        ("roofs.csv", "roofs.xlsx", 17, "must end in .csv"),
        ('"roof v2"', "cifar", 14, "built-in deployment"),
        ('"roof v2"', "folder", 14, "built-in deployment"),
        ('"roof v2"', '"a/b"', 14, "name is 'a/b'"),
        ('"roof v2"', "tiles", 14, "twice"),
        ('dataset = "tiles"', "", 1, "needs a dataset"),
        ('images = "inbox"', "", 9, "images is required"),
        ("s3://photos/roofs", "ftp://photos/roofs", 15, "https:// or s3://"),
        ("s3://photos/roofs", "https://me:hunter2@127.0.0.1/a.zip", 15, "holds a password"),
    ],
)
def test_a_mistake_is_named_with_its_line(path, old, new, line, message):
    path.write_text(VALID.replace(old, new, 1))
    refusal = run_command("deploy", "--models", path, status=2).stderr
    assert re.findall(r"line (\d+)", refusal) == [str(line)]
    assert message in refusal and "hunter2" not in refusal


def test_a_time_zone_on_the_command_line_is_checked_before_a_server_is_needed(path):
    refusal = run_command("deploy", "--schedule", "0 3 * * 1", "--timezone", "Berlin", status=2)
    assert 'Did you mean "Europe/Berlin"?' in refusal.stderr


def test_all_mistakes_are_named_at_once(path):
    path.write_text(VALID.replace("schedule =", "shedule =").replace("Tokyo", "Kyoto"))
    refusal = run_command("deploy", "--models", path, "--dry-run", status=2).stderr
    assert re.findall(r"line (\d+)", refusal) == ["6", "12", "16", "17"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "is empty"), ('project = "a"', "no table"), ("format_version = 2\nx = 1", "Upgrade")],
)
def test_a_file_that_is_cut_short_or_newer_removes_no_model(path, text, message):
    path.write_text(text)
    assert message in run_command("deploy", "--models", path, status=2).stderr


def test_the_lines_for_a_winner_train_as_it_did(path):
    values = {"lr": 1e-5, "schedule": "step", "group_by": r'"(\d+)_é', "value_range": [0, 4095]}
    winner = TrainParameters(dataset="digits", no_promote=True, job_id="trial-2", **values)
    path.write_text(model_table("v1.2", winner))
    assert list(tomllib.loads(path.read_text())["models"]) == ["v1.2"]
    (train,) = ModelsFile(path).deployments
    assert (
        train.parameters == {"dataset": "digits", "name": "v1.2", "skip_unchanged": True} | values
    )
