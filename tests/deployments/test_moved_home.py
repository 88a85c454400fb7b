"""A home that is moved, copied or restored, and a stack that stops during a run."""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from pixkiln import tasks
from tests.support.commands import command_json, run_command
from tests.support.images import digits, write
from tests.support.site import Site, suspended, wait_for

STORED = Path(__file__).parents[1] / "stored"


def local_mlflow(home):
    from mlflow import MlflowClient  # Slow to import.

    return MlflowClient(*[f"sqlite:///{home}/mlflow/mlflow.db"] * 2)


def register(client, name, artifact_root, sample):
    """Register a release's sample as that release did. It becomes the champion."""
    if not client.get_experiment_by_name(name):
        client.create_experiment(name, artifact_root.as_uri())
        client.create_registered_model(name)
    run = client.create_run(client.get_experiment_by_name(name).experiment_id).info
    client.log_artifacts(run.run_id, str(sample / "registered"))
    tags = json.loads((sample / "expected.json").read_text())["tags"]
    version = client.create_model_version(name, f"{run.artifact_uri}/model", run.run_id, tags)
    client.set_registered_model_alias(name, "champion", version.version)


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A home with a version from each release, and a model that is stored outside the home."""
    folder = tmp_path_factory.mktemp("released")
    home = folder / "first home"
    (home / "mlflow").mkdir(parents=True)
    client = local_mlflow(home)
    for release in ("0.1", "0.2"):
        with tarfile.open(STORED / release / "formats.tar.xz") as archive:
            archive.extractall(folder / release, filter="data")
        register(client, "paints", home / "mlflow/artifacts", folder / release)
    register(client, "outside", folder / "nas/mlflow/artifacts", folder / "0.2")
    return folder


@pytest.mark.full
def test_models_load_after_each_move(released, tmp_path, monkeypatch):
    from mlflow.pyfunc import load_model  # Slow to import.

    original = released / "first home"
    before = files_in(original)
    home = Path(shutil.copytree(original, tmp_path / "copy"))
    for next_name in ("é 100%", "last"):
        monkeypatch.setenv("PIXKILN_HOME", str(home))
        shutil.rmtree(home / "cache", ignore_errors=True)
        for model in ("paints", "paints@champion", "paints/1", "models:/paints/2", "outside"):
            (prediction,) = tasks.load_model(model).predict(released / "0.2/images/red/0.png")
            assert prediction.label == "r"
        client = local_mlflow(home)
        source = client.get_model_version_download_uri("paints", "1")
        assert source.startswith(home.as_uri() + "/") and load_model(source)
        assert client.get_model_version("outside", "1").source.startswith(released.as_uri())
        home = home.rename(tmp_path / next_name)
    assert files_in(original) == before


@pytest.mark.full
def test_a_version_that_a_release_stored_at_the_former_path_is_fetched(
    released, tmp_path, monkeypatch
):
    first = Path(shutil.copytree(released / "first home", tmp_path / "first"))
    run_command("models", PIXKILN_HOME=str(first))
    moved = first.rename(tmp_path / "moved")
    register(local_mlflow(moved), "paints", None, released / "0.2")
    assert list(first.rglob("weights.pt"))

    monkeypatch.setenv("PIXKILN_HOME", str(moved))
    run_command("models")
    shutil.rmtree(first)
    assert "r" in tasks.load_model("paints/3").classes


@pytest.mark.full
def test_doctor_loads_each_champion_from_the_registrys_files(released, tmp_path, monkeypatch):
    home = Path(shutil.copytree(released / "first home", tmp_path / "restored"))
    monkeypatch.setenv("PIXKILN_HOME", str(home))
    tasks.load_model("paints")  # Neither this copy in the cache nor the original may hide damage.
    for weights in home.glob("mlflow/**/weights.pt"):
        weights.write_bytes(weights.read_bytes()[:1000])
    checks = {check["name"]: check for check in command_json("doctor", status=1)["checks"]}
    assert [name for name, check in checks.items() if not check["ok"]] == ["model paints"]
    assert "version 2, does not load" in checks["model paints"]["detail"]
    assert "loads and predicts" in checks["model outside"]["detail"]


@pytest.mark.full
def test_a_run_can_be_retried_at_once_after_down_and_in_a_copy_that_was_never_stopped(tmp_path):
    """To the copy, the stack was killed: its database still says that the run is Running."""
    with Site(tmp_path / "a", poll_seconds=1) as original, Site(tmp_path / "b") as copy:
        images = {f"{label}/{n}.png": file for n, (label, file) in enumerate(digits()[:600])}
        dataset = str(write(original.home / "digits", images))
        retrain = original.up().deployment("train/retrain")
        changes = {"parameters": {"dataset": dataset, "name": "moved"}, "concurrency_limit": 1}
        original.api("PATCH", f"/deployments/{retrain['id']}", changes)
        run = original.submit("train/retrain", job_id="job", epochs=20, checkpoint_epochs=1)
        wait_for(lambda: original.events("job", "checkpoint"))

        with suspended(original.ranks()):
            with suspended([p for p in original.processes() if p not in original.ranks()]):
                shutil.copytree(original.home, copy.home, dirs_exist_ok=True)
            assert copy.pixkiln("down").stdout == "No stack was up.\n"
            copy.up()
            assert copy.state(run)["type"] == "CRASHED"
            assert original.state(run)["type"] == "RUNNING"
            assert copy.deployment("train/retrain")["parameters"]["dataset"] == str(
                copy.home / "digits"
            )
            stopping = original.spawn("pixkiln", "down")
            wait_for(lambda: not original.processes("--pool cpu"))
        assert stopping.communicate()[0] == "The stack is down.\n"
        assert stored_state(original, run) == "CRASHED"

        before = files_in(original.home)
        retry = {"state": {"type": "SCHEDULED", "name": "AwaitingRetry"}, "force": True}
        copy.api("POST", f"/flow_runs/{run}/set_state", retry)
        assert copy.finish(run)["type"] == "COMPLETED"
        assert copy.events("job", "start")[-1]["step"] > 0
        assert copy.mlflow().get_model_version("moved", "1").source.startswith(copy.home.as_uri())
        image = copy.home / "digits/0/0.png"
        assert copy.pixkiln("predict", image, "--model", "moved/1").stdout.split()[1] == "0"
        assert files_in(original.home) == before

        # Services that outlive their home's path are still this home's to stop.
        renamed = copy.home.rename(tmp_path / "renamed")
        copy.pixkiln("down", PIXKILN_HOME=str(renamed))
        assert not copy.processes()


def stored_state(site, run):
    with closing(sqlite3.connect(site.home / "prefect/prefect.db")) as database:
        query = "SELECT state_type FROM flow_run WHERE id = ?"
        return database.execute(query, (run,)).fetchone()[0]
