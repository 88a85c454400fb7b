"""Cancels, kills and outages, against the real servers and worker."""

import logging
import signal
import time

import pytest

from tests.support.commands import command_json
from tests.support.site import Site, suspended, wait_for

ENDLESS = {"dataset": "digits", "epochs": 10_000}
CRASHED_AFTER_SECONDS = 45  # The least that the settings allow.


def wait_for_steps(site, job):
    heartbeats = len(site.events(job, "pulse"))
    wait_for(lambda: len(site.events(job, "pulse")) > heartbeats + 1, what=f"step of {job}")


def mlflow_status(site, job):
    return site.mlflow().get_run(site.record(job)["mlflow_run_id"]).info.status


def cancel_and_check(site, run, job):
    site.cancel(run)
    wait_for(lambda: not site.trainers(job), 20, "end of the ranks")
    assert site.finish(run, 60)["type"] == "CANCELLED"
    stopped = site.events(job, "stopped")[-1]["step"]
    assert (site.home / f"jobs/{job}/checkpoints/step-{stopped:09}.pt").exists()
    wait_for(lambda: mlflow_status(site, job) == "KILLED", 20)


def check_nothing_looks_like_a_crash(site, run, since):
    wait_for(lambda: not site.flows(), 60, "end of the flow")
    lines = [line for line in site.of_run("logs", run) if line["timestamp"] > since]
    assert any("Stopped at step" in line["message"] for line in lines)
    assert [line["message"] for line in lines if line["level"] >= logging.ERROR] == []
    history = site.api("GET", f"/flow_run_states/?flow_run_id={run}")
    later_states = {state["type"] for state in history if state["timestamp"] > since}
    assert later_states == {"CANCELLING", "CANCELLED"}
    wait_for(lambda: "CANCELLED" in {t["state_type"] for t in site.of_run("task_runs", run)}, 30)


def test_a_killed_flow_leaves_no_rank_and_a_retry_resumes_and_a_cancel_checkpoints(site):
    """PrefectHQ/prefect issue 20979."""
    job = "killed"
    run = site.submit("train/cifar", name=job, job_id=job, processes=2, **ENDLESS)
    wait_for_steps(site, job)
    assert len(site.ranks(job)) == 2
    assert {row["id"]: row["state"] for row in command_json("jobs")["jobs"]}[job] == "running"
    mlflow_run = site.record(job)["mlflow_run_id"]
    wait_for(lambda: "train_loss" in site.mlflow().get_run(mlflow_run).data.metrics, 60)
    site.flow(run).kill()
    wait_for(lambda: not site.trainers(job), 20, "end of the ranks")
    assert site.finish(run)["type"] == "CRASHED"

    site.retry(run)
    wait_for_steps(site, job)
    assert site.events(job, "start")[1]["step"] == site.events(job, "stopped")[0]["step"] > 0
    running_since = site.state(run)["timestamp"]
    cancel_and_check(site, run, job)
    check_nothing_looks_like_a_crash(site, run, running_since)


def test_ctrl_c_and_a_preemption_leave_one_run_with_each_step_once(site):
    """mlflow/mlflow issue 4248."""
    flags = "train", "--dataset", "digits", "--name", "resumed", "--epochs", 25, "--log-every", 1
    before = set(site.home.glob("jobs/*"))
    first = site.spawn("pixkiln", *flags)
    job = wait_for(lambda: set(site.home.glob("jobs/*")) - before).pop().name
    wait_for(lambda: site.events(job, "pulse"))
    first.send_signal(signal.SIGINT)
    assert "Traceback" not in first.communicate()[1] and first.returncode == 130
    assert not site.trainers(job)
    named = {"flow_runs": {"name": {"like_": "train-resumed-"}}}
    assert [run["state_type"] for run in site.api("POST", "/flow_runs/filter", named)] == [
        "CANCELLED"
    ]

    second = site.spawn("pixkiln", *flags)
    wait_for(lambda: len(site.events(job, "start")) == 2)
    site.ranks(job)[0].send_signal(signal.SIGUSR1)
    out, err = second.communicate()
    assert "models:/resumed/1" in out
    assert f"Job {job} is unfinished" in err and "retry 1 of 10" in err
    client = site.mlflow()
    (run,) = client.search_runs([client.get_experiment_by_name("resumed").experiment_id])
    steps = sorted(m.step for m in client.get_metric_history(run.info.run_id, "train_loss"))
    assert steps == [*range(1, site.events(job, "done")[0]["step"] + 1)]
    assert run.info.status == "FINISHED"


