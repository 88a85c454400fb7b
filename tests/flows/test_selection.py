"""`auto` tries candidates, over the runs of one model."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from pixkiln import flows
from pixkiln.model_zoo.card import ModelCard, Preprocessing
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.networks.build import build_network
from pixkiln.tasks.planning import pretrained
from pixkiln.tasks.registry.state_dicts import WeightsFile
from pixkiln.tasks.steps import selecting
from pixkiln.tasks.tuning import evidence
from tests.support.constants import set_constants
from tests.support.images import encode, picture, write


def slopes(first=0, count=75):
    """Brighter to the left, or to the right. `sprint` flips them, and so can only guess."""
    files = {}
    for number in range(first, first + count):
        for name, direction in (("left", -1), ("right", 1)):
            noise = np.random.default_rng([number, direction + 1]).normal(0, 25, (16, 16, 3))
            pixels = noise + np.linspace(50, 200, 16)[::direction, None]
            files[f"{name}/{number}.png"] = encode(
                Image.fromarray(pixels.clip(0, 255).astype("u1"))
            )
    return files


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The networks that can be fetched. They are small, and have random weights."""
    networks = set()
    set_constants(
        monkeypatch,
        dinov2_depth=1,
        dinov2_pooled_blocks=(1,),
        second_backbone="resnet18",
        convnet_sizes=(32,),
        convnet_max_epochs=7,
    )

    def fetch(network):
        if network not in networks:
            raise PixkilnError(f"Cannot fetch the weights of {network}.")
        torch.manual_seed(0)
        card = ModelCard(network=network, classes=("",), preprocessing=Preprocessing(size=112))
        path = tmp_path / network
        if not path.exists():
            path.touch()
        return WeightsFile(path, build_network(card).state_dict())

    monkeypatch.setattr(pretrained, "fetch_pretrained", fetch)
    return networks


def tried(output):
    selection = json.loads((output / "model/model.json").read_text())["provenance"]["selection"]
    return [(each["recipe"]["network"], each["state"]) for each in selection["candidates"]]


def test_the_winner_is_registered_repeated_and_kept_for_retraining(site, hub, tmp_path, run_log):
    hub.update(("dinov2_small", "resnet18", "convnext_atto"))
    data, output = write(tmp_path / "slopes", slopes()), tmp_path / "run"

    first = flows.train(str(data), job_id="slopes", output=str(output))
    assert (first.accuracy, first.promoted) == (1, True)
    assert first.job_id.startswith("slopes-") and "trial" in first.job_id
    states = tried(output)
    assert states[0] == ("sprint_net", "lost") and len(states) >= 4
    assert [state for _, state in states].count("leads") == 1
    assert "What was tried" in (output / "report.html").read_text()
    assert flows.reproduce("slopes/1").identical

    run_log.clear()
    again = flows.train(str(data), job_id="slopes")
    assert (again.version, again.job_id) == (1, first.job_id)
    write(data, slopes(first=100, count=5))
    second = flows.train(str(data), output=str(output))
    assert (second.version, second.accuracy, tried(output)) == (2, 1, states)
    assert not any(line.startswith("Trying") for line in run_log)
    assert second.train_seconds < first.train_seconds


def test_a_stopped_selection_goes_on_and_does_without_missing_weights(
    site, hub, tmp_path, run_log, monkeypatch
):
    hub.add("convnext_atto")
    data, output = write(tmp_path / "ramps", slopes(first=200)), tmp_path / "run"
    train_and_watch = selecting.train_and_watch

    def train_and_die(*arguments):
        train_and_watch(*arguments)
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(selecting, "train_and_watch", train_and_die)
        flows.train(str(data), fresh=True)
    shutil.rmtree(site.home / "cache/pixels")

    run_log.clear()
    result = flows.train(str(data), output=str(output))
    assert [line.split()[1] for line in run_log if line.startswith("Trying")] == ["convnet"]
    assert [state for _, state in tried(output)] == ["lost", "failed", "leads"]
    assert result.job_id.endswith("-final") and result.accuracy == 1
    card = json.loads((output / "model/model.json").read_text())
    assert (card["network"], card["preprocessing"]["views"]) == ("convnext_atto", "plain")
    assert card["calibration"]["held_out_count"] > 0
    assert "Cannot fetch the weights of dinov2" in (output / "report.html").read_text()

    warm = flows.train(str(data), warm_start=True, epochs=1, output=str(output))
    recipe = json.loads((output / "model/model.json").read_text())["provenance"]["recipe"]
    assert (recipe["name"], recipe["mirror"], warm.accuracy) == ("convnet", "never", 1)


def test_a_leader_that_cannot_be_finished_in_time_gives_way(site, hub, tmp_path, monkeypatch):
    hub.add("convnext_atto")
    data, output = write(tmp_path / "late", slopes(first=300)), tmp_path / "run"
    train_and_watch = selecting.train_and_watch

    def wait_in_a_queue(job, request, *arguments):
        train_and_watch(job, request, *arguments)
        result = json.loads((job.folder / "result.json").read_text())
        (job.folder / "result.json").write_text(json.dumps(result | {"train_seconds": 3600}))

    monkeypatch.setattr(selecting, "train_and_watch", wait_in_a_queue)
    result = flows.train(str(data), time_limit_minutes=60, output=str(output))
    assert tried(output)[0] == ("sprint_net", "leads")
    assert tried(output)[-1] == ("convnext_atto", "failed")
    assert result.train_seconds > 3600


def test_a_large_dataset_tries_candidates_on_a_sample(site, hub, tmp_path, monkeypatch):
    hub.update(("dinov2_small", "resnet18"))
    for module in (selecting, evidence):
        monkeypatch.setattr(module, "MAX_TRIAL_IMAGES", 40)
    noise = {f"{'ab'[seed % 2]}/{seed}.png": picture(seed, side=65) for seed in range(140)}
    data, output = write(tmp_path / "static", noise), tmp_path / "run"

    flows.train(str(data), output=str(output))
    provenance = json.loads((output / "model/model.json").read_text())["provenance"]
    first, stand_in, *others = provenance["selection"]["candidates"]
    assert stand_in["is_stand_in"] and stand_in["recipe"] == first["recipe"]
    assert first["images"] > 100 and stand_in["state"] == "lost"
    assert [each["images"] for each in (stand_in, *others) if each["score"]][:2] == [40, 40]
