"""Makes a home folder with an earlier release's own code, and then uses it with this checkout.

    python -m benchmarks.upgrade BIN

BIN is the bin folder of an environment in which that release is installed.
"""

import signal
import sys
from pathlib import Path

from benchmarks.rig import check_targets, scratch_site
from tests.support.images import colours, write
from tests.support.predictions import counts, rows_in
from tests.support.site import SCRIPTS, wait_for

CRON = "0 3 * * 1"
LONG_JOB = ("train", "--dataset", "digits", "--name", "long", "--epochs", 30, "--job-id", "long")
PREDICTION = ("predict", "new", "--model", "paints", "--output", "rows.csv")


def use_the_release(site):
    write(site.folder / "paints", colours(("red", "blue"), each=30))
    write(site.folder / "new", colours(("red", "blue"), each=3))
    site.up()
    site.pixkiln("deploy", "--retrain-dataset", site.folder / "paints", "--cron", CRON)
    assert site.finish(site.submit("train/retrain"))["type"] == "COMPLETED"
    site.pixkiln(*PREDICTION)

    job = site.spawn("pixkiln", *LONG_JOB, "--checkpoint-seconds", 1)
    wait_for(lambda: site.events("long", "checkpoint"))
    job.send_signal(signal.SIGINT)
    job.communicate()
    site.down()


def use_this_checkout(site):
    old_rows = rows_in(site.folder / "rows.csv")
    site.up()
    schedules = site.deployment("train/retrain")["schedules"]
    yield "the schedule is kept", [each["schedule"]["cron"] for each in schedules] == [CRON]

    state = site.finish(site.submit("train/retrain"))
    versions = site.json("models", "paints")["versions"]
    is_skipped = state["type"] == "COMPLETED" and len(versions) == 1
    yield "its run finds the data unchanged, and is skipped", is_skipped

    yield "the prediction output is reused", counts(site.json(*PREDICTION)) == (0, 6, 0, 0)
    new_rows = site.json("predict", "new", "--model", "paints")["predictions"]
    are_equal = all(
        old["label"] == new["label"] and abs(float(old["confidence"]) - new["confidence"]) < 1e-4
        for old, new in zip(old_rows, new_rows, strict=True)
    )
    yield "the registered model predicts as it did", are_equal

    resumed = site.json(*LONG_JOB)
    step = resumed["resumed_from_step"]
    yield f"the interrupted job resumes at step {step}", step > 0 and resumed["accuracy"] > 0.95


def main(release_scripts):
    with scratch_site() as site:
        site.scripts = release_scripts
        use_the_release(site)
        site.scripts = SCRIPTS
        check_targets(*use_this_checkout(site))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
