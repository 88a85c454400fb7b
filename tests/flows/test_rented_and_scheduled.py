"""Whole runs on Clore's stand-in and on a real Kubernetes control plane."""

import json
import os
import shutil
from itertools import pairwise

import numpy as np
import pytest

from pixkiln.tasks.jobs.backends.clore import reaper
from tests.support.clore import KEY, rent, server
from tests.support.commands import command_json, run_command
from tests.support.hosts import as_toml
from tests.support.images import colours, write
from tests.support.servers import s3_server
from tests.support.site import wait_for

pytestmark = pytest.mark.full
WATCHDOG = reaper.__name__  # The module that runs beside each rental, and ends it if the flow dies.


@pytest.fixture
def sweep(site):
    """A rental turns its schedule on. Other tests share this server, so that is undone."""
    yield
    deployment = site.deployment("sweep/rentals")
    (schedule,) = deployment["schedules"]
    path = f"/deployments/{deployment['id']}/schedules/{schedule['id']}"
    site.api("PATCH", path, {"active": False})


@pytest.mark.usefixtures("sweep")
def test_one_shot_on_clore_through_a_killed_flow(site, market, tmp_path):
    market.servers = [server(1, 480, "2x NVIDIA GeForce RTX 4090"), server(2, 1, "1x RTX 3060")]
    del market.target["budget"]
    site.configure(as_toml("clore", market.target))
    assert [o["server"] for o in site.json("offers", "--gpu-type", "RTX 4090")["offers"]] == [1]
    data = write(tmp_path / "rented", colours())
    command = "train", "--target", "clore", "--gpu-type", "RTX 4090", "--dataset", data
    assert "needs a budget" in run_command(*command, status=2).stderr
    command += "--max-price", 30, "--budget", 9, "--epochs", 60, "--job-id", "rented"
    assert "Set CLORE_API_KEY" in run_command(*command, status=2).stderr

    first = site.spawn("pixkiln", *command, CLORE_API_KEY=KEY)
    wait_for(lambda: site.events("rented", "pulse"))
    assert site.processes(WATCHDOG)
    (container,) = market.containers.values()
    on_server = [str(process.environ()) for process in container.processes()]
    files = [path for path in container.folder.rglob("*") if path.is_file()]
    on_server += [path.read_text("latin1") for path in files]
    assert not any(secret in text for text in on_server for secret in (KEY, "testing-secret"))
    (folder,) = container.folder.glob("disk/pixkiln/jobs/*")
    rows = sum(len(np.load(folder / name)) for name in ("train.npy", "val.npy"))
    assert (folder / "pack-0").stat().st_size == rows * 16 * 16 * 3 and rows < 60  # No test image.
    first.kill()
    first.communicate()
    assert [r["open"] for r in site.json("jobs", CLORE_API_KEY=KEY)["rentals"]] == [True]
    assert site.json("jobs", "describe", "rented", CLORE_API_KEY=KEY)["state"] == "detached"

    done = site.json(*command, "--output", tmp_path / "results", CLORE_API_KEY=KEY)
    (order,) = market.ours()
    assert (done["version"], done["promoted"], order["expired"]) == (1, True, True)
    assert order["asked"]["required_price"] == 480 and "ssh_password" not in order["asked"]
    # 480 a day and 5% make 21 an hour. pixkiln counts until it has seen that the order is gone.
    hours = (order["ended"] - order["ct"]) / 3600
    assert 21 * hours <= done["cost_usd"] < 21 * (hours + 6 / 3600)
    assert done["gpu_hours"] == pytest.approx(2 * done["cost_usd"] / 21)
    metrics = site.mlflow().get_run(done["mlflow_run_id"]).data.metrics
    assert (metrics["cost_usd"], metrics["gpu_hours"]) == (done["cost_usd"], done["gpu_hours"])
    assert f"${done['cost_usd']:.2f}" in (tmp_path / "results/report.html").read_text()
    assert command_json("jobs", "usage", "rented")["cost_usd"] == done["cost_usd"]
    assert '"kind": "done"' in run_command("jobs", "logs", "rented").stdout
    assert min(b - a for (a, _), (b, _) in pairwise(market.requests)) >= 1
    wait_for(lambda: not site.processes(WATCHDOG), 30)
    assert site.deployment("sweep/rentals")["schedules"][0]["active"]


