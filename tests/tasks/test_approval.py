"""Approving a version, and the history of champions, on a local registry without Prefect."""

import json
import shutil

import pytest
import torch

from pixkiln.model_zoo.card import ModelCard, Preprocessing, pack_seen
from pixkiln.model_zoo.model.weights import write_model
from pixkiln.tasks.config.analysis_parameters import ReproduceParameters
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.data.formats.fetch import fetch_source
from pixkiln.tasks.data.manifest import MANIFEST_FILE, used
from pixkiln.tasks.data.prepared import build_dataset
from pixkiln.tasks.data.restoring import apply_corrections
from pixkiln.tasks.data.scan import scan_dataset
from pixkiln.tasks.evaluation.gate import Verdict
from pixkiln.tasks.evaluation.judging import Terms
from pixkiln.tasks.labels.store import LabelStore
from pixkiln.tasks.planning.reproduction import Original, restore_data
from pixkiln.tasks.registry import connection
from pixkiln.tasks.registry.address import local_artifacts
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.training_record import (
    RECORD_FILE,
    TrainingRecord,
    origin_of,
    read_training_record,
)
from pixkiln.tasks.registry.version import RECORD_TAG, TERMS_TAG, VERDICT_TAG, WEIGHTS_TAG
from pixkiln.tasks.storage.store import read_file
from tests.support.commands import command_json, run_command
from tests.support.images import colours, write
from tests.support.labels import add, write_table

NETWORK = """
from torch import nn

class Mean(nn.Linear):
    def forward(self, images):
        return super().forward(images.mean((2, 3)))

def build(classes, image_size):
    return Mean(3, classes)
"""
RIGHT = [[0.0, 0, 1], [1, 0, 0]]
WRONG = RIGHT[::-1]


def aliases(name):
    stored = connection.client().get_registered_model(name).aliases
    return {alias: int(number) for alias, number in stored.items()}


def history(name, *keys):
    changes = command_json("models", name)["history"]
    return [tuple(change[key] for key in keys) for change in changes]


def register_empty(name, *verdicts):
    """As release 0.2 left them. A promotion by hand reads none of their files."""
    mlflow = connection.client()
    mlflow.create_registered_model(name)
    for promoted in verdicts:
        verdict = json.dumps({"promoted": promoted, "reason": "Its score.", "comparison": None})
        mlflow.create_model_version(
            name, "s3://models", tags={VERDICT_TAG: verdict, WEIGHTS_TAG: "a"}
        )
    return mlflow


def make_pending(name, number, champion):
    registry = Registry()
    verdict = Verdict(promoted=False, pending=True, reason="It was better.")
    tags = {VERDICT_TAG: verdict.to_json(), TERMS_TAG: Terms(champion).to_json()}
    version = registry.require(name, number)
    assert registry.promote(version, registry.find(name, "champion"), to="pending", tags=tags)


def test_every_change_of_champion_says_who_made_it_and_why(shared_home):
    mlflow = register_empty("tiles", True, True, False, False, False)
    mlflow.set_registered_model_alias("tiles", "champion", "3")  # In MLflow's UI.
    make_pending("tiles", 4, champion=3)
    run_command("promote", "tiles", "pending", "--by", "QA", "--reason", "Looked\nat it: 良い")
    run_command("rollback", "tiles", LOGNAME="operator")
    run_command("promote", "tiles", 3)  # No change.
    registry = Registry()
    registry.promote(registry.require("tiles", 5), registry.require("tiles", 3), reason="Better.")
    mlflow.set_registered_model_alias("tiles", "champion", "1")

    assert history("tiles", "version", "kind", "by") == [
        (1, "gate", "gate"),
        (2, "gate", "gate"),
        (3, "unrecorded", None),
        (4, "approval", "QA"),
        (3, "rollback", "operator"),
        (5, "gate", "gate"),
        (1, "unrecorded", None),
    ]
    reasons, times = zip(*history("tiles", "reason", "time"), strict=True)
    assert reasons[3:6] == ("Looked at it: 良い", "Rolled back.", "Better.")
    assert times[0] <= times[3] <= times[5] and times[6] is None
    assert "QA" in run_command("models", "tiles").stdout
    assert "No version" in run_command("promote", "tiles", "pending", status=2).stderr
    assert "by" in run_command("rollback", "tiles", "--by", "a\x1b[2J", status=2).stderr


