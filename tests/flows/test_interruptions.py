"""Cancels, kills and outages, against the real servers and worker."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.site import Site, wait_for

ENDLESS = {"dataset": "digits", "epochs": 10_000, "processes": 2}
ONE_RANK = {"processes": 1}


def steps_go_by(site, job):
    pulses = len(site.events(job, "pulse"))
    wait_for(lambda: len(site.events(job, "pulse")) > pulses + 1, what=f"step of {job}")


def sleep_beside(site, job, seconds):
    """The ranks go on, but only with what the other tests leave of the cores."""
    for rank in site.ranks(job):
        rank.nice(10)
    time.sleep(seconds)
    for rank in site.ranks(job):
        with suppress(psutil.AccessDenied):
            rank.nice(0)


def mlflow_status(site, job):
    return site.mlflow().get_run(site.record(job)["mlflow_run_id"]).info.status


def cancel_and_check(site, run, job):
    site.cancel(run)
    wait_for(lambda: not site.trainers(job), 20, "end of the ranks")
    assert site.finish(run, 60)["type"] == "CANCELLED"
    stopped = site.events(job, "stopped")[-1]["step"]
    assert (site.home / f"jobs/{job}/checkpoints/step-{stopped:09}.pt").exists()
    wait_for(lambda: mlflow_status(site, job) == "KILLED", 20)


def test_r1_a_killed_flow_then_retry_then_cancel(site):
    run = site.submit("train/cifar", name="r1", job_id="r1", **ENDLESS)
    steps_go_by(site, "r1")
    assert len(site.ranks("r1")) == 2
    assert {j["id"]: j["state"] for j in site.json("jobs")["jobs"]}["r1"] == "running"
    live = site.mlflow().get_run
    wait_for(lambda: "train_loss" in live(site.record("r1")["mlflow_run_id"]).data.metrics, 20)
    site.torchruns("r1")[0].parent().kill()
    wait_for(lambda: not site.trainers("r1"), 20, "end of the ranks")
    assert site.finish(run)["type"] == "CRASHED"

    site.retry(run)
    steps_go_by(site, "r1")
    assert site.events("r1", "start")[1]["step"] == site.events("r1", "stopped")[0]["step"] > 0
    cancel_and_check(site, run, "r1")


def test_r13_ctrl_c_and_a_preemption_leave_one_run_with_each_step_once(site):
    flags = "train", "--dataset", "digits", "--name", "r13", "--epochs", 25, "--log-every", 1
    before = set(site.home.glob("jobs/*"))
    first = site.spawn("pixkiln", *flags)
    job = wait_for(lambda: set(site.home.glob("jobs/*")) - before).pop().name
    wait_for(lambda: site.events(job, "pulse"))
    first.send_signal(signal.SIGINT)
    assert "Traceback" not in first.communicate()[1] and first.returncode == 130
    assert not site.trainers(job)

    second = site.spawn("pixkiln", *flags)
    wait_for(lambda: len(site.events(job, "start")) == 2)
    site.ranks(job)[0].send_signal(signal.SIGUSR1)
    out, err = second.communicate()
    assert "models:/r13/1" in out and f"Job {job} is unfinished" in err and "retry 1 of 10" in err
    client = site.mlflow()
    (run,) = client.search_runs([client.get_experiment_by_name("r13").experiment_id])
    steps = sorted(m.step for m in client.get_metric_history(run.info.run_id, "train_loss"))
    assert steps == [*range(1, site.events(job, "done")[0]["step"] + 1)]
    assert run.info.status == "FINISHED"


def test_a_loss_that_is_not_finite_is_the_runs_message(site):
    run = site.submit("train/cifar", dataset="digits", name="nan", optimizer="sgd", lr=1e30)
    state = site.finish(run)
    assert state["type"] == "FAILED" and "The loss is nan" in state["message"]
    assert site.log_with(run, "Lower lr")


@pytest.mark.full
def test_r2_r3_a_dead_workers_run_crashes_and_a_finished_run_stays_finished(tmp_path):
    with Site(tmp_path, "[jobs]\ncrashed_after_seconds = 45") as site:
        site.up().api("PATCH", "/work_pools/gpu", {"concurrency_limit": 1})
        lost = site.submit("train/cifar", job_id="lost", **ENDLESS | ONE_RANK)
        steps_go_by(site, "lost")
        sleep_beside(site, "lost", 70)  # Heartbeats keep a long run alive.
        history = site.api("GET", f"/flow_run_states/?flow_run_id={lost}")
        assert "CRASHED" not in [state["type"] for state in history]
        for process in (site.service("gpu-worker"), *site.flows()):
            process.kill()
        following = site.up().submit("train/cifar", dataset="digits", epochs=1)
        assert site.state(lost)["type"] == "RUNNING"
        assert "No heartbeat" in site.finish(lost, 45 + 45)["message"]
        assert site.finish(following)["type"] == "COMPLETED"
        assert not site.trainers() and mlflow_status(site, "lost") == "KILLED"

        late = {
            "event": "prefect.flow-run.heartbeat",
            "occurred": time.time(),
            "id": following,
            "resource": {"prefect.resource.id": f"prefect.flow-run.{following}"},
            "related": [
                {"prefect.resource.id": "prefect.tag.pixkiln", "prefect.resource.role": "tag"}
            ],
        }
        site.api("POST", "/events", [late])
        time.sleep(45 + 25)
        assert site.state(following)["type"] == "COMPLETED"


@pytest.mark.full
def test_training_outlasts_both_servers_and_can_then_be_cancelled(tmp_path):
    with Site(tmp_path, "[jobs]\ncrashed_after_seconds = 45") as site:
        run = site.up().submit("train/cifar", job_id="alone", **ENDLESS | ONE_RANK)
        steps_go_by(site, "alone")
        for process in site.processes("prefect_server") + site.processes("mlflow", "server"):
            process.kill()
        sleep_beside(site, "alone", 130)
        steps_go_by(site, "alone")
        site.up()
        time.sleep(20)
        wait_for(lambda: site.state(run)["type"] == "RUNNING", 30)
        cancel_and_check(site, run, "alone")
        assert site.record("alone")["attempts"] == 1
        sent = site.mlflow().get_metric_history(site.record("alone")["mlflow_run_id"], "train_loss")
        logged = [e["step"] for e in site.events("alone", "metrics") if "train_loss" in e["values"]]
        assert sorted(point.step for point in sent) == logged


@pytest.mark.full
def test_the_short_fault_run():
    command = [sys.executable, "-m", "benchmarks.faults", "--faults", "3"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
