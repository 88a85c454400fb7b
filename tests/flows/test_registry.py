"""Versions, aliases and the gate, with flows that are called in this process."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas
import pytest
from PIL import Image

from pixkiln import flows
from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo._card import read_card, read_seen
from tests.support.images import colours, encode, picture, write
from tests.support.site import free_port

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


def aliases(site, name):
    return {k: int(v) for k, v in site.mlflow().get_registered_model(name).aliases.items()}


def test_the_life_of_a_champion(site, tmp_path):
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
    assert read_seen(site.home / "jobs" / narrower.job_id / "model") == read_seen(
        tmp_path / "model"
    )

    # S4: two versions in one process, each with its own classes and size.
    old, new = (mlflow.pyfunc.load_model(f"models:/paints/{number}") for number in (1, 3))
    green = pandas.DataFrame({"image": [picture(999, "green")]})
    assert old.predict(green)["label"][0] != "green" == new.predict(green)["label"][0]
    assert all("==" in line for line in requirements(site, wider))

    # D1: the served model turns a photo upright, as every other reader does.
    upright = Image.linear_gradient("L").convert("RGB")
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = encode(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    served = new.predict(pandas.DataFrame({"image": [turned]}))["confidence"][0]
    assert served == pytest.approx(
        Classifier.load(tmp_path / "model").predict(upright)[0].confidence
    )

    # S5
    command = [sys.executable, "-c", WITHOUT_PIXKILN, "models:/paints@champion", data / "red/0.png"]
    alone = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(alone.stdout) == [["red"], ["red"] * 2, ["red"] * 7]

    scores = flows.evaluate(str(data), model="paints/1")
    assert scores.left_out > 70 and scores.per_class["green"]["recall"] == 0

    assert site.json("rollback", "paints") == {"name": "paints", "version": 1}
    again = flows.train(str(data), **QUICK, weights="paints/1", image_size=24, job_id=wider.job_id)
    assert again.version == 3 and aliases(site, "paints")["champion"] == 1
    assert site.json("promote", "paints", 4) == {"name": "paints", "version": 4}
    assert aliases(site, "paints") == {"champion": 4, "previous": 1}

    # Two folders' names are swapped. By the new labels, the candidate is perfect.
    swapped = write(tmp_path / "swapped", colours(each=60))
    for old_name, new_name in (("red", "was-red"), ("blue", "red"), ("was-red", "blue")):
        (swapped / old_name).rename(swapped / new_name)
    site.pixkiln("rollback", "paints")
    spoiled = flows.train(str(swapped), name="paints", **QUICK)
    assert spoiled.accuracy == 1 and not spoiled.promoted and "were relabelled" in spoiled.reason

    strangers = write(tmp_path / "other", colours(["cat", "dog"]))
    with pytest.raises(ValueError, match="Register it under another name"):
        flows.train(str(strangers), name="paints")


def requirements(site, result):
    path = site.mlflow().download_artifacts(result.mlflow_run_id, "model/requirements.txt")
    with open(path) as file:  # noqa: PTH123
        return file.read().split()


def test_r7_two_runs_at_once_both_finish_and_one_is_the_champion(site, tmp_path):
    data = write(tmp_path / "race", colours(each=60))
    flags = "train", "--dataset", data, "--epochs", 3, "--processes", 2, "--seed"
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda seed: site.json(*flags, seed), (0, 1)))
    assert sorted(result["version"] for result in results) == [1, 2]
    loser, winner = sorted(results, key=lambda result: result["promoted"])
    assert aliases(site, "race") == {"champion": winner["version"], "challenger": loser["version"]}


def test_promotion_is_serialised_between_homes(site, tmp_path):
    holder = (
        "import time; from pixkiln.tasks._prefect.locks import promotion_lock\n"
        "with promotion_lock('shared', 0): print(time.time()); time.sleep(4); print(time.time())"
    )
    homes = [{"PIXKILN_HOME": str(tmp_path / name)} for name in "ab"]
    processes = [site.spawn("python", "-c", holder, **site.addresses, **home) for home in homes]
    (_, first_end), (second_start, _) = sorted(
        [float(word) for word in process.communicate()[0].split()] for process in processes
    )
    assert first_end < second_start


def test_s3_no_champion_is_not_no_server(site, monkeypatch):
    from pixkiln.tasks._tracking import connection, registry

    site.mlflow().create_registered_model("bare")
    assert registry.find("bare", "champion") is registry.find("unheard-of", "champion") is None
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(connection.RegistryDownError, match="cannot be reached"):
        registry.find("bare", "champion", timeout_seconds=0)
