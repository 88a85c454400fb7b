"""`pixkiln status`. Its runs are made through Prefect's API, so that nothing has to train."""

from datetime import UTC, datetime, timedelta

import pytest

from pixkiln import flows
from pixkiln.tasks.orchestration.last_prediction import record_prediction
from pixkiln.tasks.planning.naming import dataset_place
from pixkiln.tasks.prediction.rows import PredictResult
from pixkiln.tasks.registry import connection
from pixkiln.tasks.registry.version import PLACE_TAG, WEIGHTS_TAG
from tests.support.commands import command_json, run_command
from tests.support.site import DEAD_ADDRESS, wait_for

MODELS = """
project = "status"
[models.watched]
dataset = "digits"
schedule = "0 3 29 2 *"
timezone = "Asia/Tokyo"
[models.watched.predict]
images = "s3://photos/inbox"
output = "labels.csv"
schedule = "0 1 29 2 *"
"""


def register(name, dataset="digits", **aliases):
    mlflow = connection.client()
    mlflow.create_registered_model(name)
    for _ in range(2):
        tags = {WEIGHTS_TAG: "a", PLACE_TAG: dataset_place(dataset)}
        mlflow.create_model_version(name, "s3://models/a", tags=tags)
    for alias, number in aliases.items():
        mlflow.set_registered_model_alias(name, alias, str(number))


def problems(name, count):
    (model,) = command_json("status", name, status=1 if count else 0)["models"]
    assert len(model["problems"]) == count, model["problems"]
    return " ".join(model["problems"])


def add_run(site, deployment, kind, message=None, **parameters):
    path = f"/deployments/{site.deployment(deployment)['id']}/create_flow_run"
    site.api("POST", path, {"state": {"type": kind, "message": message}, "parameters": parameters})


def test_status_needs_no_server(home):
    assert command_json("status") == {"models": [], "problems": []}
    register("live", champion=1, pending=2)
    register("waiting", pending=2)
    connection.client().create_registered_model("somebody else's")
    live, waiting = command_json("status", status=1)["models"]
    assert (live["champion"], live["pending"], live["problems"]) == (1, 2, [])
    assert live["last_training"] and not (live["next_training"] or live["last_prediction"])
    assert "pixkiln promote waiting pending" in waiting["problems"][0]
    assert "Version 2 waits for approval" in run_command("status", "live").stdout
    assert 'Did you mean "live"' in run_command("status", "liv", status=2).stderr


@pytest.mark.full
def test_a_server_that_is_down_is_a_problem(site):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    register("cut-off", champion=1)
    found = command_json("status", "cut-off", status=1, MLFLOW_TRACKING_URI=DEAD_ADDRESS)
    assert (
        found["models"][0]["problems"] == found["problems"] and "MLflow at" in found["problems"][0]
    )
    with temporary_settings({PREFECT_API_URL: f"{DEAD_ADDRESS}/api"}):
        assert "Prefect at" in problems("cut-off", 1)


@pytest.fixture
def watched(site, tmp_path):
    (tmp_path / "models.toml").write_text(MODELS)
    run_command("deploy", "--models", tmp_path / "models.toml")
    site.api("POST", "/work_pools/", {"name": "deserted", "type": "process"})
    deployments = [site.deployment(f"{flow}/watched") for flow in ("train", "predict")]
    yield deployments
    for deployment in deployments:
        site.api("DELETE", f"/deployments/{deployment['id']}")
    site.api("DELETE", "/work_pools/deserted")


def test_each_problem_is_named_until_it_is_mended(site, watched):
    train, predict = watched
    assert "no version has been trained" in problems("watched", 1)
    register("watched", champion=2)
    (model,) = command_json("status", "watched")["models"]
    assert model["next_training"].endswith("-02-28T18:00:00+00:00")

    # A night's failure is not mended by a success somewhere else.
    add_run(site, "predict/watched", "CRASHED", "The machine is gone.")
    add_run(site, "predict/folder", "COMPLETED", model="watched", images="/other")
    add_run(site, "train/watched", "FAILED", "The disk is full.")
    found = problems("watched", 2)
    assert "crashed. The machine is gone." in found and "failed. The disk is full." in found
    for flow in ("train", "predict"):
        add_run(site, f"{flow}/watched", "COMPLETED")
    problems("watched", 0)

    for source in ({"model": "misspelt"}, {"model": None, "weights": "/gone"}):
        add_run(site, "predict/watched", "FAILED", "No such model.", **source)
        assert "No such model." in problems("watched", 1)
        add_run(site, "predict/watched", "COMPLETED")

    site.api("POST", f"/deployments/{train['id']}/pause_deployment")
    assert "train/watched is paused" in problems("watched", 1)
    site.api("POST", f"/deployments/{train['id']}/resume_deployment")

    moved = {"work_pool_name": "deserted", "work_queue_name": "default"}
    site.api("PATCH", f"/deployments/{predict['id']}", moved)
    due = {"scheduled_time": (datetime.now(UTC) - timedelta(hours=1)).isoformat()}
    late = {"state": {"type": "SCHEDULED", "state_details": due}}
    site.api("POST", f"/deployments/{predict['id']}/create_flow_run", late)
    found = problems("watched", 2)
    assert "No worker serves the schedule of predict/watched" in found and "is overdue" in found

    assert (
        flows.status("watched").models[0].problems
        == command_json("status", "watched", status=1)["models"][0]["problems"]
    )
    page = wait_for(lambda: site.api("GET", "/artifacts/status/latest"))["data"]
    assert "need attention" in page and "is overdue" in page


def test_a_model_without_deployments_shows_its_runs_and_its_drift(site):
    register("b-loose", "/b/loose", champion=1)
    add_run(site, "train/retrain", "FAILED", "No such folder.", dataset="/b/loose")
    assert "No such folder." in problems("b-loose", 1)
    add_run(site, "train/custom", "COMPLETED", dataset="/elsewhere", name="b-loose")

    counts = {"listed": 10, "ignored": 0, "failed": 0}
    scored = {"scored": 10, "decisions": {"accept": 6}, "drift": ["Confidence fell."]}
    night = PredictResult(output="/a.csv", model_version="1", **counts, **scored)
    record_prediction("b-loose", night, is_routine=True)
    trial = PredictResult(output="/b.csv", model_version="1", scored=10, **counts)
    record_prediction("b-loose", trial, is_routine=False)
    assert "drift. Confidence fell." in problems("b-loose", 1)
    run_command("promote", "b-loose", 2)
    (model,) = command_json("status", "b-loose")["models"]
    assert model["review_share"] == pytest.approx(0.4) and model["last_prediction"]
