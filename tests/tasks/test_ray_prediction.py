"""Ray targets, and what Ray's actors do. Here they run in this process, without Ray."""

import os
import sys
import tarfile
from contextlib import closing, contextmanager, nullcontext
from unittest import mock

import pytest

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.node import gpus as node_gpus
from pixkiln.tasks.config.targets.ray import RayTarget
from pixkiln.tasks.prediction import scoring
from pixkiln.tasks.prediction.ray_cluster import plan_actors
from pixkiln.tasks.prediction.ray_tasks import Actor, ActorSize, score_in_actors
from pixkiln.tasks.registry.references import resolve_model
from tests.support.commands import run_command
from tests.support.constants import set_constants
from tests.support.gated_model import GatedModel
from tests.support.images import colours, picture, write
from tests.support.models import make_model
from tests.support.predictions import counts, predict, rows_in
from tests.support.s3_mock import error, s3_mock
from tests.support.site import DEAD_ADDRESS

SETTINGS = f"""
[targets.ray]
kind = "ray"
address = "{DEAD_ADDRESS.removeprefix("http://")}"

[targets.hpc]
kind = "slurm"
"""
ONE_CORE = ActorSize(cpus=1, gpus=0)


@pytest.fixture
def model(home, tmp_path, monkeypatch):
    (home / "pixkiln.toml").write_text(SETTINGS)
    set_constants(monkeypatch, ray_task_pixels=7 * 16**2)
    return resolve_model(str(make_model(tmp_path / "model")))


@pytest.fixture
def images(tmp_path):
    others = {"bad.png": b"<html>", "no_suffix": picture(0), "notes": b"x", "notes.txt": b"x"}
    return write(tmp_path / "in", colours(each=10) | others)


def predict_in_actor(*arguments, size=ONE_CORE, on_node=nullcontext, **options):
    """The tasks run last to first, each inside `on_node`."""

    def run_tasks(setup, model_files, tasks):
        with mock.patch.dict(os.environ), closing(Actor(setup, lambda: model_files)) as actor:
            for index in reversed(range(len(tasks))):
                with on_node():
                    answer = actor.score(tasks[index])
                yield index, "bee", answer

    def score_on_ray(plan, target):
        score_in_actors(plan, size, target.env, run_tasks)

    with mock.patch.object(scoring, "score_on_ray", score_on_ray):
        return predict(*arguments, target="ray", **options)


def seeing(folder, files):
    """An `on_node` in which the folder has these files, and not its own."""

    @contextmanager
    def on_node():
        original = folder.rename(folder.with_name("original"))
        folder.mkdir()
        write(folder, files)
        try:
            yield
        finally:
            for name in files:
                (folder / name).unlink()
            folder.rmdir()
            original.rename(folder)

    return on_node


def without_times(output):
    return [row | {"scored_at": None} for row in rows_in(output)]


@pytest.mark.parametrize(
    ("name", "append"), [("rows.csv", False), ("rows.parquet", True), ("rows/", False)]
)
def test_the_output_is_a_local_runs_and_only_new_images_are_scored(
    model, images, tmp_path, name, append
):
    (images / "dangling.png").symlink_to("nowhere")
    with tarfile.open(tmp_path / "more.tar", "w") as archive:
        archive.add(images / "red", "red")
    sources = [images, tmp_path / "more.tar"]
    for new_images in ({}, {"blue/5a.png": picture(99)}):
        write(images, new_images)
        local = predict(model, sources, f"{tmp_path}/local-{name}", append=append)
        remote = predict_in_actor(model, sources, f"{tmp_path}/{name}", append=append)
        assert counts(remote) == counts(local) and remote.scored == (len(new_images) or 31)
        assert without_times(tmp_path / name) == without_times(tmp_path / f"local-{name}")


@pytest.mark.parametrize(
    ("name", "seen", "problem"),
    [
        ("a.png", {}, "cannot read"),
        ("a", {}, "cannot read"),  # It would count as no image.
        ("a.png", {"a.png": picture(0)[:50]}, "has other content in"),
        ("a.png", {"a.png": picture(0)[:-1] + b"x"}, "has other content in"),
    ],
)
def test_an_image_that_a_node_cannot_see_stops_the_run_and_is_not_stored(
    model, tmp_path, name, seen, problem
):
    folder = write(tmp_path / "in", {name: picture(0)})
    with pytest.raises(PixkilnError, match=f"node bee {problem} {folder}/{name}. Every node"):
        predict_in_actor(model, folder, tmp_path / "rows.csv", on_node=seeing(folder, seen))
    assert counts(predict_in_actor(model, folder, tmp_path / "rows.csv")) == (1, 0, 0, 0)


def test_a_node_may_have_its_own_copy_of_the_images(model, tmp_path, run_log):
    files = {"a.png": picture(0)}
    folder = write(tmp_path / "in", files)
    result = predict_in_actor(model, folder, tmp_path / "rows.csv", on_node=seeing(folder, files))
    assert counts(result) == (1, 0, 0, 0)
    assert any(line.startswith("Ray node bee: Its images have other times") for line in run_log)


def test_an_archive_that_a_node_cannot_see_is_named(model, images, tmp_path):
    (tmp_path / "tars").mkdir()
    with tarfile.open(tmp_path / "tars/a.tar", "w") as archive:
        archive.add(images / "red", "red")
    blind = seeing(tmp_path / "tars", {})
    with pytest.raises(PixkilnError, match=r"a\.tar is missing there"):
        predict_in_actor(model, tmp_path / "tars/a.tar", tmp_path / "rows.csv", on_node=blind)


