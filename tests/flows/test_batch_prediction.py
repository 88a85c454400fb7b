"""The predict flow against real servers and workers."""

import hashlib
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from pixkiln import flows
from pixkiln.tasks.orchestration.client import call_prefect
from pixkiln.tasks.orchestration.last_prediction import read_last_predictions
from pixkiln.tasks.prediction.output import Output
from pixkiln.tasks.prediction.pending import pending_by_shard
from pixkiln.tasks.registry import lookup
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.storage import store
from tests.support.commands import command_json, run_command
from tests.support.gated_model import GatedModel, numbered_images
from tests.support.images import colours, picture, write
from tests.support.models import make_model
from tests.support.predictions import counts, rows_in
from tests.support.servers import s3_server, upload
from tests.support.site import Site, wait_for
from tests.support.team import kill_with_children, team_server, worker

IMAGES = 1100  # More than one page of an S3 listing.
LAST = IMAGES - 1
OUTPUT = "s3://photos/rows.csv"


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
    Registry().make_champion(Registry().require("pinned", 1))
    images = tmp_path / "in"
    output = tmp_path / "rows.csv"
    images.mkdir()
    run = site.submit("predict/folder", images=str(images), model="pinned", output=str(output))
    assert "There is no image" in site.finish(run)["message"]

    Registry().make_champion(Registry().require("pinned", 2))
    write(images, colours(["red"], each=200, first=500))
    site.retry(run)
    assert site.finish(run)["type"] == "COMPLETED"
    assert {(row["label"], row["model_version"]) for row in rows_in(output)} == {("red", "1")}
    (page,) = (a["data"] for a in site.of_run("artifacts", run) if a["key"] == "predictions")
    assert "**Drift.**" in page and "The test split" in page and "Images to label" in page
    assert len(site.of_run("task_runs", run)) < 10
    wait_for(lambda: ("drifted", "1") in site.announced("pinned"), 60)

    write(images, colours(["blue"], each=50, first=500))
    later = flows.predict(str(images), model="pinned", output=str(output))
    assert counts(later) == (50, 200, 0, 0) and "the last run" in later.drift[-1]

    def check_quick_lookup():
        for alias_or_number in ("champion", 1):
            version, _ = lookup.find_cached("pinned", alias_or_number)
            assert version == Registry().find("pinned", alias_or_number)
        assert lookup.find_cached("pinned", "nobody") is None

    check_quick_lookup()  # Through the server.
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    Registry().refresh_snapshot()
    check_quick_lookup()  # Through the snapshot of the local store.
    Registry().make_champion(Registry().require("pinned", 1))
    assert lookup.find_cached("pinned", "champion") is None  # A stale snapshot gives no answer.


def test_after_a_rollback_the_page_counts_the_rows_by_version(site, tmp_path):
    data = write(tmp_path / "undone", colours(each=30))
    for seed in (0, 1):
        flows.train(str(data), epochs=1, batch_size=16, seed=seed)
    images = write(tmp_path / "in", colours(["red"], each=3, first=500))
    output = tmp_path / "rows.csv"
    command = "predict", images, "--model", "undone", "--output", output

    def last_page():
        artifacts = site.of_run("artifacts", runs_on(site, output)[-1]["id"])
        (page,) = (artifact["data"] for artifact in artifacts if artifact["key"] == "predictions")
        return page.replace("\\", "")

    for version in (1, 2):
        Registry().make_champion(Registry().require("undone", version))
    assert command_json(*command)["versions"] == {"2": 3}
    rows_of_version_2 = rows_in(output)

    run_command("rollback", "undone")
    write(images, {"new.png": picture(600)})
    assert command_json(*command)["versions"] == {"1": 1, "2": 3}
    page = last_page()
    assert page.startswith("# Predictions of undone\n")
    assert "| 2 | 3 |" in page and "| 1 | 1 |" in page
    assert "rescore turned on in the form" in page and "--rescore" in page
    log = site.log_with(runs_on(site, output)[-1]["id"], "--rescore")
    assert "3 row(s) of version 2, 1 row(s) of version 1" in log

    rescored = command_json(*command, "--rescore")
    assert (counts(rescored), rescored["versions"]) == ((3, 1, 0, 0), {"1": 4})
    assert rows_in(*rescored["dropped_files"]) == rows_of_version_2
    assert "rescore" not in last_page()


