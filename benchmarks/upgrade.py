"""Makes a home with an earlier release's own code, upgrades to this checkout, and goes on.

    python -m benchmarks.upgrade RELEASE

RELEASE is 0.1, 0.2 or a git commit. Both releases get this environment's dependencies.
"""

import signal
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from benchmarks.rig import check_targets
from tests.support.images import colours, write
from tests.support.installing import CHECKOUT, install, installed_site, run, wheel_from_sdist
from tests.support.predictions import counts, rows_in
from tests.support.serving import served_predictions
from tests.support.site import wait_for

COMMITS = {
    "0.1": "099cb10307c42769f1af9219b62042f97fd9250d",
    "0.2": "334c3a6ee6a152efe7e572336bb93663cd348b97",
}
CRONS = {"train/retrain": "0 3 1 7 *", "predict/folder": "0 1 1 7 *"}
"""These are seldom due, so that no run starts unasked."""
SETTINGS = "[jobs]\ncrashed_after_seconds = 60\n"
LONG_JOB = {"dataset": "digits", "epochs": 12, "batch_size": 64, "checkpoint_seconds": 1}
LONG_COMMAND = (
    "train",
    *(f"--{key.replace('_', '-')}={value}" for key, value in LONG_JOB.items()),
    *("--name", "typed", "--job-id", "typed"),
)
NEW_IMAGES = colours(("blue", "red"), each=3, first=100)


def source_at(commit, folder):
    folder.mkdir()
    run("git", "archive", "--output", folder / "source.tar", commit, cwd=CHECKOUT)
    run("tar", "-xf", "source.tar", cwd=folder)
    return folder


def complete(site, flow_run):
    assert site.finish(flow_run)["type"] == "COMPLETED", site.log(flow_run)


def use_the_release(site):
    """Returns the ids of a run that was stopped, and of one that is due tomorrow."""
    paints = write(site.folder / "paints", colours(each=30))
    inbox = write(site.folder / "new", NEW_IMAGES)
    site.up()
    site.pixkiln("deploy", "--retrain-dataset", paints, "--cron", CRONS["train/retrain"])
    complete(site, site.submit("train/retrain"))

    path = f"/deployments/{site.deployment('predict/folder')['id']}"
    parameters = {"images": [str(inbox)], "model": "paints", "output": f"{site.folder}/rows.csv"}
    site.api("PATCH", path, {"parameters": parameters})
    site.api("POST", f"{path}/schedules", [{"schedule": {"cron": CRONS["predict/folder"]}}])
    complete(site, site.submit("predict/folder"))
    tomorrow = (datetime.now(UTC) + timedelta(days=1)).isoformat()
    state = {"type": "SCHEDULED", "state_details": {"scheduled_time": tomorrow}}
    waiting = site.api("POST", f"{path}/create_flow_run", {"state": state})["id"]

    command = site.spawn("pixkiln", *LONG_COMMAND)
    wait_for(lambda: site.events("typed", "checkpoint"))
    command.send_signal(signal.SIGINT)
    command.communicate()
    stopped = site.submit("train/cifar", name="deployed", job_id="deployed", **LONG_JOB)
    wait_for(lambda: site.events("deployed", "checkpoint"))
    site.down()
    for job in ("typed", "deployed"):
        assert not (site.home / "jobs" / job / "result.json").exists(), f"{job} ended too soon"
    return stopped, waiting


def champion_and_versions(site, name):
    client = site.mlflow()
    champion = client.get_model_version_by_alias(name, "champion").version
    return int(champion), len(client.search_model_versions(f"name = '{name}'"))


def are_alike(rows, predictions):
    return all(
        row["label"] == new["label"] and abs(float(row["confidence"]) - new["confidence"]) < 1e-4
        for row, new in zip(rows, predictions, strict=True)
    )


def check_unfinished_jobs(site, stopped):
    site.pixkiln(*LONG_COMMAND)
    if site.finish(stopped)["type"] == "CRASHED":  # Once its heartbeat has been missed.
        site.retry(stopped)
    complete(site, stopped)
    for job in ("deployed", "typed"):
        first, *_, last = (event["step"] for event in site.events(job, "start"))
        version = site.mlflow().get_model_version_by_alias(job, "champion")
        accuracy = float(version.tags["pixkiln.test_accuracy"])
        is_resumed = first < last and champion_and_versions(site, job) == (1, 1)
        text = f"the {job} job resumes at step {last}, and reaches {accuracy:.1%}"
        yield text, is_resumed and accuracy > 0.95


def check_schedules(site, waiting):
    for name, cron in CRONS.items():
        schedules = site.deployment(name)["schedules"]
        found = [(each["schedule"]["cron"], each["active"]) for each in schedules]
        yield f"{name} keeps its schedule", found == [(cron, True)]
    complete(site, site.submit("train/retrain"))
    yield "retraining is skipped", champion_and_versions(site, "paints") == (1, 1)

    old_rows = rows_in(site.folder / "rows.csv")
    write(site.folder / "new", colours(("red",), each=1, first=200))
    yield "the run for tomorrow still waits", site.state(waiting)["type"] == "SCHEDULED"
    site.retry(waiting)  # It starts now.
    complete(site, waiting)
    *rows, added = rows_in(site.folder / "rows.csv")
    are_kept = all(
        old.items() <= row.items() and not row["scored_at"]
        for old, row in zip(old_rows, rows, strict=True)
    )
    yield "it keeps the old rows, and scores the new image", are_kept and added["label"] == "red"
    served = served_predictions(site, "paints", NEW_IMAGES.values())
    yield "the champion is served, and answers as it did", are_alike(old_rows, served)


def check_new_features(site):
    """Each of these meets a version or an output that lacks what this release stores."""
    flags = "--model", "paints", "--output", "rows.csv", "--append"
    appended = site.json("predict", "new", *flags)
    yield "the output can be appended to", counts(appended) == (0, 7, 0, 0)
    site.pixkiln("labels", "add", "paints", "new", "--by", "QA")
    complete(site, site.submit("train/retrain"))
    yield "new labels lead to a new version", champion_and_versions(site, "paints")[1] == 2
    site.pixkiln("promote", "paints", 2)
    site.pixkiln("rollback", "paints")
    history = [change["version"] for change in site.json("models", "paints")["history"]]
    yield "a rollback returns to the old version", history == [1, 2, 1]
    names = {model["name"] for model in site.json("status")["models"]}
    yield "status lists each model, and names no problem", names == {"paints", "typed", "deployed"}


def main(release):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        scripts, _ = install(folder, partial(source_at, COMMITS.get(release, release)))
        with installed_site(folder / "work", scripts, settings=SETTINGS) as site:
            stopped, waiting = use_the_release(site)
            before = site.pixkiln("--version").stdout.strip()
            install(folder, wheel_from_sdist)
            print(f"From {before} to {site.pixkiln('--version').stdout.strip()}", flush=True)
            site.up()
            check_targets(*check_unfinished_jobs(site, stopped))
            check_targets(*check_schedules(site, waiting))
            check_targets(*check_new_features(site))


if __name__ == "__main__":
    main(sys.argv[1])