def test_a_node_that_s3_refuses_stops_the_run(model, tmp_path, monkeypatch):
    refusals = []

    @contextmanager
    def without_rights():
        refusals.append(error(403, "AccessDenied"))
        yield
        refusals.clear()

    with s3_mock({"in/a.png": picture(0)}, lambda _: next(iter(refusals), None)) as (address, _):
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        arguments = model, "s3://photos/in", tmp_path / "rows.csv"
        with pytest.raises(PixkilnError, match=r"bee cannot read s3://photos/in/a.png.* AWS_"):
            predict_in_actor(*arguments, on_node=without_rights)
        assert counts(predict_in_actor(*arguments)) == (1, 0, 0, 0)


def test_files_that_go_or_change_after_the_listing_are_not_blamed_on_the_node(model, images):
    def change():
        (images / "red/0.png").unlink()
        (images / "red/1.png").write_bytes(picture(1, side=32))

    result = predict_in_actor(model, images, images.with_name("rows.csv"), after_listing=change)
    assert counts(result) == (19, 0, 2, 3)


def test_an_interrupted_run_keeps_the_chunks_that_were_finished(model, tmp_path):
    folder = write(tmp_path / "in", {f"{number:03}.png": picture(0) for number in range(150)})
    on_node = mock.Mock(side_effect=[nullcontext()] * 20 + [KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        predict_in_actor(model, folder, tmp_path / "rows.csv", on_node=on_node)
    scored, reused, *_ = counts(predict_in_actor(model, folder, tmp_path / "rows.csv"))
    assert scored and reused and len(rows_in(tmp_path / "rows.csv")) == 150


def test_code_that_the_worker_does_not_trust_reaches_no_node(model, images, tmp_path):
    custom = resolve_model(str(GatedModel(tmp_path / "gated").folder))
    with pytest.raises(InputError, match="custom code"):
        predict_in_actor(custom, images, tmp_path / "rows.csv", on_node=pytest.fail)


def test_an_actor_keeps_the_model_on_its_gpu_between_tasks(
    model, images, gpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(node_gpus, "LOCK_FOLDER", tmp_path)
    monkeypatch.setattr(node_gpus, "list_uuids", lambda: ["GPU-a"])  # Ray hides the others.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    set_constants(monkeypatch, gpu_driver_files=[tmp_path], ray_gpu_task_pixels=8 * 16**2)
    uploads = []

    @contextmanager
    def counting_uploads():
        gpus.uploads.clear()
        yield
        uploads.append(len(gpus.uploads))
        assert node_gpus.reserve(["GPU-a"], 1) is None

    size = ActorSize(cpus=2, gpus=1)
    result = predict_in_actor(
        model, images, tmp_path / "a.csv", size=size, on_node=counting_uploads
    )
    assert counts(result) == (21, 0, 2, 1) and gpus.contexts == {0}
    assert uploads[0] > 1 and uploads[1:] == [1, 1]


GPU_NODES = [{"CPU": 0}, {"CPU": 64, "GPU": 8}, {"CPU": 12, "GPU": 2}, {"CPU": 4}]


@pytest.mark.parametrize(
    ("keys", "nodes", "expected"),
    [
        ({}, [{}, {"CPU": 4}, {"CPU": 2}], ((1, 0), 6)),
        ({"cpus": 4}, [{"CPU": 6}, {"CPU": 2}], ((4, 0), 1)),
        ({}, GPU_NODES, ((6, 1), 10)),
        ({"gpus": 0}, GPU_NODES, ((1, 0), 80)),
        ({"gpus": 1, "cpus": 8, "actors": 20}, [{}], ((8, 1), 20)),
    ],
)
def test_there_is_an_actor_for_each_gpu_or_else_for_each_core(keys, nodes, expected):
    assert plan_actors(RayTarget(**keys), nodes) == expected


def test_a_cluster_without_room_for_an_actor_is_refused():
    with pytest.raises(PixkilnError, match=r"No node .* 1 GPU"):
        plan_actors(RayTarget(gpus=1), [{"CPU": 8}])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target hpc --output rows.csv", "kind slurm, which only trains"),
        ("--target hpc", "kind slurm, which only trains"),
        ("--target ray", "needs an --output"),
        ("--target ray --output rows.csv --shards 2", "Leave shards out"),
        ("--target ray --output rows.csv", "pip install 'pixkiln[ray]'"),
    ],
)
def test_a_target_that_cannot_predict_is_refused(model, images, monkeypatch, flags, message):
    monkeypatch.chdir(images.parent)
    monkeypatch.setitem(sys.modules, "ray", None)
    failure = run_command("predict", images, "--model", model.folder, *flags.split(), status=2)
    assert message in failure.stderr


def test_a_ray_target_does_not_train(model, images):
    failure = run_command("train", "--dataset", images, "--target", "ray", "--dry-run", status=2)
    assert "kind ray, which only predicts" in failure.stderr


@pytest.mark.parametrize("address", ["ray://head:10001", "http://head:8265", "local", "head:0"])
def test_an_address_that_ray_data_cannot_use_is_refused(home, address):
    (home / "pixkiln.toml").write_text(f'[targets.ray]\nkind = "ray"\naddress = "{address}"')
    assert "HOST:PORT" in run_command("doctor", "--target", "ray", status=2).stderr


def test_a_cluster_that_is_down_fails_at_once_unless_there_is_nothing_to_score(model, images):
    output = images.with_name("rows.csv")
    with pytest.raises(PixkilnError, match=r"head node at 127.0.0.1:\d+ cannot be reached"):
        predict(model, images, output, target="ray")
    predict(model, images, output)
    assert counts(predict(model, images, output, target="ray")) == (0, 21, 2, 1)
