"""`deploy` on a Prefect server where others already use pixkiln's names."""

import os
from unittest import mock

import pytest

from pixkiln.deployments.stack.dead_runs import end_dead_runs
from tests.support.commands import command_json, run_command
from tests.support.constants import set_constants
from tests.support.team import job_configuration


def add_strangers_deployment(site, flow, name, **fields):
    flow_id = site.api("POST", "/flows/", {"name": flow})["id"]
    body = {"name": name, "flow_id": flow_id, "entrypoint": "theirs.py:train", **fields}
    return site.api("POST", "/deployments/", body)


def names(site):
    listings = (site.api("POST", f"/{kind}/filter", {}) for kind in ("deployments", "work_pools"))
    return {entry["name"] for listing in listings for entry in listing}


@pytest.fixture
def shared_site(site):
    """The stack has the plain names, so these tests clash under the prefix "team"."""
    before = names(site)
    yield site
    for deployment in site.api("POST", "/deployments/filter", {}):
        if deployment["name"] not in before:
            site.api("DELETE", f"/deployments/{deployment['id']}")
    for pool in names(site) - before:
        site.api("DELETE", f"/work_pools/{pool}")


def test_deploy_names_each_clash_changes_nothing_and_offers_other_names(shared_site):
    site = shared_site
    site.api("POST", "/work_pools/", {"name": "team-cpu", "type": "kubernetes"})
    theirs = add_strangers_deployment(site, "train", "team-retrain")
    before = names(site)

    message = run_command("deploy", status=2, PIXKILN_NAME_PREFIX="team").stderr
    assert "train/team-retrain is someone else's" in message
    assert "team-cpu has the type kubernetes" in message
    assert message.endswith("set PIXKILN_NAME_PREFIX=team-2\n")
    assert names(site) == before

    deployed = command_json("deploy", PIXKILN_NAME_PREFIX="team-2", CLORE_API_KEY="any")
    assert site.deployment("sweep/team-2-rentals")["schedules"][0]["active"]  # Because of the key.
    assert "train/team-2-retrain" in deployed["deployments"]
    assert deployed["worker_command"].endswith(" PIXKILN_NAME_PREFIX=team-2 pixkiln worker gpu")
    ours = site.deployment("train/team-2-retrain")
    assert site.api("GET", f"/work_queues/{ours['work_queue_id']}")["concurrency_limit"] == 1
    assert ours["job_variables"]["env"]["PIXKILN_NAME_PREFIX"] == "team-2"
    assert site.deployment("train/team-retrain") == theirs


def test_deploy_moves_to_docker_pools_and_a_later_one_keeps_their_edits(shared_site, tmp_path):
    site, prefix = shared_site, {"PIXKILN_NAME_PREFIX": "team"}
    docker = "deploy", "--pool-type", "docker", "--image"
    deploy_models(tmp_path / "models.toml", ROOFS)
    refusal = run_command(*docker, "pixkiln:1", status=2, **prefix).stderr
    for pool in ("team-gpu", "team-cpu"):
        assert f"prefect work-pool delete {pool}" in refusal
        site.api("DELETE", f"/work_pools/{pool}")
    run_command(*docker, "pixkiln:1", "--gpus", 2, "--models", tmp_path / "models.toml", **prefix)
    for name, queue in (("retrain", "team-retrain"), ("roofs v2", "team-train-roofs v2")):
        moved = site.deployment(f"train/team-{name}")
        assert (moved["work_pool_name"], moved["work_queue_name"]) == ("team-gpu", queue)

    def template(pool):
        return site.api("GET", f"/work_pools/{pool}")["base_job_template"]

    edited = template("team-gpu")
    edited["variables"]["properties"]["volumes"]["default"].append("/data:/data")
    site.api("PATCH", "/work_pools/team-gpu", {"base_job_template": edited})
    run_command("deploy", **prefix)
    run_command(*docker, "pixkiln:2", "--shared-memory-gb", 16, **prefix)

    with mock.patch.dict(os.environ, MLFLOW_TRACKING_PASSWORD="sesame"):
        gpu, cpu = (job_of(site, name) for name in ("train/team-retrain", "predict/team-folder"))
    assert gpu.image == cpu.image == "pixkiln:2"
    assert {"pixkiln-home:/var/lib/pixkiln", "/data:/data"} < set(gpu.volumes)
    assert gpu.container_create_kwargs["shm_size"] == "16g"
    assert [each["Count"] for each in gpu.container_create_kwargs["device_requests"]] == [2]
    assert cpu.container_create_kwargs["device_requests"] == []
    assert gpu.env["MLFLOW_TRACKING_PASSWORD"] == "sesame"
    assert gpu.env["PIXKILN_NAME_PREFIX"] == "team"