def test_an_inbox_that_is_refilled_under_the_same_names_loses_no_row(site, tmp_path):
    output = tmp_path / "rows.csv"
    command = "predict", tmp_path / "in", "--model", make_model(tmp_path / "m")
    nights = [{f"IMG_{n}.png": picture(10 * night + n) for n in range(3)} for night in range(3)]
    earlier_rows = []
    for photos in nights:
        write(tmp_path / "in", photos)
        result = command_json(*command, "--output", output)
        assert (counts(result), result["dropped"]) == ((3, 0, 0, 0), len(earlier_rows))
        assert [row for file in result["dropped_files"] for row in rows_in(file)] == earlier_rows
        earlier_rows = rows_in(output)

    digests = [hashlib.sha256(photo).hexdigest() for night in nights for photo in night.values()]
    tables = [*tmp_path.glob("rows.csv.pixkiln/dropped-*"), output]
    assert sorted(row["sha256"] for table in tables for row in rows_in(table)) == sorted(digests)
    assert [row["sha256"] for row in command_json(*command)["predictions"]] == digests[-3:]


def test_a_scheduled_night_has_its_own_date_and_status_outlasts_an_empty_night(site, tmp_path):
    model = make_model(tmp_path / "m")
    run = site.mlflow().create_run("0").info.run_id
    Registry().register("nightly", run, model=model, files=[], tags={})
    inbox = write(tmp_path / "in", colours(each=2))
    parameters = {"images": str(inbox), "model": "nightly/1", "append": True}
    folder = site.deployment("predict/folder")
    schedule = {"cron": "30 0 * * *", "timezone": "Pacific/Auckland"}
    copy = {
        key: folder[key] for key in ("flow_id", "entrypoint", "work_pool_name", "job_variables")
    }
    copy |= {"name": "dated", "schedules": [{"schedule": schedule, "active": False}]}
    deployment = site.api("POST", "/deployments/", copy | {"pull_steps": []})["id"]
    due = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2026-02-28T11:30:00Z"}}
    body = {"state": due, "parameters": parameters | {"output": f"{tmp_path}/{{date}}.csv"}}
    run = site.api("POST", f"/deployments/{deployment}/create_flow_run", body)["id"]
    assert site.finish(run)["type"] == "COMPLETED"
    site.api("DELETE", f"/deployments/{deployment}")
    assert len(rows_in(tmp_path / "2026-03-01.csv")) == 4

    command = "predict", inbox / "*.jpg", "--model", "nightly/1", "--append"
    result = command_json(*command, "--output", tmp_path / "{date}.csv")
    assert result["listed"] == 0 and re.fullmatch(r".*/[\d-]{10}\.csv", result["output"])
    (last,) = call_prefect(lambda client: read_last_predictions(client, ["nightly", "x"])).values()
    assert (last.scored, last.version) == (4, "1") and last.scored_at < last.time
    assert "append needs an output" in run_command(*command, status=2).stderr


def runs_on(site, output):
    """The flow runs that were given this output, oldest first."""
    query = {"flows": {"name": {"any_": ["predict"]}}, "sort": "EXPECTED_START_TIME_ASC"}
    runs = site.api("POST", "/flow_runs/filter", query)
    return [run for run in runs if run["parameters"].get("output") == str(output)]


def test_a_run_in_which_every_image_fails_is_failed_and_so_is_its_rerun(site, tmp_path):
    images = write(tmp_path / "in", {"a.png": b"", "b.png": b"<html>", "notes.txt": b"x"})
    output = tmp_path / "rows.csv"
    command = "predict", images, "--model", make_model(tmp_path / "m"), "--output", output
    for _ in range(2):
        failure = run_command(*command, status=1)
        assert f"all 2 failed, such as {images}/a.png: empty file" in failure.stderr
        assert [row["status"] for row in rows_in(output)] == ["error"] * 2

    write(images, colours(["red"], each=1))
    run_command(*command)
    runs = runs_on(site, output)
    assert [run["state_type"] for run in runs] == ["FAILED", "FAILED", "COMPLETED"]
    artifacts = site.of_run("artifacts", runs[1]["id"])
    (page,) = (artifact["data"] for artifact in artifacts if artifact["key"] == "predictions")
    assert "/in/b.png" in page


def test_more_files_than_fit_in_prefects_parameters_work_in_shards_too(site, tmp_path):
    """A shell's glob over a large folder (PrefectHQ/prefect 9947). Long names keep this quick."""
    folder = tmp_path.joinpath(*["d" * 200] * 4)
    write(folder, {f"{number:03}.png": picture(0) for number in range(700)})
    files = sorted(map(str, folder.iterdir()))
    assert sum(map(len, files)) > 512 * 1024
    output = tmp_path / "rows.csv"
    model = make_model(tmp_path / "m")
    run_command("predict", *files, "--model", model, "--output", output, "--shards", 2)
    assert [row["path"] for row in rows_in(output)] == files

    run, shard = runs_on(site, output)
    assert shard["parameters"]["images"] == run["parameters"]["images"]
    # A retry starts from the parameters that Prefect has stored.
    assert counts(flows.predict(**run["parameters"])) == (0, 700, 0, 0)