def test_a_declined_version_becomes_the_challenger(shared_home):
    register_empty("roofs", False, False)
    make_pending("roofs", 1, champion=None)
    assert (
        "waits for approval"
        in run_command("export", "roofs", "--output", shared_home / "a.onnx", status=2).stderr
    )
    make_pending("roofs", 2, champion=None)
    assert "version 2" in run_command("promote", "roofs", 1, "--decline", status=2).stderr
    run_command("promote", "roofs", "pending", "--decline", "--by", "QA", "--reason", "Blurred.")
    listed = command_json("models", "roofs")
    assert (aliases("roofs"), listed["history"]) == ({"challenger": 2}, [])
    assert listed["versions"][0]["reason"] == "Declined by QA. Blurred."


def test_a_tag_that_was_edited_in_mlflow_stops_no_rollback(shared_home):
    mlflow = register_empty("edited", False, False)
    for number in (1, 2):
        run_command("promote", "edited", number)
    mlflow.set_registered_model_tag("edited", "pixkiln.champion.000001", "oops")
    run_command("rollback", "edited")
    assert history("edited", "version", "kind") == [
        (1, "unrecorded"),
        (2, "manual"),
        (1, "rollback"),
    ]


class KilledError(BaseException):
    pass


@pytest.fixture
def kill_at_write(shared_home, monkeypatch):
    """`kill_at_write(N, *arguments)` runs a command that dies after N writes to the registry."""
    mlflow = connection.client()
    writes_left = [-1]

    def dying(write):
        def call(name, key, *value):
            if not key.startswith("pixkiln.lock."):
                writes_left[0] -= 1
                if writes_left[0] == -1:
                    raise KilledError
            return write(name, key, *value)

        return call

    def run(writes, *arguments):
        writes_left[0] = writes
        with pytest.raises(KilledError):
            run_command(*arguments)

    for method in (
        "set_registered_model_tag",
        "set_registered_model_alias",
        "delete_registered_model_alias",
        "set_model_version_tag",
    ):
        monkeypatch.setattr(mlflow, method, dying(getattr(mlflow, method)))
    return run


def newest_reason(name):
    return command_json("models", name)["versions"][0]["reason"]


@pytest.mark.full
@pytest.mark.parametrize(("asked_for", "number"), [("previous", 1), ("pending", 3)])
def test_a_change_that_is_killed_at_any_write_and_repeated_happens_once(
    kill_at_write, asked_for, number
):
    for writes in range(4 if asked_for == "previous" else 7):
        name = f"{asked_for}-{writes}"
        mlflow = register_empty(name, True, True, False)
        mlflow.set_registered_model_alias(name, "previous", "1")
        mlflow.set_registered_model_alias(name, "champion", "2")
        if asked_for == "pending":
            make_pending(name, 3, champion=2)
        kill_at_write(writes, "promote", name, asked_for, "--by", "QA")
        assert history(name, "version")[-1] == (aliases(name)["champion"],)
        run_command("promote", name, asked_for, "--by", "QA")
        assert aliases(name) == {"champion": number, "previous": 2}
        assert history(name, "version", "by") == [(1, "gate"), (2, "gate"), (number, "QA")]
        if asked_for == "pending":
            assert newest_reason(name) == "Approved by QA. It was better."


def test_a_decline_that_is_killed_at_any_write_can_be_repeated(kill_at_write):
    for writes in range(3):
        name = f"declined-{writes}"
        register_empty(name, False)
        make_pending(name, 1, champion=None)
        decline = "promote", name, "pending", "--decline", "--by", "QA"
        kill_at_write(writes, *decline)
        run_command(*decline)
        assert (aliases(name), newest_reason(name)) == ({"challenger": 1}, "Declined by QA.")


def register_trained(home, tmp_path, folder, artifacts):
    """Three versions of "tiles", each with a manifest and a record. The first is always wrong."""
    (tmp_path / "mean.py").write_text(NETWORK)
    (home / "pixkiln.toml").write_text(f'[networks]\nmean = "{tmp_path}/mean.py"\n')
    params, settings = TrainParameters(dataset=str(folder)), load_settings()
    source = fetch_source(params.dataset, settings)
    data = build_dataset(
        scan_dataset(
            source, params.dataset_spec(), lambda *_: Preprocessing(size=16), settings.limits
        )
    )
    card = ModelCard(
        network="mean",
        code=NETWORK,
        classes=data.classes,
        preprocessing=data.preprocessing,
        provenance={"dataset": data.title, "recipe": {"metric": "accuracy"}},
    )
    files = [
        data.folder / MANIFEST_FILE,
        TrainingRecord(origin=origin_of(params, data)).write(tmp_path),
    ]
    experiment = connection.client().create_experiment("tiles", artifacts)
    for number, weight in enumerate((WRONG, RIGHT, RIGHT)):
        weights = {"weight": torch.tensor(weight) * (number + 1), "bias": torch.zeros(2)}
        write_model(tmp_path / f"{number}", card, weights, pack_seen(()))
        run = connection.client().create_run(experiment).info.run_id
        tags = {RECORD_TAG: RECORD_FILE}
        Registry().register("tiles", run, model=tmp_path / f"{number}", files=files, tags=tags)


