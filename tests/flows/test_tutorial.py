"""The files and commands of docs/tutorial.md, in the page's order."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from sklearn.datasets import load_digits

from tests.support import weights
from tests.support.commands import run_command
from tests.support.predictions import rows_in

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
FILE_OR_COMMAND = re.compile(
    r"as\s+`(?P<name>[\w.]+)`:\n\n```\w+\n(?P<content>.*?)^```|^\$ (?P<command>[^\n]+)",
    re.DOTALL | re.MULTILINE,
)
# The `site` fixture has started the servers, on other ports. Its home has all other tests' models.
LEFT_OUT = ("pixkiln up", "export ", "pixkiln backup", "pixkiln down")


@pytest.fixture
def deployments_removed(site, tmp_path):
    """Other tests share this server, so end the schedules as the page says."""
    yield
    (tmp_path / "models.toml").write_text("[models]")
    run_command("deploy", "--models", tmp_path / "models.toml")


def follow_the_page(site, folder):
    search_path = os.pathsep.join([str(site.scripts), site.env["PATH"]])
    environment = site.env | site.addresses | {"PATH": search_path, "USER": "owner"}
    for step in FILE_OR_COMMAND.finditer(PAGE):
        command = step["command"]
        if not command:
            (folder / step["name"]).write_text(step["content"])
        elif not command.startswith(LEFT_OUT):
            process = subprocess.run(
                ["bash", "-c", command],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            print(f"$ {command}\n{process.stdout}{process.stderr}")
            assert process.returncode == 0, command


def active_crons(site, deployment):
    schedules = site.deployment(deployment)["schedules"]
    return [entry["schedule"]["cron"] for entry in schedules if entry["active"]]


@pytest.mark.usefixtures("deployments_removed")
def test_the_tutorial_leads_from_an_export_to_retraining_and_nightly_predictions(
    site, need, tmp_path
):
    need(weights.cached("dinov2_small"), "weights from: python -m tests.support.weights")
    follow_the_page(site, tmp_path)

    worst = rows_in(tmp_path / "review/suspects.csv")[:4]
    suggested = {row["path"]: row["suggested"] for row in worst}
    assert suggested == {f"images/{digit}.png": str(digit) for digit in range(4)}
    assert (tmp_path / "review/review.html").is_file()

    assert active_crons(site, "train/handwriting") == ["0 3 * * 1"]
    assert active_crons(site, "predict/handwriting") == ["0 1 * * *"]
    aliases = site.mlflow().get_registered_model("handwriting").aliases
    assert {alias: int(n) for alias, n in aliases.items()} == {"champion": 2, "previous": 1}

    rows = rows_in(tmp_path / "predictions.csv")
    assert len(rows) == 97
    assert {row["model_version"] for row in rows} == {"2"}
    labels = load_digits().target
    correct = [row for row in rows if int(row["label"]) == labels[int(Path(row["path"]).stem)]]
    assert len(correct) >= 85
    assert list(tmp_path.glob("predictions.csv.pixkiln/to-label-*.json"))