def test_a_kubernetes_pool_gives_a_training_a_gpu_and_a_sweep_none(shared_site, monkeypatch):
    flags = "--pool-type", "kubernetes", "--image", "pixkiln:1"
    run_command("deploy", *flags, PIXKILN_NAME_PREFIX="team")
    monkeypatch.setenv("POD_NAMESPACE", "vision")
    expected = {"train/team-custom": 1, "sweep/team-rentals": 0, "labels/team-add": 0}
    for name, gpus in expected.items():
        job = job_of(shared_site, name)
        (container,) = job.job_manifest["spec"]["template"]["spec"]["containers"]
        assert container["resources"]["limits"] == {"nvidia.com/gpu": gpus}
        assert job.namespace == "vision"


def job_of(site, name):
    deployment = site.deployment(name)
    pool = site.api("GET", f"/work_pools/{deployment['work_pool_name']}")
    return job_configuration(pool["base_job_template"], deployment["job_variables"])


def test_deploy_limits_no_queue_that_others_use(shared_site):
    site = shared_site
    site.api("POST", "/work_pools/", {"name": "team-gpu", "type": "process"})
    queue = {"work_pool_name": "team-gpu", "work_queue_name": "team-retrain"}
    theirs = add_strangers_deployment(site, "forecast", "nightly", **queue)
    message = run_command("deploy", status=2, PIXKILN_NAME_PREFIX="team").stderr
    assert "team-retrain of the pool team-gpu is used by nightly" in message
    assert site.api("GET", f"/work_queues/{theirs['work_queue_id']}")["concurrency_limit"] is None


def test_a_run_is_ended_whose_worker_stopped_before_labelling_it(shared_site, monkeypatch):
    site = shared_site
    monkeypatch.setenv("PIXKILN_NAME_PREFIX", "team")
    set_constants(monkeypatch, run_labelling_seconds=0)
    run_command("deploy")
    runs = [site.submit("predict/team-folder", images="/inbox") for _ in range(3)]
    for run in runs[:2]:
        site.api("POST", f"/flow_runs/{run}/set_state", {"state": {"type": "PENDING"}})
    site.api("PATCH", f"/flow_runs/{runs[1]}/labels", {"prefect.worker.name": "at work"})

    end_dead_runs(["stopped"], set)
    assert [site.state(run)["type"] for run in runs] == ["CRASHED", "PENDING", "SCHEDULED"]


def test_a_rollback_is_served_before_waiting_predictions_also_after_an_upgrade(shared_site):
    """No worker serves these pools, so the runs stay in their queues."""
    site = shared_site
    command_json("deploy", PIXKILN_NAME_PREFIX="team")
    as_released = {"work_pool_name": "team-cpu", "work_queue_name": "default"}
    site.api("PATCH", f"/deployments/{site.deployment('promote/team-version')['id']}", as_released)
    site.api("DELETE", "/work_pools/team-cpu/queues/team-promote")
    command_json("deploy", PIXKILN_NAME_PREFIX="team")

    prediction = site.submit("predict/team-folder", images="/inbox")
    rollback = site.submit("promote/team-version", name="tiles", version="previous")

    def served(**queues):
        waiting = site.api("POST", "/work_pools/team-cpu/get_scheduled_flow_runs", queues)
        return [entry["flow_run"]["id"] for entry in waiting]

    assert served() == [rollback, prediction]
    assert served(work_queue_names=["team-promote"]) == [rollback]


def test_doctor_reports_an_old_entry_point_and_deploy_repoints_it_with_its_schedule(shared_site):
    site = shared_site

    def add_sweep(name, pool):
        site.api("POST", "/work_pools/", {"name": pool, "type": "process"})
        schedules = [{"schedule": {"cron": "7 3 1 1 *"}, "active": True}]
        fields = {"entrypoint": "pixkiln.flows._sweep.sweep", "schedules": schedules}
        return add_strangers_deployment(site, "sweep", name, work_pool_name=pool, **fields)

    def prefect_finding():
        report = command_json("doctor", status=1, PIXKILN_NAME_PREFIX="team")
        return next(check["detail"] for check in report["checks"] if check["name"] == "Prefect")

    ours = [add_sweep("team-rentals", "team-gpu"), add_sweep("copy", "team-cpu")]
    theirs = add_sweep("other-rentals", "other-gpu")
    finding = prefect_finding()
    assert "sweep/team-rentals" in finding and "sweep/copy" in finding and "other" not in finding

    run_command("deploy", PIXKILN_NAME_PREFIX="team")
    for sweep in ours:
        stored = site.api("GET", f"/deployments/{sweep['id']}")
        assert stored["entrypoint"] == "pixkiln.flows.sweep"
        (schedule,) = stored["schedules"]
        assert schedule["active"] and schedule["schedule"]["cron"] == "7 3 1 1 *"
    assert site.api("GET", f"/deployments/{theirs['id']}")["entrypoint"] == theirs["entrypoint"]
    assert prefect_finding().startswith("No worker serves")


