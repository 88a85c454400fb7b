"""A working week on tiny data: review, correct, try, compare, tune, promote, label, retrain."""

import json
import shlex
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from pixkiln import tasks
from pixkiln.tasks.tuning.study import Study
from tests.support import weights
from tests.support.commands import command_json, run_command
from tests.support.images import write
from tests.support.pages import Page
from tests.support.predictions import rows_in
from tests.support.scenes import scene, smaller_copy

QUICK = ("--name", "week", "--recipe", "sprint", "--image-size", 16, "--epochs", 3)
QUICK += ("--batch-size", 16)


def tiles(folder):
    """Red and blue tiles. Two labels are wrong, one of them in the test split, and one leaks."""
    files = {}
    for colour in ("red", "blue"):
        for number in range(40):
            split = "test" if number < 8 else "train"
            files[f"{split}/{colour}/{number}.png"] = scene(number, colour)
    files["train/red/wrong.png"] = scene(50, "blue")
    files["test/blue/wrong.png"] = scene(51, "red")
    files["test/red/leak.jpg"] = smaller_copy(scene(20, "red"))
    return write(folder, files)


def test_a_week_from_a_review_to_retraining_on_new_labels(site, need, tmp_path):
    need(weights.cached("dinov2_small"), "weights from: python -m tests.support.weights")
    data = tiles(tmp_path / "tiles")

    first = command_json("train", data, *QUICK, "--lr", 1e-6, "--output", tmp_path / "first")
    files = {row["path"]: row for row in rows_in(tmp_path / "first/manifest.csv")}
    assert first["near_duplicates"] == 0 and files["train/red/20.png"]["status"] == "skipped"
    command_json("promote", "week", 1)  # It has learnt nothing, so the gate may have refused it.
    images = Page((tmp_path / "first/report.html").read_text()).images
    assert "Heat map" in {image["alt"] for image in images}

    review = command_json("review", data, "--image-size", 56, "--output", tmp_path / "review")
    assert (review["near_duplicates"], review["groups_across_splits"]) == (2, 1)
    suspects = tmp_path / "review/suspects.csv"
    worst = {row["path"]: row["suggested"] for row in rows_in(suspects)[:2]}
    assert worst == {"train/red/wrong.png": "blue", "test/blue/wrong.png": "red"}
    suspects.write_text("path,label\n" + "".join(f"{path},{worst[path]}\n" for path in worst))
    corrected = ("--dataset", data, "--extra-dataset", suspects)

    idea = command_json("train", *corrected, *QUICK, "--no-promote")
    assert (idea["version"], idea["promoted"], idea["accuracy"]) == (2, False, 1)
    comparison = command_json("compare", "week", "week/2", *corrected)
    assert comparison["count"] == 18
    assert comparison["gain"] == 1 - idea["comparison"]["champion"] == comparison["fixed"] / 18

    # The default's learning rate is too low to learn anything.
    site.configure(
        'recipes.slow = { base = "sprint", lr = 1e-6, batch_size = 16 }\n'
        "tune.slow = { lr = [0.15], batch_size = [], augment = [] }"
    )
    search = (*corrected, *QUICK[:2], "--recipe", "slow", *QUICK[4:], "--no-promote")
    with mock.patch.object(Study, "finish", side_effect=KeyboardInterrupt):
        run_command("tune", *search, status=130)
    tuned = command_json("tune", *search)
    default, better = tuned["trials"]
    assert (default["values"], tuned["best_values"]) == ({}, {"lr": 0.15})
    assert (tuned["version"], tuned["job_id"]) == (3, better["job_id"])
    assert tuned["weights_sha256"] == idea["weights_sha256"]
    assert [site.record(trial["job_id"])["attempts"] for trial in tuned["trials"]] == [1, 1]
    assert len(list(site.home.glob(f"jobs/{default['job_id'][:-1]}*"))) == 2
    assert len(site.record(default["job_id"])["flow_run_ids"]) == 2
    assert not (site.home / "jobs" / default["job_id"] / "model").exists()
    mlflow = site.mlflow()
    runs = [
        mlflow.get_run(site.record(each["job_id"])["mlflow_run_id"]) for each in tuned["trials"]
    ]
    assert len({run.data.tags["mlflow.parentRunId"] for run in runs}) == 1
    assert ["test_accuracy" in run.data.metrics for run in runs] == [False, True]
    pages = site.of_run("artifacts", tuned["flow_run_id"])
    assert {"trials", "report"} <= {page["key"] for page in pages}
    assert all(page["data"] == 100 for page in pages if page["type"] == "progress")
    command = shlex.split(command_json("models", "week")["versions"][0]["command"])
    assert command[command.index("--lr") + 1] == "0.15"
    table = tomllib.loads(tuned["models_toml"])["models"]["week"]
    assert (table["lr"], table["recipe"]) == (0.15, "slow") and "no_promote" not in table

    command_json("promote", "week", 3)
    new = {f"{n}.png": scene(n, "green" if n % 2 else "red") for n in range(100, 140)}
    write(tmp_path / "new", new)
    outputs = ("--output", tmp_path / "rows.csv", "--explain", tmp_path / "maps")
    predicted = command_json("predict", tmp_path / "new", "--model", "week", *outputs)
    assert (predicted["scored"], predicted["model_version"]) == (40, "3")
    assert len(list((tmp_path / "maps").glob("*.png"))) == 40

    labelled = json.loads(Path(predicted["label_studio_tasks"]).read_text())
    for task in labelled:
        (result,) = task["predictions"][0]["result"]
        if int(Path(task["data"]["image"]).stem) % 2:
            result["value"]["choices"] = ["green"]
        task["annotations"] = [{"result": [result]}]
    (tmp_path / "export.json").write_text(json.dumps(labelled))
    final = command_json("train", *corrected, "--extra-dataset", tmp_path / "export.json", *QUICK)
    command_json("promote", "week", final["version"])
    green = np.asarray(Image.open(tmp_path / "new/101.png"))
    assert tasks.load_model("week").predict(green)[0].label == "green"
    assert "green" not in tasks.load_model("week@previous").classes