@pytest.mark.usefixtures("sweep")
def test_a_cancel_the_sweep_and_the_jobs_command_each_end_a_rental(site, quick_market, tmp_path):
    market = quick_market
    site.configure(as_toml("clore", market.target | {"setup": ["sleep 170"]}))

    def submit_with_key(name, **parameters):
        deployment = site.deployment(name)
        env = deployment["job_variables"].get("env", {}) | {"CLORE_API_KEY": KEY}
        body = {"parameters": parameters, "job_variables": {"env": env}}
        return site.api("POST", f"/deployments/{deployment['id']}/create_flow_run", body)["id"]

    def abandon(job):
        """As when the worker's machine restarts: no flow follows it, and no guard."""
        os.utime(rent(market, job).folder, (0, 0))
        assert market.open()

    data = str(write(tmp_path / "given-up", colours()))
    run = submit_with_key("train/cifar", dataset=data, target="clore", job_id="given-up")
    wait_for(lambda: market.open() and "Rented server" in site.log(run))
    site.cancel(run)
    assert site.finish(run)["type"] == "CANCELLED"
    wait_for(lambda: not market.open() and not site.processes(WATCHDOG), 60)

    abandon("swept")
    assert site.finish(submit_with_key("sweep/rentals"))["type"] == "COMPLETED"
    assert not market.open()

    abandon("listed")
    assert [rental["open"] for rental in command_json("jobs")["rentals"]] == [False]
    assert len(market.ours()) == 3 and not market.open()


def test_two_pods_through_a_bucket_an_eviction_and_a_cancel(site, kubernetes, need, tmp_path):
    with s3_server(tmp_path, need(shutil.which("minio"), "minio")) as (address, bucket):
        target = {key: value for key, value in kubernetes.target.items() if key != "claim"}
        target |= {"folder": "s3://photos/jobs", "price_per_hour": 3.6}
        site.configure(as_toml("pods", target))
        variables = {"AWS_ENDPOINT_URL": address, **kubernetes.variables}
        command = "train", "--dataset", "digits", "--name", "pods", "--target", "pods", "--json"
        run = site.spawn("pixkiln", *command, "--epochs", 15, "--job-id", "pods", **variables)
        wait_for(lambda: site.events("pods", "pulse") or run.poll() is not None)
        assert "X-Amz" not in kubernetes.kubectl("get jobs,pods -o json")
        kubernetes.evict(kubernetes.pod(0))
        out, err = run.communicate()
        assert run.returncode == 0 and "evicted" in err and "Resuming (retry 1" in err, err
        done = json.loads(out)
        assert done["resumed_from_step"] == site.events("pods", "stopped")[0]["step"] > 0
        assert done["promoted"] and done["accuracy"] > 0.95
        # Two pods, at 0.1 cent a second.
        assert done["cost_usd"] > 2 * 0.001 * done["train_seconds"]
        assert not kubernetes.objects()
        assert not bucket.list_objects_v2(Bucket="photos", Prefix="jobs/jobs/")["KeyCount"]

        run = site.spawn("pixkiln", *command, "--epochs", 9999, "--job-id", "pods-2", **variables)
        wait_for(lambda: site.events("pods-2", "pulse"))
        site.cancel(site.record("pods-2")["flow_run_ids"][0])
        assert "cancelled" in run.communicate()[1] and site.events("pods-2", "stopped")
        wait_for(lambda: not kubernetes.objects(), 30)