TILES = """
[models.tiles]
dataset = "digits"
epochs = 2
schedule = "0 3 29 2 *"
timezone = "Europe/Berlin"
predict = { images = "inbox", output = "tiles.csv" }
"""
ROOFS = '[models."roofs v2"]\ndataset = "digits"\n'


def deploy_models(path, text, *flags, prefix="team"):
    """The action for each deployment that changes."""
    path.write_text(text)
    result = command_json("deploy", "--models", path, *flags, PIXKILN_NAME_PREFIX=prefix)
    return {change["deployment"]: change["action"] for change in result["changes"]}


def test_the_server_follows_a_file_of_models_and_keeps_a_pause(shared_site, tmp_path):
    site, path = shared_site, tmp_path / "models.toml"
    before = names(site)
    created = dict.fromkeys(
        ["train/team-tiles", "predict/team-tiles", "train/team-roofs v2"], "create"
    )
    assert deploy_models(path, TILES + ROOFS, "--dry-run") == created
    assert names(site) == before
    assert deploy_models(path, TILES + ROOFS) == created

    def stored():
        deployments = site.api("POST", "/deployments/filter", {})
        return [each for each in deployments if each["name"].startswith("team-")]

    first = stored()
    assert deploy_models(path, TILES + ROOFS) == {}
    run_command("deploy", PIXKILN_NAME_PREFIX="team")
    assert stored() == first

    runs = [site.submit(name) for name in ("train/team-tiles",) * 2 + ("train/team-roofs v2",)]
    served = site.api("POST", "/work_pools/team-gpu/get_scheduled_flow_runs", {})
    assert {entry["flow_run"]["id"] for entry in served} == {runs[0], runs[2]}

    tiles = site.deployment("train/team-tiles")
    address = f"/deployments/{tiles['id']}"
    site.api("PATCH", f"{address}/schedules/{tiles['schedules'][0]['id']}", {"active": False})
    assert deploy_models(path, TILES + ROOFS) == {}
    site.api("PATCH", address, {"parameters": tiles["parameters"] | {"seed": 1}, "tags": ["mine"]})
    edited = TILES.replace("epochs = 2", "").replace("0 3 29", "0 4 29")
    changes = {"train/team-tiles": "update", "train/team-roofs v2": "delete"}
    assert deploy_models(path, edited) == changes
    now = site.deployment("train/team-tiles")
    assert now["parameters"] == {"dataset": "digits", "name": "tiles", "skip_unchanged": True}
    assert (now["id"], now["tags"]) == (tiles["id"], ["mine"])
    (schedule,) = now["schedules"]
    assert schedule["schedule"] == {
        "cron": "0 4 29 2 *",
        "timezone": "Europe/Berlin",
        "day_or": True,
    }
    assert not schedule["active"] and "team-roofs v2" not in names(site)

    site.api("PATCH", address, {"version": "0.0", "parameter_openapi_schema": {"type": "object"}})
    run_command("deploy", PIXKILN_NAME_PREFIX="team")
    upgraded = site.deployment("train/team-tiles")
    assert upgraded["parameter_openapi_schema"] == tiles["parameter_openapi_schema"]


def test_a_file_of_models_touches_only_its_own_deployments(shared_site, tmp_path):
    site = shared_site
    first, second, checkout = (
        tmp_path / f"{name}.toml" for name in ("first", "second", "checkout")
    )

    def refusal(text):
        second.write_text(text)
        return run_command(
            "deploy", "--models", second, status=2, PIXKILN_NAME_PREFIX="team"
        ).stderr

    by_hand = add_strangers_deployment(
        site, "predict", "team-tiles", entrypoint="pixkiln.flows.predict"
    )
    assert "line 7: predict/team-tiles exists" in refusal(TILES)
    assert "team-gpu" not in names(site) and site.deployment("predict/team-tiles") == by_hand
    site.api("DELETE", f"/deployments/{by_hand['id']}")

    project = 'project = "vision"\n'
    deploy_models(first, TILES)
    assert set(deploy_models(first, project + TILES).values()) == {"update"}
    labels = site.deployment("train/team-tiles")["labels"]
    add_strangers_deployment(
        site, "train", "team-copy", entrypoint="pixkiln.flows.train", labels=labels
    )
    assert deploy_models(second, ROOFS) == {"train/team-roofs v2": "create"}
    assert "belongs to the project vision" in refusal(TILES)
    assert "predict/team-tiles already writes" in refusal(TILES.replace("s.tiles", "s.walls"))

    assert deploy_models(checkout, project + TILES) == {}
    assert deploy_models(checkout, project + "[models]", "--dry-run", prefix="staging") == {}
    removed = deploy_models(checkout, project + "[models]")
    assert removed == {"train/team-tiles": "delete", "predict/team-tiles": "delete"}
    assert {"team-copy", "team-roofs v2"} <= names(site)
