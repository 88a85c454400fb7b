"""Faults in training jobs, against real servers and a real worker.

Like an operator, the script restarts whatever is down, and retries a run that did not complete.
Every job must end with the same weights and metrics as a reference job that had no faults.
"""

import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress

import psutil

from tests.support.site import FINAL, Site

MODEL_NAME = "faults"
PARAMETERS = {
    "dataset": "digits",
    "name": MODEL_NAME,
    "epochs": 40,
    "processes": 2,
    "checkpoint_seconds": 1,
}
SETTINGS = "[jobs]\ncrashed_after_seconds = 60\npreemption_retries = 100\n"
FAULTS = (
    "KILL rank",
    "KILL torchrun",
    "KILL flow",
    "KILL worker",
    "TERM rank",
    "TERM torchrun",
    "TERM flow",
    "stop prefect",
    "stop mlflow",
    "truncate checkpoint",
)
METRICS = ("train_loss", "val_accuracy", "test_accuracy")
MAX_FAULTS_PER_JOB = 10
JOB_TIMEOUT_SECONDS = 1500
HEARTBEAT_TIMEOUT_SECONDS = 15


def inject(site, fault, job_id, rng):
    """Returns False if the fault's target does not exist just now."""
    action, target = fault.split()
    if action == "stop":
        return stop_server(site, target, rng)
    if action == "truncate":
        return truncate_checkpoint(site, job_id, rng)
    return signal_process(site, target, signal.Signals[f"SIG{action}"], rng)


def stop_server(site, name, rng):
    server = site.service(name)
    if not server:
        return False
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.Error):
            process.terminate()
    time.sleep(rng.uniform(5, 20))
    site.up()
    return True


def truncate_checkpoint(site, job_id, rng):
    """Kill a rank, and damage the checkpoint from which the job would resume."""
    folder = site.home / "jobs" / job_id / "checkpoints"
    if not any(folder.glob("step-*.pt")):
        return False
    if not signal_process(site, "rank", signal.SIGKILL, rng):
        return False
    with suppress(FileNotFoundError):
        newest = max(folder.glob("step-*.pt"))
        os.truncate(newest, rng.randrange(max(newest.stat().st_size, 1)))
    return True


def signal_process(site, kind, signal_number, rng):
    processes = find_processes(site, kind)
    if not processes:
        return False
    try:
        rng.choice(processes).send_signal(signal_number)
    except psutil.Error:
        return False
    if kind == "worker":
        time.sleep(0.5)
        site.up()
    return True


def find_processes(site, kind):
    if kind == "rank":
        return site.ranks()
    if kind == "torchrun":
        return site.torchruns()
    if kind == "flow":
        return site.flows()
    worker = site.service("gpu-worker")
    return [worker] if worker else []


def run_job(site, job_id, pending, rng):
    """Run one job to completion, and inject faults from the end of the list `pending`.

    Returns the faults that were injected, and removes them from `pending`.
    """
    run = site.submit("train/cifar", job_id=job_id, **PARAMETERS)
    deadline = time.time() + JOB_TIMEOUT_SECONDS
    injected = []
    while (state := site.state(run))["type"] != "COMPLETED":
        if time.time() > deadline:
            raise TimeoutError(f"{job_id} is {state['name']} after {injected}:\n{site.log(run)}")
        if state["type"] in FINAL:
            message = state["message"] or ""
            print(f"  {state['name']}, so Retry: {message[:100]}", flush=True)
            site.retry(run)

        wants_fault = bool(pending) and len(injected) < MAX_FAULTS_PER_JOB
        time.sleep(rng.uniform(0.5, 8) if wants_fault else 0.5)
        # A restart spends most of its time on imports. So half of the faults wait for a
        # heartbeat, in order to hit real training steps.
        waits_for_training = rng.random() < 0.5
        if pending and waits_for_training:
            wait_for_heartbeat(site, job_id)

        step = max((event["step"] for event in heartbeats(site, job_id)), default=0)
        is_active = site.state(run)["type"] not in FINAL
        if wants_fault and is_active and inject(site, pending[-1], job_id, rng):
            injected.append(pending.pop())
            print(f"{job_id}: {injected[-1]} near step {step}", flush=True)
    return injected


def heartbeats(site, job_id):
    return site.events(job_id, "pulse")


def wait_for_heartbeat(site, job_id):
    count = len(heartbeats(site, job_id))
    deadline = time.time() + HEARTBEAT_TIMEOUT_SECONDS
    while len(heartbeats(site, job_id)) == count and time.time() < deadline:
        time.sleep(0.1)


def read_outcome(site, job_id):
    """What a finished job has left in MLflow."""
    client = site.mlflow()
    run_id = site.record(job_id)["mlflow_run_id"]
    versions = client.search_model_versions(f"run_id = '{run_id}'")
    metrics = {}
    for name in METRICS:
        history = client.get_metric_history(run_id, name)
        metrics[name] = sorted((point.step, point.value) for point in history)
    return {
        "versions": len(versions),
        "weights": versions[0].tags["pixkiln.weights_sha256"],
        "status": client.get_run(run_id).info.status,
        "metrics": metrics,
    }


def count_versions_and_runs(site):
    client = site.mlflow()
    versions = client.search_model_versions(f"name = '{MODEL_NAME}'")
    runs = client.search_runs([client.get_experiment_by_name(MODEL_NAME).experiment_id])
    return len(versions), len(runs)


def print_metric_differences(job_id, outcome, reference):
    for name, points in outcome["metrics"].items():
        expected = reference["metrics"][name]
        if points != expected:
            examples = sorted(set(points) ^ set(expected))[:4]
            counts = f"{len(points)} of {len(expected)} points of {name}"
            print(f"{job_id}: {counts}; differing: {examples}")


def draw_faults(count, rng):
    """Draw shuffled rounds of all faults, so that each kind occurs about equally often."""
    faults = []
    for _ in range(count):
        faults += rng.sample(FAULTS, len(FAULTS))
    return faults[:count]


def check_training(fault_count, seed):
    """Returns the checks for `check_targets`."""
    rng = random.Random(seed)
    pending = draw_faults(fault_count, rng)
    print(dict(Counter(pending)), flush=True)

    job_ids = []
    injected = []
    orphans = []
    with tempfile.TemporaryDirectory() as folder, Site(folder, SETTINGS) as site:
        site.up()
        run_job(site, "reference", [], rng)
        while pending:
            job_id = f"faulty-{len(job_ids)}"
            job_ids.append(job_id)
            injected += run_job(site, job_id, pending, rng)
            orphans += site.trainers()
        reference = read_outcome(site, "reference")
        outcomes = {job_id: read_outcome(site, job_id) for job_id in job_ids}
        versions, runs = count_versions_and_runs(site)

    for job_id, outcome in outcomes.items():
        print_metric_differences(job_id, outcome, reference)

    def all_match(key):
        return all(outcome[key] == reference[key] for outcome in outcomes.values())

    has_one_of_each_per_job = versions == runs == len(job_ids) + 1
    return (
        (
            f"training: {len(injected)} faults in {len(job_ids)} job(s)",
            len(injected) == fault_count,
        ),
        ("every job has the reference weights", all_match("weights")),
        (f"{len(orphans)} orphans", not orphans),
        (
            f"{versions} versions and {runs} finished MLflow runs, the reference included",
            all_match("versions") and all_match("status") and has_one_of_each_per_job,
        ),
        ("metrics equal the reference's, step for step", all_match("metrics")),
    )
