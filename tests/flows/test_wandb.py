"""The real wandb, offline, read back with its own inspector."""

import json
import signal
from collections import ChainMap

from pixkiln.tasks.jobs import claiming
from pixkiln.tasks.jobs.tracking import mirror_to_wandb
from tests.support.images import colours, write
from tests.support.site import wait_for


def records(site, path):
    lines = site.call("wandb", "leet", "inspect", "--json", path).stdout.splitlines()
    return [json.loads(line) for line in lines]


def test_one_run_across_a_resume(site, tmp_path):
    command = "train", "--dataset", write(tmp_path / "mirrored", colours()), "--epochs", 80
    command += "--job-id", "mirrored", "--wandb-project", "tiles"
    where = {"WANDB_DIR": str(tmp_path), "HOME": str(tmp_path)}
    first = site.spawn("pixkiln", *command, **where)
    wait_for(lambda: site.events("mirrored", "metrics"))
    assert site.processes(mirror_to_wandb.__module__)
    first.send_signal(signal.SIGTERM)
    first.communicate()
    wait_for(lambda: not site.processes(mirror_to_wandb.__module__))
    done = site.json(*command, **where)
    assert done["resumed_from_step"] > 0

    every = [
        r for path in sorted(tmp_path.glob("wandb/offline-*/*.wandb")) for r in records(site, path)
    ]
    runs = [record["run"] for record in every if "run" in record]
    assert len(runs) >= 2 and len({(run["run_id"], run["project"]) for run in runs}) == 1
    name = site.api("GET", f"/flow_runs/{done['flow_run_id']}")["name"]
    assert runs[-1]["display_name"] == name and name.startswith("train-mirrored-2")
    assert runs[-1]["config"]["update"]["epochs"] == 80
    rows = [record["history"]["item"] for record in every if "history" in record]
    logged = site.mlflow().get_metric_history(done["mlflow_run_id"], "train_loss")
    mirrored = [(row["step"], row["train_loss"]) for row in rows if "train_loss" in row]
    assert mirrored == sorted((point.step, point.value) for point in logged)
    updates = ChainMap(*(r["summary"].get("update", {}) for r in every if "summary" in r))
    assert updates["test_accuracy"] == done["accuracy"]


def test_its_failure_is_a_warning(home, monkeypatch, run_log):
    monkeypatch.setenv("WANDB_MODE", "no such mode")
    with (
        claiming.claim({}, job_id="job", flow_run_id="run", fresh=False) as job,
        mirror_to_wandb(job, "tiles", "title"),
    ):
        pass
    assert "Weights & Biases did not finish" in run_log[-1]
