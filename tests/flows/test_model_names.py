"""Which model a run belongs to when nobody names it, and when a scheduled run is skipped."""

import json
import shutil
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
from prefect import flow

from pixkiln import flows, tasks
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.recipes import RECIPES
from tests.support.commands import command_json, run_command
from tests.support.images import colours, write
from tests.support.servers import web_server

QUICK = {"epochs": 3, "batch_size": 16}
UNCHANGED = "Data and settings are unchanged since version 1."
TRAINS = "A dry run."
TAGS_SINCE_0_2 = ("source_digest", "hardware", "dataset_place", "named_after")
GPU_TARGET = '[targets.big]\nkind = "ssh"\nhosts = ["127.0.0.1"]\ngpus = 1\n'


def preview(dataset, start=flows.train, **parameters):
    """The model that a scheduled run would belong to, and why it would be skipped."""
    result = start(str(dataset), **QUICK | parameters, skip_unchanged=True, dry_run=True)
    return result.name, result.reason


@contextmanager
def as_released(site, name, *more_tags):
    """The first version lacks the tags that release 0.2 did not write."""
    mlflow = site.mlflow()
    tags = mlflow.get_model_version(name, "1").tags
    keys = {f"pixkiln.{tag}" for tag in (*TAGS_SINCE_0_2, *more_tags)} & tags.keys()
    for key in keys:
        mlflow.delete_model_version_tag(name, "1", key)
    try:
        yield
    finally:
        for key in keys:
            mlflow.set_model_version_tag(name, "1", key, tags[key])


@flow
def train_while_another_dataset_takes_the_name(dataset: str, other: str) -> None:
    request = tasks.check_parameters(tasks.TrainParameters(dataset=dataset, **QUICK))
    flows.train(other, **QUICK)
    data = tasks.prepare_dataset(tasks.fetch_dataset(dataset), request)
    plan = tasks.plan_training(request, data)
    with tasks.claim_job(request, plan, data) as job:
        trained = tasks.train_model(job, request, plan, data)
        scores = tasks.score_model(trained.folder, data)
        version = tasks.register_model(request, data, trained, scores)
        tasks.promote_model(request, data, version, scores)


@pytest.fixture
def shots(site, tmp_path_factory):
    """a/shots and b/shots have the same classes and no image in common. Each is trained once."""
    root = tmp_path_factory.getbasetemp() / "two-datasets"
    if not root.exists():
        write(root / "a/shots", colours(each=60))
        write(root / "b/shots", colours(each=60, first=1000))
        train_while_another_dataset_takes_the_name(str(root / "b/shots"), str(root / "a/shots"))
    return root


def test_unrelated_datasets_with_one_folder_name_each_keep_their_own_model(site, shots, tmp_path):
    for name in ("shots", "b-shots"):
        (version,) = command_json("models", name)["versions"]
        assert version["aliases"] == ["champion"]
    assert preview(shots / "a/shots") == ("shots", UNCHANGED)
    assert preview(shots / "b/shots") == ("b-shots", UNCHANGED)

    # It has a few images of the first dataset, and a warm start must not take that one's model.
    third = write(tmp_path / "b/shots", colours(each=60, first=55))
    assert preview(third, warm_start=True, model="simple_cnn") == ("b-shots-2", TRAINS)
    assert preview(third, flows.tune) == ("b-shots-2", TRAINS)
    assert preview(third, name="shots") == ("shots", TRAINS)
    with as_released(site, "shots", "command"):
        assert preview(shots / "a/shots") == ("shots", UNCHANGED)
        assert preview(third)[0] == "b-shots-2"


def test_other_images_in_the_same_place_do_not_take_the_model_over(shots):
    place = shots / "a/shots"
    kept = place.rename(shots / "a/kept")
    try:
        write(place, colours(each=60, first=2000))
        with pytest.raises(InputError, match='none of the images that "shots" was trained on'):
            preview(place)
        assert preview(place, name="shots") == ("shots", TRAINS)
    finally:
        shutil.rmtree(place)
        kept.rename(place)


