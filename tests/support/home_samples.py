"""A sample of a whole home, as a backup, and of the files that its user keeps outside it.

An installed pixkiln makes it with its commands. They store paths and the host's name, so they run
in ROOT, on a host named "example": see `samples.py`.
"""

import csv
import json
import shutil
import socket
import sys
from pathlib import Path

from tests.support.calibrated import NETWORK
from tests.support.images import colours, write
from tests.support.installing import install, installed_site, wheel_from_sdist
from tests.support.labels import write_table

ROOT = Path("/srv/pixkiln")
CLASSES = ("blue", "red")
SETTINGS = """\
[networks]
colours = "colours.py"
"""
MODELS = """\
format_version = 1
project = "vision"

[models.paints]
dataset = "paints"
model = "colours"
image_size = 16
epochs = 20
batch_size = 8
lr = 0.05
lr_schedule = "constant"
min_gain = -1.0
require_approval = true
retrain_after_labels = 500
schedule = "0 3 1 7 *"
timezone = "Europe/Berlin"

[models.paints.predict]
images = "inbox"
output = "appended/"
append = true
schedule = "0 1 1 7 *"
"""


def make_home_samples(folder, scratch):
    if socket.gethostname() != "example":
        sys.exit("The host's name would be stored. Run this as tests/support/samples.py says.")
    (ROOT / "tmp").mkdir(parents=True)
    scripts, _ = install(ROOT, wheel_from_sdist)
    environment = {"LOGNAME": "operator", "TMPDIR": str(ROOT / "tmp")}
    with installed_site(ROOT / "work", scripts, settings=SETTINGS, **environment) as site:
        site.up()
        _use(site)
        expected = {
            "models": site.json("models", "paints"),
            "labels": site.json("labels", "list", "paints"),
            "predictions": site.json("predict", "inbox", "--model", "paints")["predictions"],
        }
    site.pixkiln("backup", folder / "backup.tar")
    shutil.copytree(site.folder, folder / "work", ignore=shutil.ignore_patterns("home", "profiles"))
    (folder / "expected.json").write_text(json.dumps(expected))


def _use(site):
    def run(deployment, **parameters):
        flow_run = site.submit(deployment, **parameters)
        assert site.finish(flow_run)["type"] == "COMPLETED", site.log(flow_run)

    def images(first, each=2):
        return colours(CLASSES, each, first=first)

    work = site.folder
    # With Roboflow's names, the home remembers each photo's split.
    dataset = {f"{name[:-4]}_{name[0]}.rf.a1.png": image for name, image in images(0, 40).items()}
    write(work / "paints", dataset)
    write(work, {"models.toml": MODELS.encode(), "home/colours.py": NETWORK.encode()})
    site.pixkiln("deploy", "--models", "models.toml")
    run("train/paints", require_approval=False, output=str(work / "run"))

    # The first images leave the inbox: one output keeps their rows, and the other drops them.
    for first in (100, 200):
        shutil.rmtree(work / "inbox", ignore_errors=True)
        write(work / "inbox", images(first))
        run("predict/paints")
        site.pixkiln("predict", "inbox", "--model", "paints", "--output", "rows.csv")

    site.pixkiln("labels", "sample", "paints", "rows.csv", "--size", 4, "--output", "audit.csv")
    with (work / "audit.csv").open(newline="") as file:
        answers = [row | {"label": "red"} for row in csv.DictReader(file)]
    site.pixkiln(
        "labels", "add", "paints", write_table(work / "answers.csv", answers), "--by", "QA"
    )
    site.pixkiln("labels", "add", "paints", "inbox", "--by", "QA")
    mistake = site.json("labels", "add", "paints", write(work / "more", images(300)), "--by", "QA")
    site.pixkiln("labels", "undo", "paints", mistake["batch"])

    run("train/paints")
    site.pixkiln("promote", "paints", "pending", "--by", "QA")
    site.pixkiln("rollback", "paints", "--reason", "Complaints.")
    run("train/paints", seed=1)  # It stays pending.
