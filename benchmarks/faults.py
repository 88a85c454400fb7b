"""Faults at seeded random moments, against the real servers and worker.

Like an operator, it starts again what is down and presses Retry on a run that did not complete.
Every job must end with the weights and metrics of one that was left alone.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress

import psutil

from benchmarks.rig import conclude
from tests.support.site import FINAL, Site

JOB = {"dataset": "digits", "name": "faults", "epochs": 40, "processes": 2, "checkpoint_seconds": 1}
SETTINGS = "[jobs]\ncrashed_after_seconds = 60\npreemption_retries = 100\n"
FAULTS = (
    *("KILL rank", "KILL torchrun", "KILL flow", "KILL worker", "TERM rank", "TERM torchrun"),
    *("TERM flow", "stop prefect", "stop mlflow", "cut checkpoint"),
)
FAULTS_PER_JOB, JOB_SECONDS = 10, 1500


def inject(site, fault, job, dice):
    """Returns False if there is nothing to hit just now."""
    verb, victim = fault.split()
    if verb == "stop":
        if not (server := site.service(victim)):
            return False
        for process in (server, *server.children(recursive=True)):
            with suppress(psutil.Error):
                process.terminate()
        time.sleep(dice.uniform(5, 20))
        site.up()
        return True
    if verb == "cut":
        newest = max((site.home / "jobs" / job / "checkpoints").glob("step-*.pt"), default=None)
        if not newest or not inject(site, "KILL rank", job, dice):
            return False
        with suppress(FileNotFoundError):
            newest = max(newest.parent.glob("step-*.pt"))
            os.truncate(newest, dice.randrange(newest.stat().st_size or 1))
        return True
    found = {"rank": site.ranks, "torchrun": site.torchruns, "flow": site.flows}.get(
        victim, lambda: [worker for worker in [site.service("gpu-worker")] if worker]
    )()
    try:
        dice.choice(found).send_signal(signal.Signals[f"SIG{verb}"])
    except (IndexError, psutil.Error):
        return False
    if victim == "worker":
        time.sleep(0.5)
        site.up()
    return True


def see_through(site, job, waiting, most, dice):
    """Run one job to completion, taking up to `most` faults from `waiting`."""
    run, done, deadline = (
        site.submit("train/cifar", job_id=job, **JOB),
        [],
        time.time() + JOB_SECONDS,
    )
    while (state := site.state(run))["type"] != "COMPLETED":
        if time.time() > deadline:
            raise TimeoutError(f"{job} is {state['name']} after {done}:\n{site.log(run)}")
        if state["type"] in FINAL:
            print(f"  {state['name']}, so Retry: {(state['message'] or '')[:100]}", flush=True)
            site.retry(run)
        time.sleep(dice.uniform(0.5, 8) if waiting and len(done) < most else 0.5)
        # Most of a restart is imports. Half of the faults wait, so that they meet real steps.
        pulses, patience = len(site.events(job, "pulse")), time.time() + 15 * (dice.random() < 0.5)
        while waiting and len(site.events(job, "pulse")) == pulses and time.time() < patience:
            time.sleep(0.1)
        step = max((event["step"] for event in site.events(job, "pulse")), default=0)
        live = site.state(run)["type"] not in FINAL
        if waiting and len(done) < most and live and inject(site, waiting[-1], job, dice):
            done.append(waiting.pop())
            print(f"{job}: {done[-1]} near step {step}", flush=True)
    return done


def outcome(site, job):
    client, run = site.mlflow(), site.record(job)["mlflow_run_id"]
    versions = client.search_model_versions(f"run_id = '{run}'")
    return {
        "versions": len(versions),
        "weights": versions[0].tags["pixkiln.weights_sha256"],
        "status": client.get_run(run).info.status,
        "metrics": {
            name: sorted((m.step, m.value) for m in client.get_metric_history(run, name))
            for name in ("train_loss", "val_accuracy", "test_accuracy")
        },
    }


def main(count, seed):
    dice = random.Random(seed)
    waiting = [fault for _ in range(count) for fault in dice.sample(FAULTS, len(FAULTS))][:count]
    print(dict(Counter(waiting)), flush=True)
    with tempfile.TemporaryDirectory() as folder, Site(folder, SETTINGS) as site:
        site.up()
        see_through(site, "calm", [], 0, dice)
        jobs, injected, orphans = [], 0, []
        while waiting:
            jobs.append(f"rough-{len(jobs)}")
            injected += len(see_through(site, jobs[-1], waiting, FAULTS_PER_JOB, dice))
            orphans += site.trainers()
        calm, rough = outcome(site, "calm"), [outcome(site, job) for job in jobs]
        registry = site.mlflow()
        versions = len(registry.search_model_versions("name = 'faults'"))
        runs = len(registry.search_runs([registry.get_experiment_by_name("faults").experiment_id]))

    for job, found in zip(jobs, rough, strict=True):
        for name, points in found["metrics"].items():
            if points != (expected := calm["metrics"][name]):
                odd = sorted(set(points) ^ set(expected))[:4]
                print(f"{job}: {len(points)} of {len(expected)} points of {name}; unlike: {odd}")

    def same(key):
        return all(found[key] == calm[key] for found in rough)

    conclude(
        (f"{injected} faults in {len(jobs)} job(s)", injected == count),
        ("every job has the reference weights", same("weights")),
        (f"{len(orphans)} orphans", not orphans),
        (
            f"{versions} versions and {runs} finished MLflow runs, the reference included",
            same("versions") and same("status") and versions == runs == len(jobs) + 1,
        ),
        ("metrics equal the reference's, step for step", same("metrics")),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    main(*vars(parser.parse_args()).values())
