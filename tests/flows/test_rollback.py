"""Changing the champion by hand: double clicks, retries, aliases, and the lock."""

import uuid

import pytest

from pixkiln import flows
from pixkiln.tasks.registry import connection
from pixkiln.tasks.registry.registry import Registry
from tests.support.commands import command_json, run_command
from tests.support.constants import set_constants
from tests.support.site import Site, suspended, wait_for


def register(name, **aliases):
    """Three versions. A promotion reads none of their files."""
    mlflow = connection.client()
    mlflow.create_registered_model(name)
    for _ in range(3):
        run = uuid.uuid4().hex
        mlflow.create_model_version(name, f"s3://models/{run}", tags={"run": run})
    for alias, number in aliases.items():
        mlflow.set_registered_model_alias(name, alias, str(number))


def aliases(name):
    stored = connection.client().get_registered_model(name).aliases
    return {alias: int(number) for alias, number in stored.items()}


def test_a_double_click_and_a_retry_roll_back_once_and_a_later_run_rolls_back_again(site):
    register("clicked", champion=2, previous=1)
    runs = [site.submit("promote/version", name="clicked", version="previous") for _ in range(2)]
    assert [site.finish(run)["type"] for run in runs] == ["COMPLETED"] * 2
    assert aliases("clicked") == {"champion": 1, "previous": 2}
    page = "Version 1 is the champion of clicked, in place of version 2."
    pages = sorted(site.of_run("artifacts", run)[0]["data"] for run in runs)
    assert pages == [page, f"{page} It was already, so nothing was changed."]

    site.retry(runs[0])
    wait_for(lambda: site.run(runs[0])["run_count"] == 2)
    assert site.finish(runs[0])["type"] == "COMPLETED"
    assert aliases("clicked") == {"champion": 1, "previous": 2}
    assert site.announced("clicked") == [("promoted", "1")]

    assert flows.promote("clicked", version="previous") == 2


def test_a_waiting_rollback_does_not_undo_what_happened_since(site):
    register("overtaken", champion=2, previous=1)
    worker = site.service("cpu-worker")
    with suspended([worker]):
        run = site.submit("promote/version", name="overtaken", version="previous")
        assert flows.promote("overtaken", version=3) == 3
    state = site.finish(run)
    assert state["type"] == "FAILED" and "version 3 became the champion" in state["message"]
    assert aliases("overtaken") == {"champion": 3, "previous": 2}


def test_the_challenger_is_promoted_by_the_flow_and_by_the_command(site):
    register("contested", champion=1, challenger=2)
    assert flows.promote("contested", version="challenger") == 2
    connection.client().set_registered_model_alias("contested", "challenger", "3")
    printed = run_command("promote", "contested", "challenger").stdout
    assert printed == "Version 3 is the champion of contested, in place of version 2.\n"
    assert aliases("contested") == {"champion": 3, "previous": 2}
    assert command_json("promote", "contested", "previous")["version"] == 2
    assert "Give a number" in run_command("promote", "contested", "best", status=2).stderr
    assert "No model" in run_command("promote", "contestd", 1, status=2).stderr
    assert not connection.client().search_registered_models("name = 'contestd'")


@pytest.mark.full
def test_homes_that_share_only_a_registry_take_turns(home, tmp_path, monkeypatch):
    """Neither has a Prefect server."""
    uri = f"sqlite:///{tmp_path}/registry.db"
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", uri)
    register("turns", champion=1)
    other_home = Site(tmp_path / "other", MLFLOW_REGISTRY_URI=uri)
    with Registry().lock("turns"):
        other = other_home.spawn("pixkiln", "promote", "turns", 2)
        assert "Waiting for another run" in other.stderr.readline()
        assert aliases("turns") == {"champion": 1}
        connection.client().set_registered_model_alias("turns", "champion", "3")
    assert "in place of version 3" in other.communicate()[0]

    # A holder that was killed leaves its tag behind.
    connection.client().set_registered_model_tag("turns", "pixkiln.lock.killed", "1")
    set_constants(monkeypatch, registry_lock_poll_seconds=0)
    assert command_json("rollback", "turns")["version"] == 3
    assert not any(
        ".lock." in key for key in connection.client().get_registered_model("turns").tags
    )
