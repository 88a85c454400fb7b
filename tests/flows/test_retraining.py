"""Four weeks of two models from one models.toml, with a move to another home in the middle.

Workers execute every run. The commands run in this process, to save their imports.
"""

import json
import os
import shutil
from contextlib import contextmanager
from datetime import UTC, datetime
from unittest import mock
from zoneinfo import ZoneInfo

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from pixkiln.tasks.orchestration.servers.prefect_internals import flush_logs_and_events
from tests.support.commands import command_json, run_command
from tests.support.images import colours, picture, write
from tests.support.predictions import rows_in
from tests.support.servers import s3_server, upload
from tests.support.site import Site, wait_for

ZONE = ZoneInfo("Asia/Tokyo")
HOUR = (datetime.now(ZONE).hour + 12) % 24  # So no schedule is due by itself during the test.
SHARED_KEYS = f"""
recipe = "sprint"
image_size = 16
batch_size = 16
epochs = 3
schedule = "0 {HOUR} * * 1"
timezone = "{ZONE}"
"""
TILES = f"""
[models.tiles]
dataset = "tiles"
require_approval = true
{SHARED_KEYS}
[models.tiles.predict]
images = "inbox"
output = "tiles.csv"
append = true
schedule = "0 {HOUR} * * *"
"""
ROOFS = f"""
[models.roofs]
dataset = "s3://photos/roofs"
min_new_images = 6
{SHARED_KEYS}
[models.roofs.predict]
images = "s3://photos/new"
output = "roofs.csv"
schedule = "0 {HOUR} * * *"
"""
ROOFS_WITHOUT_TORCH = """
import json, sys
from pixkiln.flows import train
state = train(**json.loads(sys.argv[1]), return_state=True)
print(state.name, "torch" in sys.modules, state.message)
"""


@contextmanager
def working_on(site):
    """Start the site's stack, and point this process at it."""
    with (
        site.up(),
        mock.patch.dict(os.environ, site.env | site.addresses),
        temporary_settings({PREFECT_API_URL: site.addresses["PREFECT_API_URL"]}),
    ):
        yield site
        flush_logs_and_events()


def play(site, *deployments):
    """Let the next run of each one's schedule be due now. Returns how they ended."""
    runs = []
    for name in deployments:
        waiting = {
            "deployment_id": {"any_": [site.deployment(name)["id"]]},
            "state": {"type": {"any_": ["SCHEDULED"]}},
        }
        query = {"flow_runs": waiting, "sort": "EXPECTED_START_TIME_ASC", "limit": 1}
        (run,) = wait_for(lambda query=query: site.api("POST", "/flow_runs/filter", query))
        assert run["auto_scheduled"]
        assert datetime.fromisoformat(run["expected_start_time"]).astimezone(ZONE).hour == HOUR
        now = {"scheduled_time": datetime.now(UTC).isoformat()}
        due = {"state": {"type": "SCHEDULED", "state_details": now}, "force": True}
        site.api("POST", f"/flow_runs/{run['id']}/set_state", due)
        runs.append(run["id"])
    for run in runs:
        assert site.finish(run)["type"] == "COMPLETED", site.log(run)
    return [site.state(run)["name"] for run in runs]


def refill(inbox, colour, first):
    """The camera uses the same file names every night."""
    shutil.rmtree(inbox, ignore_errors=True)
    write(inbox, {f"{number}.png": picture(first + number, colour) for number in range(3)})


def health(status=0):
    return {model["name"]: model for model in command_json("status", status=status)["models"]}


def standing(models):
    return {name: (model["champion"], model["pending"]) for name, model in models.items()}


