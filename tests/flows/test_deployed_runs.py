"""The deployments, through Prefect's own command and a real worker."""

import csv
import hashlib
import json
import re
from pathlib import Path

import httpx
import pytest
from PIL import Image
from prefect.deployments import run_deployment

from tests.support import cifar
from tests.support.images import colours, encode, write
from tests.support.servers import web_server
from tests.support.site import TRAIN_STEPS, wait_for

CLASSES = ("airplane", "automobile", "bird", "cat")


def test_cifar_from_the_download_to_predictions(site, tmp_path):
    """Also PrefectHQ/prefect issue 12566 and issue 18934.

    Overriding one parameter keeps the others, and a run logs too little to lock SQLite.
    """
    server_log = site.home / "logs/prefect.log"
    earlier_bytes = server_log.stat().st_size

    # The first and the last class look alike, so that the accuracy is not a trivial 100%.
    pixels, labels = cifar.sample(700, CLASSES)
    archive = cifar.archive("cifar-10-batches-bin", pixels, labels, CLASSES, tests=200)
    with web_server({"/cifar-10-binary.tar.gz": archive}, ["cut"]) as (address, requests):
        site.configure(
            f'[datasets.cifar10]\nmirrors = ["{address}/gone", "{address}"]\n'
            f'checksums."cifar-10-binary.tar.gz" = "md5:{hashlib.md5(archive).hexdigest()}"'
        )
        flags = "-p", "epochs=3", "-p", f"output={tmp_path}", "--watch", "--watch-interval", 1
        site.prefect("deployment", "run", "train/cifar", *flags)
    assert requests[-1][1] == f"bytes={len(archive) // 2}-"
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["model_uri"], result["promoted"]) == ("models:/cifar10/1", True)
    assert 0.6 < result["accuracy"] < 0.95

    run = result["flow_run_id"]
    parameters = site.api("GET", f"/flow_runs/{run}")["parameters"]
    assert (parameters["dataset"], parameters["name"]) == ("cifar10", "cifar10")

    wait_for(lambda: site.completed_steps(run) == sorted(TRAIN_STEPS), 30)
    log = site.log_with(run, "Registered")
    assert log.count("on the CPU") == 1 and "images/s" in log and "Recipe sprint" in log
    assert len(site.of_run("logs", run)) < 50
    assert b"locked" not in server_log.read_bytes()[earlier_bytes:]
    artifacts = {a["key"] or a["type"]: a["data"] for a in site.of_run("artifacts", run)}
    assert artifacts["progress"] == 100 and "is the champion" in artifacts["report"]

    champion = site.mlflow().get_model_version_by_alias("cifar10", "champion")
    assert champion.tags["pixkiln.flow_run_url"].endswith(run)
    metrics = site.mlflow().get_run(champion.run_id).data.metrics
    assert metrics["test_accuracy"] == result["accuracy"]
    assert {"train_loss", "lr", "images_per_second", "device_memory_mb"} < metrics.keys()

    files = {
        f"{CLASSES[labels[n]]}/{n}.png": encode(Image.fromarray(pixels[n])) for n in range(500, 700)
    }
    images = write(tmp_path / "images", files)
    rows_file = tmp_path / "rows.csv"
    predicting = site.submit("predict/folder", images=str(images), output=str(rows_file))
    evaluating = site.submit("evaluate/model", dataset=str(images))
    assert site.finish(predicting)["type"] == site.finish(evaluating)["type"] == "COMPLETED"
    rows = list(csv.DictReader(rows_file.read_text().splitlines()))
    assert sum(Path(r["path"]).parent.name == r["label"] for r in rows) / 200 == result["accuracy"]
    assert site.log_with(evaluating, f"Test accuracy {result['accuracy']:.2%}")


def test_a_failed_copy_of_a_promoted_run_shows_only_its_own_outcome_until_a_retry(site, tmp_path):
    """The UI's "Copy to new run" sends the old run's tags."""
    path = f"/deployments/{site.deployment('train/cifar')['id']}/create_flow_run"
    parameters = {"dataset": str(tmp_path / "later"), "name": "later", "dry_run": True}
    copy = {"parameters": parameters, "tags": ["mine", "promoted", "accuracy 97.0%"]}
    run = site.api("POST", path, copy)["id"]
    state = site.finish(run)
    assert state["type"] == "FAILED" and "does not exist" in state["message"]
    title = r"(Give the path of a folder.*) «(train-later-\d{8}-\d{6})»"
    name = re.fullmatch(title, site.run(run)["name"])[2]
    error, *others = sorted(site.run(run)["tags"])
    assert error.startswith("error: The dataset /") and others == ["mine", "pixkiln"]
    (page,) = site.of_run("artifacts", run)
    assert page["key"] == "error" and "does not exist" in page["data"]
    log = site.log_with(run, "Finished in state Failed")
    assert "Traceback" not in log and "encountered an exception" not in log

    write(tmp_path / "later", colours())
    site.retry(run)
    assert site.finish(run)["type"] == "COMPLETED"
    assert site.run(run)["name"] == name
    assert sorted(site.run(run)["tags"]) == ["mine", "pixkiln"]
    assert "error" not in [page["key"] for page in site.of_run("artifacts", run)]


def test_a_relative_path_is_refused_and_a_run_that_a_script_named_keeps_its_name(site):
    deployment = site.deployment("train/cifar")["id"]
    parameters = {"dataset": "photos/cats"}
    run = str(run_deployment(deployment, parameters=parameters, flow_run_name="mine", timeout=0).id)
    state = site.finish(run)
    assert state["type"] == "FAILED" and "must be absolute" in state["message"]
    assert site.run(run)["name"] == "mine"
    assert any(tag.startswith("error: ") for tag in site.run(run)["tags"])
    assert "Traceback" not in site.log_with(run, "must be absolute")


@pytest.mark.parametrize("parameters", [{"epochs": 0}, {"optimizer": "lion"}, {"epoch": 3}])
def test_the_form_refuses_what_is_out_of_bounds_or_unknown(site, parameters):
    with pytest.raises(httpx.HTTPStatusError) as refusal:
        site.submit("train/cifar", **parameters)
    assert refusal.value.response.status_code in (409, 422)
    (name,) = parameters
    assert name in refusal.value.response.text
