"""Four weeks of a team that drops images into a bucket."""

import json
import shutil

import pytest

from tests.support.images import digits
from tests.support.servers import s3_server, upload
from tests.support.site import Site, wait_for

SOURCE = "s3://photos/numbers"
WITHOUT_TORCH = f"""
import sys
from pixkiln.flows import train
state = train("{SOURCE}", skip_unchanged=True, return_state=True, **eval(sys.argv[1]))
print(state.name, "torch" in sys.modules, state.message)
"""


def photos(numbers, shift=0):
    every = digits()
    return {f"numbers/{(int(every[n][0]) + shift) % 10}/{n}.png": every[n][1] for n in numbers}


def keys(bucket, prefix):
    pages = bucket.get_paginator("list_objects_v2").paginate(Bucket="photos", Prefix=prefix)
    return {item["Key"] for page in pages for item in page.get("Contents", ())}


def by_hand(site):
    return site.submit("train/retrain")


def by_the_schedule(site):
    site.pixkiln("deploy", "--cron", "* * * * *")
    begun = {"flow_runs": {"state": {"type": {"any_": ["PENDING", "RUNNING"]}}}}
    (run,) = wait_for(lambda: site.api("POST", "/flow_runs/filter", begun))
    retrain = site.deployment("train/retrain")
    (schedule,) = retrain["schedules"]
    site.api("PATCH", f"/deployments/{retrain['id']}/schedules/{schedule['id']}", {"active": False})
    assert run["auto_scheduled"]
    return run["id"]


@pytest.mark.full
def test_four_weeks_of_retraining_from_a_bucket(tmp_path, need):
    minio = need(shutil.which("minio"), "minio")
    with (
        s3_server(tmp_path, minio) as (address, bucket),
        Site(tmp_path, 'artifact_root = "s3://photos/mlflow"', AWS_ENDPOINT_URL=address) as site,
    ):
        site.up().pixkiln("deploy", "--retrain-dataset", SOURCE, "--cron", "0 0 29 2 *")

        def week(start=by_hand):
            run = start(site)
            state = site.finish(run)
            assert state["type"] == "COMPLETED", site.log(run)
            aliases = site.mlflow().get_registered_model("numbers").aliases
            return state["name"], {alias: int(number) for alias, number in aliases.items()}

        def verdict(number):
            tags = site.mlflow().get_model_version("numbers", number).tags
            return json.loads(tags["pixkiln.verdict"])["reason"]

        def attempt(**parameters):
            return site.call("python", "-c", WITHOUT_TORCH, parameters, **site.addresses).stdout

        upload(bucket, photos(range(100)))
        assert week() == ("Completed", {"champion": 1})

        assert week() == ("Skipped", {"champion": 1})
        upload(bucket, photos(range(100, 105)))
        assert attempt(min_new_images=6).startswith("Skipped False 5 image(s) are new")

        upload(bucket, photos(range(105, 500)))
        promoted = {"champion": 2, "previous": 1}
        assert week(by_the_schedule) == ("Completed", promoted)
        assert verdict(2).startswith("Better than the champion")
        assert attempt().startswith("Skipped False Data and settings are unchanged")

        upload(bucket, photos(range(500, 700), shift=1) | photos(range(700, 800), shift=2))
        assert week() == ("Completed", promoted | {"challenger": 3})
        assert "Check the newer labels" in verdict(3)

        shutil.rmtree(site.home / "cache")
        assert site.json("rollback", "numbers")["version"] == 1
        answer = site.json("predict", f"{SOURCE}/0/0.png", "--model", "numbers")
        assert (answer["model_version"], answer["predictions"][0]["label"]) == ("1", "0")
        assert len([key for key in keys(bucket, "mlflow/") if key.endswith("/weights.pt")]) == 3
        assert len(keys(bucket, "numbers")) == 800