def first_two_weeks(site, bucket, file):
    folder = file.parent
    write(folder / "tiles", colours())
    upload(bucket, colours(("green", "blue"), prefix="roofs/"))
    assert len(command_json("deploy", "--models", file)["changes"]) == 4

    # One model's artifacts go to the bucket, and the other's stay in the home.
    site.configure('artifact_root = "s3://photos/mlflow"')
    assert play(site, "train/roofs") == ["Completed"]
    site.configure("")
    assert play(site, "train/tiles") == ["Completed"]
    models = health(status=1)
    assert standing(models) == {"roofs": (1, None), "tiles": (None, 1)}
    assert "pixkiln promote tiles pending" in models["tiles"]["problems"][0]
    run_command("promote", "tiles", "pending", "--by", "owner", "--reason", "The first one")
    refill(folder / "inbox", "red", 100)
    play(site, "predict/tiles")

    # The second week brings a new class of tiles, and too few roofs to train again.
    write(folder / "tiles", colours(("green",)))
    upload(bucket, colours(("green",), each=5, first=30, prefix="roofs/"))
    assert play(site, "train/tiles", "train/roofs") == ["Completed", "Skipped"]
    parameters = json.dumps(site.deployment("train/roofs")["parameters"])
    skipped = site.call("python", "-c", ROOFS_WITHOUT_TORCH, parameters, **site.addresses).stdout
    assert skipped.startswith("Skipped False 5 image(s) are new")
    assert standing(health()) == {"roofs": (1, None), "tiles": (1, 2)}
    assert site.announced("tiles") == [("pending", "1"), ("promoted", "1"), ("pending", "2")]


def last_two_weeks(site, bucket, file):
    folder = file.parent
    assert command_json("deploy", "--models", file)["changes"] == []
    form = {"name": "tiles", "version": "pending", "by": "reviewer", "reason": "It knows green"}
    approval = site.submit("promote/version", **form)
    assert site.finish(approval)["type"] == "COMPLETED", site.log(approval)

    # Most of the third week's roofs have the other class's label.
    swapped = {"green": "blue", "blue": "green"}
    wrong = {f"roofs/{swapped[c]}/{n}.png": picture(n, c) for c in swapped for n in range(40, 130)}
    upload(bucket, wrong | {"new/roof.png": picture(200, "blue")})
    refill(folder / "inbox", "green", 200)
    everything = "train/tiles", "train/roofs", "predict/tiles", "predict/roofs"
    assert play(site, *everything) == ["Skipped", "Completed", "Completed", "Completed"]
    rejected = site.mlflow().get_model_version_by_alias("roofs", "challenger")
    assert "Check the newer labels" in json.loads(rejected.tags["pixkiln.verdict"])["reason"]
    (roof,) = rows_in(folder / "roofs.csv")
    assert (roof["label"], roof["model_version"]) == ("blue", "1")
    assert standing(health()) == {"roofs": (1, None), "tiles": (2, None)}

    # In the fourth week the new champion is withdrawn, and the roofs are given up.
    run_command("rollback", "tiles", "--by", "owner", "--reason", "Too many complaints")
    refill(folder / "inbox", "blue", 300)
    play(site, "predict/tiles")
    rows = [(row["label"], row["model_version"]) for row in rows_in(folder / "tiles.csv")]
    assert rows == [("red", "1")] * 3 + [("green", "2")] * 3 + [("blue", "1")] * 3
    history = command_json("models", "tiles")["history"]
    assert [(entry["version"], entry["by"], entry["reason"]) for entry in history] == [
        (1, "owner", "The first one"),
        (2, "reviewer", "It knows green"),
        (1, "owner", "Too many complaints"),
    ]

    file.write_text(TILES)
    changes = command_json("deploy", "--models", file)["changes"]
    assert [change["action"] for change in changes] == ["delete", "delete"]
    models = health()
    assert standing(models) == {"roofs": (1, None), "tiles": (1, None)}
    assert models["roofs"]["next_training"] is None
    assert datetime.fromisoformat(models["tiles"]["next_training"]).astimezone(ZONE).weekday() == 0
    assert models["tiles"]["last_prediction"] > models["tiles"]["last_training"]


@pytest.mark.full
def test_four_weeks_of_two_models(tmp_path, need):
    file = write(tmp_path / "repository", {"models.toml": (TILES + ROOFS).encode()}) / "models.toml"
    with s3_server(tmp_path, need(shutil.which("minio"), "minio")) as (address, bucket):
        with working_on(Site(tmp_path / "first", AWS_ENDPOINT_URL=address)) as first:
            first_two_weeks(first, bucket, file)
            run_command("backup", tmp_path / "backup.tar")
        shutil.rmtree(first.folder)

        second = Site(tmp_path / "second", AWS_ENDPOINT_URL=address)
        second.pixkiln("restore", tmp_path / "backup.tar")
        with working_on(second):
            last_two_weeks(second, bucket, file)

        stored = bucket.list_objects_v2(Bucket="photos", Prefix="mlflow/")["Contents"]
        assert len([item for item in stored if item["Key"].endswith("/weights.pt")]) == 2
