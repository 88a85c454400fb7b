"""The same command resumes a job that an earlier release planned in another way."""

from contextlib import suppress
from dataclasses import replace

import pytest
import torch
import torchvision

from pixkiln import tasks
from pixkiln.model_zoo.networks.backbones import BACKBONES
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.tasks.jobs.staging import stage
from pixkiln.tasks.planning import pretrained, resuming
from pixkiln.tasks.registry.state_dicts import WeightsFile
from tests.support import weights
from tests.support.images import colours, write
from tests.support.scenes import scene, smaller_copy

pytestmark = pytest.mark.usefixtures("shared_home")


def interrupted_run(dataset, **parameters):
    """The steps of a train run, up to the start of its ranks. Returns the job."""
    request = tasks.check_parameters.fn(tasks.TrainParameters(dataset=str(dataset), **parameters))
    data = tasks.prepare_dataset.fn(tasks.fetch_dataset.fn(str(dataset)), request)
    plan = tasks.plan_training.fn(request, data)
    with suppress(KeyboardInterrupt), tasks.claim_job(request, plan, data) as job:
        stage(job, plan, data, request.params, flow_run_url="").write(job.folder)
        raise KeyboardInterrupt
    return job


def publish_convnext(monkeypatch, path, seed):
    """Other weights for each seed. The network has two narrow blocks, to keep the test quick."""

    def narrow(_name, **options):
        blocks = [torchvision.models.convnext.CNBlockConfig(8, None, 2)]
        return torchvision.models.ConvNeXt(blocks, **options)

    monkeypatch.setattr(torchvision.models, "get_model", narrow)
    torch.manual_seed(seed)
    path.touch()
    published = WeightsFile(path, narrow("convnext_tiny").state_dict())
    monkeypatch.setattr(pretrained, "fetch_pretrained", lambda _: published)


@pytest.mark.full
@pytest.mark.parametrize(
    ("side", "parameters", "recipe"),
    [(80, {}, "finetune"), (16, {}, "resnet"), (80, {"recipe": "finetune"}, "finetune")],
    ids=["photos", "thumbnails", "named recipe"],
)
def test_a_convnext_job_of_release_0_2_keeps_its_recipe_size_and_weights(
    tmp_path, monkeypatch, side, parameters, recipe
):
    data = write(tmp_path / tmp_path.name, colours(each=10, side=side))
    command = {"model": "convnext_tiny", **parameters}
    with monkeypatch.context() as then:
        then.setitem(BACKBONES, "convnext_tiny", replace(BACKBONES["convnext_tiny"], probe=False))
        publish_convnext(then, tmp_path / "torchvision.pth", seed=0)
        old = interrupted_run(data, **command)
    assert old.record.settings["recipe"] == recipe

    publish_convnext(monkeypatch, tmp_path / "timm.pth", seed=1)
    for _ in range(2):
        assert interrupted_run(data, **command).record.key == old.record.key

    # Other parameters, or other images, make a new job as it is planned today.
    others = [interrupted_run(data, **command, seed=1)]
    others.append(interrupted_run(write(data, colours(each=1, first=50, side=side)), **command))
    for new in others:
        assert new.record.settings["recipe"] == parameters.get("recipe", "probe")
        assert new.record.settings["start_weights"] != old.record.settings["start_weights"]


@pytest.mark.full
def test_a_compact_job_of_release_0_2_keeps_its_dinov2(tmp_path, monkeypatch, need):
    need(weights.cached("dinov2_small"), "the weights of dinov2_small")
    data = write(tmp_path / tmp_path.name, colours(each=10, side=100))
    with monkeypatch.context() as then:
        then.setitem(RECIPES, "compact", replace(RECIPES["probe"], name="compact", image_size=84))
        old = interrupted_run(data, recipe="compact")
    assert old.record.settings["image_size"] == 84
    assert interrupted_run(data, recipe="compact").record.key == old.record.key


@pytest.mark.full
def test_a_job_that_began_with_near_duplicates_keeps_them_and_no_other_does(tmp_path, monkeypatch):
    files = {
        f"{split}/{colour}/{number}.png": scene(number, colour)
        for colour in ("red", "blue")
        for split, numbers in (("train", range(10)), ("test", range(10, 14)))
        for number in numbers
    }
    files["train/red/leak.jpg"] = smaller_copy(scene(10, "red"))
    data = write(tmp_path / "leaky", files)
    with monkeypatch.context() as then:
        then.setattr(resuming, "leave_out_near_duplicates", lambda *_: None)
        old = interrupted_run(data)
    assert old.record.settings["images"] == len(files)

    assert interrupted_run(data).record.key == old.record.key
    assert interrupted_run(data, job_id=old.id).record.key == old.record.key
    for other in ({"fresh": True}, {"seed": 1}):
        assert interrupted_run(data, **other).record.settings["images"] == len(files) - 1