@pytest.mark.full
def test_a_pending_version_is_compared_again_with_a_new_champion(home, tmp_path):
    folder = write(tmp_path / "tiles", colours())
    register_trained(home, tmp_path, folder, str(tmp_path / "artifacts"))
    make_pending("tiles", 3, champion=None)
    run_command("promote", "tiles", 2)
    assert "A tie keeps the champion" in run_command("promote", "tiles", "pending", status=1).stderr
    assert aliases("tiles") == {"champion": 2, "challenger": 3}

    make_pending("tiles", 3, champion=2)
    run_command("promote", "tiles", 1)
    shutil.rmtree(home / "cache")
    folder.rename(tmp_path / "away")
    assert "still waits" in run_command("promote", "tiles", "pending", status=1).stderr
    assert aliases("tiles") == {"champion": 1, "previous": 2, "pending": 3}

    # Its images are found by their content, and keep the labels that they had.
    write(folder, {f"unsorted/{n}.png": image for n, image in enumerate(colours().values())})
    printed = run_command("promote", "tiles", "pending").stdout
    assert "100.00% against 0.00% for version 1" in printed
    assert aliases("tiles") == {"champion": 3, "previous": 1}


@pytest.mark.full
def test_the_repeated_comparison_uses_the_labels_of_today(home, tmp_path):
    folder = write(tmp_path / "tiles", colours(each=60))
    register_trained(home, tmp_path, folder, str(tmp_path / "artifacts"))
    make_pending("tiles", 3, champion=None)
    run_command("promote", "tiles", 1)
    registry = Registry()
    version = registry.require("tiles", 3)
    tested = [entry for entry in used(registry.manifest(version)) if entry.split == "test"]
    swapped, renamed, *_ = tested
    other = {"red": "blue", "blue": "red"}[swapped.label]
    rows = [(swapped.file.location, other), (renamed.file.location, "green")]
    add("tiles", write_table(tmp_path / "fixes.csv", rows), "--new-class", "green")

    printed = run_command("promote", "tiles", "pending").stdout
    wrong = 1 / (len(tested) - 1)
    assert f"{1 - wrong:.2%} against {wrong:.2%} for version 1" in printed
    assert "1 test image(s) with a withdrawn label or a new class were left out" in printed

    # Another spelling is the same class. A label that came from the store can be withdrawn.
    origin, card = read_training_record(registry, version).origin, registry.card(version)
    entries, origin = apply_corrections(tested, origin, card, {swapped.digest: (other.upper(),)})
    assert entries[0].label == other
    assert apply_corrections(entries, origin, card, {})[0] == tested[1:]


@pytest.mark.full
def test_labels_history_and_a_pending_version_outlive_their_home(home, tmp_path, monkeypatch):
    """The dataset is inside the home, as the demo's is."""
    register_trained(home, tmp_path, write(home / "tiles", colours()), local_artifacts().as_uri())
    make_pending("tiles", 3, champion=None)
    run_command("promote", "tiles", 1, "--by", "QA")
    added = colours(each=1, first=100)
    add("tiles", write(tmp_path / "added", added))
    labels = command_json("labels", "list", "tiles")
    run_command("backup", tmp_path / "home.tar")
    for folder in (home, tmp_path / "added"):
        shutil.rmtree(folder)

    monkeypatch.setenv("PIXKILN_HOME", str(tmp_path / "restored"))
    run_command("restore", tmp_path / "home.tar")
    assert command_json("labels", "list", "tiles") == labels
    store = LabelStore("tiles")
    copies = store.files(store.read().images.keys()).values()
    assert set(map(read_file, copies)) == set(added.values())
    assert not restore_data(Original(ReproduceParameters(model="tiles/2"))).gone
    run_command("promote", "tiles", "pending", "--by", "QA")
    assert history("tiles", "version", "kind") == [(1, "manual"), (3, "approval")]
    assert not home.exists()