def test_shards_do_not_deadlock_on_a_pool_with_one_slot(site, tmp_path):
    images = write(tmp_path / "in", colours(each=200))
    output = tmp_path / "rows.jsonl"
    where = {"images": str(images), "model": str(make_model(tmp_path / "m")), "output": str(output)}
    site.api("PATCH", "/work_pools/cpu", {"concurrency_limit": 1})
    try:
        run = site.submit("predict/folder", shards=3, **where)
        assert site.finish(run)["type"] == "COMPLETED"
    finally:
        site.api("PATCH", "/work_pools/cpu", {"concurrency_limit": None})
    assert [child["state_type"] for child in shard_runs(site, run)] == ["CANCELLED"] * 2
    assert [row["path"] for row in rows_in(output)] == sorted(map(str, images.glob("*/*")))


def test_a_shard_whose_run_crashes_is_taken_over(site, tmp_path):
    files = numbered_images(IMAGES, {0: "green", LAST: "green"})  # Green holds up both shards.
    write(tmp_path, files)
    model = GatedModel(tmp_path / "gated")
    site.configure(model.settings)
    output = tmp_path / "rows.csv"
    where = {"images": str(tmp_path / "in"), "model": str(model.folder), "output": str(output)}
    run = site.submit("predict/folder", shards=2, **where)
    try:
        (first,) = wait_for(lambda: shard_runs(site, run))
        wait_for(lambda: site.state(first["id"])["type"] == "RUNNING")
        site.flow(first["id"]).kill()
        assert site.finish(first["id"])["type"] == "CRASHED"
    finally:
        model.release("green")
    assert site.finish(run)["type"] == "COMPLETED"
    site.log_with(run, "Taking over shard 1: its run ended as Crashed")
    rows = [(row["path"], row["status"]) for row in rows_in(output)]
    assert rows == [(str(tmp_path / name), "ok") for name in files]


@pytest.fixture
def s3_address(tmp_path, need, monkeypatch):
    """MinIO, with the images. The last of each half is green, so it holds up a GatedModel."""
    files = numbered_images(IMAGES, {IMAGES // 2 - 1: "green", LAST: "green"})
    with s3_server(tmp_path, need(shutil.which("minio"), "minio")) as (address, bucket):
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: upload(bucket, {name: files[name]}), files))
        yield address


def check_rows_in_s3(tmp_path):
    (tmp_path / "rows.csv").write_bytes(store.read(OUTPUT))
    rows = [(row["path"], row["status"]) for row in rows_in(tmp_path / "rows.csv")]
    assert rows == [(f"s3://photos/in/{number:04}.png", "ok") for number in range(IMAGES)]


def test_a_wrong_key_is_named_and_a_rerun_after_a_kill_reuses_the_parts(site, s3_address, tmp_path):
    model = GatedModel(tmp_path / "gated")
    site.configure(model.settings)
    command = "predict", "s3://photos/in", "--model", model.folder, "--output", OUTPUT
    assert "AWS_" in run_command(*command, status=1, AWS_SECRET_ACCESS_KEY="wrong").stderr

    without_stack = Site(tmp_path, model.settings, AWS_ENDPOINT_URL=s3_address)
    first = without_stack.spawn("pixkiln", *command)
    try:
        wait_for(lambda: len(store.names_in(Output(OUTPUT).parts)) > 2)
    finally:
        first.kill()
    first.communicate()
    wait_for(lambda: not without_stack.processes(), 30, "end of its helpers and its server")
    assert store.read(OUTPUT) is None

    model.release("green")
    scored, reused, *_ = counts(command_json(*command))
    assert scored and reused and scored + reused == IMAGES
    check_rows_in_s3(tmp_path)


@pytest.mark.full
def test_two_workers_on_postgresql_share_shards_while_one_dies(s3_address, tmp_path, need):
    need(shutil.which("initdb"), "PostgreSQL")
    model = GatedModel(tmp_path / "gated")
    settings = model.settings + "[jobs]\nshard_wait_seconds = 5"
    site = Site(tmp_path, settings, AWS_ENDPOINT_URL=s3_address)
    output = Output(OUTPUT)

    def chunks_left_in_second_shard():
        return len(pending_by_shard(output, output.read_index().attempt)[1])

    with team_server(site), worker(site, "one"):
        where = {"images": "s3://photos/in", "model": str(model.folder), "output": OUTPUT}
        run = site.submit("predict/folder", shards=2, **where)
        wait_for(lambda: shard_runs(site, run))
        at_first = chunks_left_in_second_shard()
        with worker(site, "two") as second:
            wait_for(lambda: chunks_left_in_second_shard() < at_first)
            kill_with_children(second)
        model.release("green")
        assert site.finish(run)["type"] == "COMPLETED"
        assert [child["state_type"] for child in shard_runs(site, run)] == ["CRASHED"]
        log = site.log_with(run, "were scored")
        assert (
            "Taking over shard 1: it has written no results" in log and "1,100 were scored" in log
        )
    check_rows_in_s3(tmp_path)