def test_a_dataset_keeps_its_model_when_it_is_packed_moved_grown_or_relabelled(shots, tmp_path):
    archive = shutil.make_archive(str(tmp_path / "shots"), "zip", shots / "b/shots")
    assert preview(archive) == ("b-shots", UNCHANGED)

    moved = shutil.copytree(shots / "a/shots", tmp_path / "moved/shots")
    write(moved, colours(each=300, first=2000))
    (moved / "blue").rename(moved / "navy")
    assert preview(moved) == ("shots", TRAINS)


def test_a_run_that_overrides_only_the_dataset_does_not_inherit_the_name(site, shots):
    retrain = site.deployment("train/retrain")
    path = f"/deployments/{retrain['id']}"
    stored = {"dataset": str(shots / "a/shots"), "name": "shots", **QUICK}
    site.api("PATCH", path, {"parameters": stored | {"skip_unchanged": True, "dry_run": True}})
    try:
        first = site.submit("train/retrain")
        second = site.submit("train/retrain", dataset=str(shots / "b/shots"))
        assert site.finish(first)["message"] == site.finish(second)["message"] == UNCHANGED
        site.log_with(second, 'is named "b-shots"')

        refusal = run_command("deploy", "--retrain-dataset", shots / "b/shots", status=2)
        assert "set both dataset and name" in refusal.stderr
        assert site.deployment("train/retrain")["parameters"]["dataset"] == stored["dataset"]
    finally:
        site.api("PATCH", path, {"parameters": retrain["parameters"]})


@pytest.mark.parametrize("is_released", [False, True])
def test_a_target_or_strategy_starts_a_run_if_it_changes_the_recipe(site, shots, is_released):
    site.configure(GPU_TARGET + GPU_TARGET.replace("big", "small").replace("= 1", "= 0"))
    data = shots / "a/shots"
    with as_released(site, "shots") if is_released else nullcontext():
        assert preview(data, target="small", processes=2)[1] == UNCHANGED
        assert preview(data, target="big")[1] == TRAINS
        assert preview(data, strategy="fsdp")[1] == TRAINS


def test_a_release_with_other_recipes_starts_no_run(shots, monkeypatch):
    monkeypatch.setitem(RECIPES, "sprint", replace(RECIPES["sprint"], name="faster", lr=1e-3))
    assert preview(shots / "a/shots")[1] == UNCHANGED


def test_another_models_new_champion_starts_a_run_and_its_own_does_not(site, shots):
    mlflow = site.mlflow()
    mlflow.create_registered_model("base")

    def give_base_the_champion_of(name):
        source = mlflow.get_model_version_by_alias(name, "champion")
        copy = mlflow.create_model_version("base", source.source, source.run_id, source.tags)
        command_json("promote", "base", copy.version)

    data = shots / "a/shots"
    derived = {"name": "derived", "weights": "base@champion", "recipe": "sprint"}
    give_base_the_champion_of("shots")
    flows.train(str(data), **QUICK, **derived)
    assert preview(data, **derived)[1] == UNCHANGED
    give_base_the_champion_of("b-shots")
    assert preview(data, **derived)[1] == TRAINS
    give_base_the_champion_of("derived")
    assert preview(data, **derived)[1] == UNCHANGED


def test_prefect_is_given_no_secret_that_is_in_a_datasets_address(site, tmp_path):
    archive = shutil.make_archive(str(tmp_path / "all"), "zip", write(tmp_path / "x", colours()))
    path = "/signed.zip?token=hunter2"
    with web_server({path: Path(archive).read_bytes()}) as (address, requests):
        result = command_json("train", address + path, "--dry-run")
    assert result["reason"] == TRAINS and {request[0] for request in requests} == {path}
    runs = json.dumps(site.api("POST", "/flow_runs/filter", {"sort": "START_TIME_DESC"}))
    assert "signed.zip?token=***" in runs and "hunter2" not in runs
