"""The predict flow against real servers and workers."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from pixkiln import flows
from pixkiln.tasks._inference.output import Output
from pixkiln.tasks._inference.pending import pending_by_shard
from pixkiln.tasks._storage import store
from pixkiln.tasks._tracking import lookup, registry
from tests.support.images import colours, write
from tests.support.models import make_model
from tests.support.predictions import counts, rows_in
from tests.support.servers import s3_server, upload
from tests.support.site import Site, wait_for
from tests.support.team import kill_with_children, team_server, worker


def shard_runs(site, parent):
    query = {
        "flow_runs": {"parent_flow_run_id": {"any_": [parent]}},
        "sort": "EXPECTED_START_TIME_ASC",
    }
    return site.api("POST", "/flow_runs/filter", query)


def test_a_retry_keeps_its_version_and_the_report_shows_drift(site, tmp_path, monkeypatch):
    data = write(tmp_path / "pinned", colours(each=150))
    for seed in (0, 1):
        flows.train(str(data), epochs=1, batch_size=16, seed=seed)
    registry.make_champion(registry.require("pinned", 1))
    images, output = tmp_path / "in", tmp_path / "rows.csv"
    images.mkdir()
    run = site.submit("predict/folder", images=str(images), model="pinned", output=str(output))
    assert "There is no image" in site.finish(run)["message"]

    registry.make_champion(registry.require("pinned", 2))
    write(images, colours(["red"], each=200, first=500))
    site.retry(run)
    assert site.finish(run)["type"] == "COMPLETED"
    assert {(row["label"], row["model_version"]) for row in rows_in(output)} == {("red", "1")}
    (page,) = (a["data"] for a in site.of_run("artifacts", run) if a["key"] == "predictions")
    assert "**Drift.**" in page and "The test split" in page and "Least confident" in page
    assert len(site.of_run("task_runs", run)) < 10
    wait_for(lambda: ("drifted", "1") in site.announced("pinned"), 60)

    write(images, colours(["blue"], each=50, first=500))
    later = flows.predict(str(images), model="pinned", output=str(output))
    assert counts(later) == (50, 200, 0, 0) and "the last run" in later.drift[-1]

    # The quick look-up, through the server and through the database, follows the alias too.
    for _ in range(2):
        for which in ("champion", 1):
            registry.refresh_snapshot()
            assert lookup.find_cached("pinned", which)[0] == registry.find("pinned", which)
        assert lookup.find_cached("pinned", "nobody") is None
        monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def test_shards_do_not_deadlock_on_a_pool_with_one_slot(site, tmp_path):
    images, output = write(tmp_path / "in", colours(each=200)), tmp_path / "rows.jsonl"
    where = {"images": str(images), "model": str(make_model(tmp_path / "m")), "output": str(output)}
    site.api("PATCH", "/work_pools/cpu", {"concurrency_limit": 1})
    try:
        run = site.submit("predict/folder", shards=3, **where)
        assert site.finish(run)["type"] == "COMPLETED"
    finally:
        site.api("PATCH", "/work_pools/cpu", {"concurrency_limit": None})
    assert [child["state_type"] for child in shard_runs(site, run)] == ["CANCELLED"] * 2
    assert [row["path"] for row in rows_in(output)] == sorted(map(str, images.glob("*/*")))


@pytest.fixture
def night(tmp_path, need, monkeypatch):
    """1,100 objects in MinIO, and a model that is slow enough to be interrupted."""
    with s3_server(tmp_path, need(shutil.which("minio"), "minio")) as (address, bucket):
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        files = colours(each=550, prefix="in/")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda item: upload(bucket, dict([item])), files.items()))
        model = make_model(tmp_path / "model", network="resnet18", size=224)
        # A shard must start while work is left.
        site = Site(tmp_path, poll_seconds=1, AWS_ENDPOINT_URL=address)
        output = Output("s3://photos/rows.csv")

        def check_rows():
            (tmp_path / "rows.csv").write_bytes(store.read(output.location))
            rows = [(row["path"], row["status"]) for row in rows_in(tmp_path / "rows.csv")]
            assert rows == [(f"s3://photos/{name}", "ok") for name in sorted(files)]

        yield site, model, output, check_rows


@pytest.mark.full
def test_a_kill_and_a_rerun_and_a_wrong_key(night, tmp_path):
    site, _, output, check_rows = night
    model = make_model(tmp_path / "quicker", network="resnet18", size=128)
    command = "predict", "s3://photos/in", "--model", model, "--output", output.location
    refused = site.pixkiln(*command, status=1, AWS_SECRET_ACCESS_KEY="wrong")
    assert "AWS_" in refused.stderr and "Traceback" not in refused.stderr
    first = site.spawn("pixkiln", *command)
    wait_for(lambda: len(store.names_in(output.parts)) > 2)
    first.kill()
    first.communicate()
    wait_for(lambda: not site.processes(), 30, "end of its helpers")
    assert store.read(output.location) is None
    scored, reused, *_ = counts(site.json(*command))
    assert scored and reused and scored + reused == 1100
    check_rows()


@pytest.mark.full
def test_two_workers_on_postgresql_share_shards_while_one_dies(night, need):
    site, model, output, check_rows = night
    need(shutil.which("initdb"), "PostgreSQL")
    site.configure("[jobs]\nshard_wait_seconds = 60")
    with team_server(site), worker(site, "one"):
        where = {"images": "s3://photos/in", "model": str(model), "output": output.location}
        run = site.submit("predict/folder", shards=2, **where)
        wait_for(lambda: site.state(run)["type"] == "PENDING")
        with worker(site, "two") as second:
            wait_for(lambda: shard_runs(site, run))
            attempt = output.read_index().attempt
            whole = len(pending_by_shard(output, attempt)[1])
            wait_for(lambda: len(pending_by_shard(output, attempt)[1]) < whole)
            kill_with_children(second)
        assert site.finish(run)["type"] == "COMPLETED"
        assert [child["state_type"] for child in shard_runs(site, run)] == ["CRASHED"]
        log = site.log_with(run, "were scored")
        assert "Taking over shard 1: it has written no part" in log and "1,100 were scored" in log
    check_rows()


@pytest.mark.full
def test_a_shard_whose_run_crashes_is_started_again(night):
    site, model, output, check_rows = night
    with site:
        where = {"images": "s3://photos/in", "model": str(model), "output": output.location}
        run = site.up().submit("predict/folder", shards=2, **where)
        wait_for(lambda: [c for c in shard_runs(site, run) if c["state_type"] == "RUNNING"])
        max(site.flows(), key=lambda process: process.create_time()).kill()
        assert site.finish(run)["type"] == "COMPLETED"
        first, second = shard_runs(site, run)
        assert first["state_type"] == "CRASHED" and site.finish(second["id"])["type"] == "COMPLETED"
    check_rows()
