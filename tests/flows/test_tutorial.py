"""The files and commands of docs/tutorial.md, in the page's order."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from sklearn.datasets import load_digits

from tests.support import weights
from tests.support.predictions import rows_in

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
FILE_OR_COMMAND = re.compile(
    r"as\s+`(?P<name>[\w.]+)`:\n\n```\w+\n(?P<content>.*?)^```|^\$ (?P<command>[^\n]+)",
    re.DOTALL | re.MULTILINE,
)
# The `site` fixture has started the servers, on other ports, and later tests need them.
LEFT_TO_THE_FIXTURE = ("pixkiln up", "export ", "pixkiln down")


@pytest.fixture
def deployments_restored(site):
    """Other tests share this server, so the tutorial's schedules must not stay on."""
    retrain = site.deployment("train/retrain")
    yield
    path = f"/deployments/{retrain['id']}"
    (schedule,) = retrain["schedules"]
    site.api("PATCH", f"{path}/schedules/{schedule['id']}", {"active": schedule["active"]})
    site.api("PATCH", path, {"parameters": retrain["parameters"]})
    named_nightly = {"deployments": {"name": {"any_": ["nightly"]}}}
    for deployment in site.api("POST", "/deployments/filter", named_nightly):
        site.api("DELETE", f"/deployments/{deployment['id']}")


def follow_the_page(site, folder):
    search_path = os.pathsep.join([str(site.scripts), site.env["PATH"]])
    environment = site.env | site.addresses | {"PATH": search_path}
    for step in FILE_OR_COMMAND.finditer(PAGE):
        command = step["command"]
        if not command:
            (folder / step["name"]).write_text(step["content"])
        elif not command.startswith(LEFT_TO_THE_FIXTURE):
            process = subprocess.run(
                ["bash", "-c", command],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            assert process.returncode == 0, f"{command}\n{process.stdout}\n{process.stderr}"


def active_crons(site, deployment):
    schedules = site.deployment(deployment)["schedules"]
    return [entry["schedule"]["cron"] for entry in schedules if entry["active"]]


@pytest.mark.usefixtures("deployments_restored")
def test_the_tutorial_leads_from_an_export_to_retraining_and_nightly_predictions(
    site, need, tmp_path
):
    need(weights.cached("dinov2_small"), "weights from: python -m tests.support.weights")
    follow_the_page(site, tmp_path)

    worst = rows_in(tmp_path / "review/suspects.csv")[:4]
    suggested = {row["path"]: row["suggested"] for row in worst}
    assert suggested == {f"images/{digit}.png": str(digit) for digit in range(4)}
    assert (tmp_path / "review/review.html").is_file()
    assert (tmp_path / "run/report.html").is_file()

    assert active_crons(site, "train/retrain") == ["0 3 * * 1"]
    assert active_crons(site, "predict/nightly") == ["0 1 * * *"]
    # Version 2 wins by only three images, so another processor may give a tie.
    aliases = site.mlflow().get_registered_model("handwriting").aliases
    assert sorted(map(int, aliases.values())) == [1, 2]

    rows = rows_in(tmp_path / "predictions.csv")
    assert len(rows) == 97
    assert {row["model_version"] for row in rows} == {str(aliases["champion"])}
    labels = load_digits().target
    correct = [row for row in rows if int(row["label"]) == labels[int(Path(row["path"]).stem)]]
    assert len(correct) >= 85
    assert list(tmp_path.glob("predictions.csv.pixkiln/to-label-*.json"))
