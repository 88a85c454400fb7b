"""Versions, aliases and the gate, with flows that are called in this process."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas
import pytest
from PIL import Image

from pixkiln import flows
from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.card import read_card, read_seen
from pixkiln.tasks.registry import connection
from pixkiln.tasks.registry.registry import Registry
from tests.support.commands import command_json, run_command
from tests.support.images import colours, encode, picture, write
from tests.support.site import DEAD_ADDRESS

QUICK = {"epochs": 3, "batch_size": 16}
WITHOUT_PIXKILN = """
import json, sys
from pathlib import Path
sys.modules["pixkiln"] = None
import mlflow.pyfunc, pandas
model, image = mlflow.pyfunc.load_model(sys.argv[1]), Path(sys.argv[2]).read_bytes()
batches = (pandas.DataFrame({"image": [image] * count}) for count in (1, 2, 7))
print(json.dumps([list(model.predict(batch)["label"]) for batch in batches]))
"""
TAKE_THE_LOCK = """
import time
from pixkiln.tasks.registry.registry import Registry
Registry().model_names()  # The first request imports mlflow, which takes seconds.
print("asking", flush=True)
with Registry().lock("shared"):
    print(time.time())
"""


def aliases(site, name):
    return {k: int(v) for k, v in site.mlflow().get_registered_model(name).aliases.items()}


def test_a_new_target_accuracy_makes_a_new_champion_without_training(site, tmp_path):
    import mlflow.pyfunc

    data = str(write(tmp_path / "inks", colours(each=100)))
    strict = flows.train(data, **QUICK, target_accuracy=0.999)
    assert (strict.accepted_share, strict.accepted_accuracy) == (0, None)
    loose = flows.train(data, **QUICK, target_accuracy=0.7)
    assert (loose.job_id, loose.version, loose.promoted) == (strict.job_id, 2, True)
    assert loose.accepted_share > 0.7 and loose.accepted_accuracy == 1
    repeated = flows.train(data, **QUICK, target_accuracy=0.7, job_id=loose.job_id)
    assert repeated.reason == "An earlier run registered version 2. It is still the champion."

    images = pandas.DataFrame({"image": [picture(seed, "red") for seed in range(900, 905)]})
    old, new = (mlflow.pyfunc.load_model(f"models:/inks/{n}").predict(images) for n in (1, 2))
    assert "accept" in set(new["decision"]) - set(old["decision"])
    assert list(old["confidence"]) == list(new["confidence"])


def test_the_life_of_a_champion(site, tmp_path):
    """Also mlflow/mlflow issue 12395 and issue 10766, and fastai/fastai issue 3565."""
    import mlflow.pyfunc

    data = write(tmp_path / "paints", colours(each=60))
    first = flows.train(str(data), **QUICK)
    assert (first.model_uri, first.promoted, first.accuracy) == ("models:/paints/1", True, 1)

    tie = flows.train(str(data), **QUICK, seed=1)
    assert not tie.promoted and "A tie keeps the champion" in tie.reason
    assert aliases(site, "paints") == {"champion": 1, "challenger": 2}

    write(data, colours(["green"], each=60))
    wider = flows.train(str(data), **QUICK, warm_start=True, image_size=24, output=str(tmp_path))
    assert wider.promoted and "new classes: green" in wider.reason
    assert wider.comparison.champion < 0.8 < wider.comparison.candidate
    assert aliases(site, "paints") == {"champion": 3, "previous": 1, "challenger": 2}
    assert read_card(tmp_path / "model").provenance["start_weights_sha256"] == first.weights_sha256

    narrower = flows.train(str(data), **QUICK, exclude="blue", warm_start=True)
    assert not narrower.promoted and "lose the champion's class(es) blue" in narrower.reason
    # It never saw a blue image, but its ancestors did.
    narrower_folder = site.home / "jobs" / narrower.job_id / "model"
    assert read_seen(narrower_folder) == read_seen(tmp_path / "model")

    # Two versions in one process, each with its own classes and size.
    old, new = (mlflow.pyfunc.load_model(f"models:/paints/{number}") for number in (1, 3))
    green = pandas.DataFrame({"image": [picture(999, "green")]})
    assert old.predict(green)["label"][0] != "green" == new.predict(green)["label"][0]
    pinned = requirements(site, wider)
    assert any(line.startswith("torch==") for line in pinned)
    assert all("==" in line for line in pinned)

    # The served model turns a photo upright, as every other reader does.
    upright = Image.linear_gradient("L").convert("RGB")
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = encode(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    served = new.predict(pandas.DataFrame({"image": [turned]}))["confidence"][0]
    assert served == pytest.approx(
        Classifier.load(tmp_path / "model").predict(upright)[0].confidence
    )

    # It predicts where pixkiln is absent, at any batch size.
    command = [sys.executable, "-c", WITHOUT_PIXKILN, "models:/paints@champion", data / "red/0.png"]
    alone = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(alone.stdout) == [["red"], ["red"] * 2, ["red"] * 7]

    scores = flows.evaluate(str(data), model="paints/1")
    assert scores.left_out > 70 and scores.per_class["green"]["recall"] == 0

    assert command_json("rollback", "paints") == {"name": "paints", "version": 1}
    again = flows.train(str(data), **QUICK, weights="paints/1", image_size=24, job_id=wider.job_id)
    assert again.version == 3 and aliases(site, "paints")["champion"] == 1
    assert not again.promoted and "version 1 is the champion now" in again.reason
    report = (site.home / "jobs" / again.job_id / "report.html").read_text()
    assert "paints version 3 is no longer the champion" in report
    assert command_json("promote", "paints", 4) == {"name": "paints", "version": 4}
    assert aliases(site, "paints") == {"champion": 4, "previous": 1}

    site.mlflow().set_registered_model_alias("paints", "champion", "1")
    assert "the alias was moved in MLflow" in run_command("rollback", "paints", status=2).stderr
    command_json("promote", "paints", 4)

    # Two folders' names are swapped. By the new labels, the candidate is perfect.
    swapped = write(tmp_path / "swapped", colours(each=60))
    for old_name, new_name in (("red", "was-red"), ("blue", "red"), ("was-red", "blue")):
        (swapped / old_name).rename(swapped / new_name)
    assert command_json("rollback", "paints")["version"] == 1
    spoiled = flows.train(str(swapped), name="paints", **QUICK)
    assert spoiled.accuracy == 1 and not spoiled.promoted and "were relabelled" in spoiled.reason

    strangers = write(tmp_path / "other", colours(["cat", "dog"]))
    with pytest.raises(ValueError, match="Register it under another name"):
        flows.train(str(strangers), name="paints")


def requirements(site, result):
    path = site.mlflow().download_artifacts(result.mlflow_run_id, "model/requirements.txt")
    return Path(path).read_text().split()


def test_two_runs_at_once_both_finish_and_one_is_the_champion(site, tmp_path):
    """pytorch/pytorch issue 73320."""
    data = write(tmp_path / "race", colours(each=60))
    flags = "train", "--dataset", data, "--epochs", 3, "--processes", 2, "--seed"
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda seed: site.json(*flags, seed), (0, 1)))
    assert sorted(result["version"] for result in results) == [1, 2]
    loser, winner = sorted(results, key=lambda result: result["promoted"])
    assert aliases(site, "race") == {"champion": winner["version"], "challenger": loser["version"]}


def test_promotion_is_serialised_between_homes(site, tmp_path):
    other_home = {"PIXKILN_HOME": str(tmp_path)}
    with Registry().lock("shared"):
        other = site.spawn("python", "-c", TAKE_THE_LOCK, **site.addresses, **other_home)
        assert other.stdout.readline() == "asking\n"
        time.sleep(5)
        released = time.time()
    out, err = other.communicate()
    assert other.returncode == 0, err
    assert float(out) > released


def test_a_missing_champion_is_told_from_a_missing_server(site, monkeypatch):
    """mlflow/mlflow issue 16734."""
    site.mlflow().create_registered_model("bare")
    assert Registry().find("bare", "champion") is Registry().find("unheard-of", "champion") is None
    monkeypatch.setenv("MLFLOW_TRACKING_URI", DEAD_ADDRESS)
    with pytest.raises(connection.RegistryDownError, match="cannot be reached"):
        Registry(timeout_seconds=0).find("bare", "champion")