def test_a_loss_that_is_not_finite_is_the_runs_message(site):
    run = site.submit("train/cifar", dataset="digits", name="nan", optimizer="sgd", lr=1e30)
    state = site.finish(run)
    assert state["type"] == "FAILED" and "The loss is nan" in state["message"]
    assert site.log_with(run, "Lower lr")


@pytest.fixture(scope="module")
def fragile_site(tmp_path_factory):
    """A stack for the tests that kill its servers or workers. Each starts them again."""
    settings = f"[jobs]\ncrashed_after_seconds = {CRASHED_AFTER_SECONDS}"
    with Site(tmp_path_factory.mktemp("fragile"), settings) as site:
        yield site.up()


def send_heartbeat(site, run):
    event = {
        "event": "prefect.flow-run.heartbeat",
        "occurred": time.time(),
        "id": run,
        "resource": {"prefect.resource.id": f"prefect.flow-run.{run}"},
        "related": [{"prefect.resource.id": "prefect.tag.pixkiln", "prefect.resource.role": "tag"}],
    }
    site.api("POST", "/events", [event])


@pytest.mark.full
def test_a_dead_workers_run_crashes_and_a_finished_run_stays_finished(fragile_site):
    """PrefectHQ/prefect issue 16746 and issue 18653."""
    site = fragile_site
    site.api("PATCH", "/work_pools/gpu", {"concurrency_limit": 1})
    finished = site.submit("sweep/rentals")
    assert site.finish(finished)["type"] == "COMPLETED"
    lost = site.submit("train/cifar", job_id="lost", processes=1, **ENDLESS)
    wait_for_steps(site, "lost")

    # Heartbeats keep a long run alive, and a late one does not make a finished run crash.
    send_heartbeat(site, finished)
    with suspended(site.ranks("lost")):
        time.sleep(CRASHED_AFTER_SECONDS + 25)
    history = site.api("GET", f"/flow_run_states/?flow_run_id={lost}")
    assert "CRASHED" not in [state["type"] for state in history]

    for process in (site.service("gpu-worker"), *site.flows()):
        process.kill()
    assert site.state(lost)["type"] == "RUNNING"
    assert "No heartbeat" in site.finish(lost, 2 * CRASHED_AFTER_SECONDS)["message"]
    following = site.up().submit("train/cifar", dataset="digits", epochs=1)
    assert site.finish(following)["type"] == "COMPLETED"
    assert not site.trainers() and mlflow_status(site, "lost") == "KILLED"
    assert site.state(finished)["type"] == "COMPLETED"
    site.api("PATCH", "/work_pools/gpu", {"concurrency_limit": None})


@pytest.mark.full
def test_training_outlasts_both_servers_and_can_then_be_cancelled(fragile_site):
    site = fragile_site
    run = site.submit("train/cifar", job_id="alone", processes=1, **ENDLESS)
    wait_for_steps(site, "alone")
    for process in site.processes("prefect_server") + site.processes("mlflow", "server"):
        process.kill()
    wait_for_steps(site, "alone")
    with suspended(site.ranks("alone")):
        time.sleep(130)  # Longer than Prefect's client keeps trying.
    wait_for_steps(site, "alone")

    with suspended(site.ranks("alone")):
        site.up()
        time.sleep(20)  # The server may take the silent run for crashed, and must be corrected.
        wait_for(lambda: site.state(run)["type"] == "RUNNING", 30)
    cancel_and_check(site, run, "alone")
    assert site.record("alone")["attempts"] == 1
    sent = site.mlflow().get_metric_history(site.record("alone")["mlflow_run_id"], "train_loss")
    logged = [e["step"] for e in site.events("alone", "metrics") if "train_loss" in e["values"]]
    assert logged and sorted(point.step for point in sent) == logged
