"""Versions that wait for approval, and that are trained again after their dataset has changed."""

import shutil

from pixkiln import flows
from pixkiln.tasks.registry.registry import Registry
from tests.support.commands import command_json, run_command
from tests.support.images import colours, write
from tests.support.site import wait_for

QUICK = {"epochs": 2, "batch_size": 16, "model": "simple_cnn", "require_approval": True}


def test_an_approved_warm_start_is_reproduced_from_its_own_record(site, tmp_path, monkeypatch):
    folder = write(tmp_path / "kept", colours())
    first = flows.train(str(folder), **QUICK)
    assert (first.pending, first.promoted) == (True, False)
    assert "waits for approval" in flows.train(str(folder), skip_unchanged=True, **QUICK).reason
    assert flows.promote("kept", version="pending", by="QA", reason="Looks right.") == 1

    write(folder, colours(first=30, each=10))
    second = flows.train(str(folder), warm_start=True, min_gain=-1, **QUICK)
    assert second.pending and second.weights_sha256 != first.weights_sha256
    events = [("pending", "1"), ("promoted", "1"), ("pending", "2")]
    wait_for(lambda: site.announced("kept") == events, 30)
    run_command("promote", "kept", "pending")  # A warm start would now begin elsewhere.
    listed = command_json("models", "kept")
    assert [change["version"] for change in listed["history"]] == [1, 2]

    manifest = Registry().manifest(Registry().require("kept", 2))
    relabelled, deleted, *_ = (each.file.name for each in manifest if each.split == "train")
    (folder / relabelled).rename(folder / "red/was-blue.png")
    (folder / deleted).rename(tmp_path / "deleted.png")
    write(folder, colours(["green"]))
    shutil.rmtree(site.home / "cache/pixels/32px-v1")
    shutil.rmtree(site.home / "jobs" / second.job_id)
    gone = command_json("reproduce", "kept/2", status=1)
    assert (gone["identical"], gone["missing_images"], gone["job_id"]) == (False, [deleted], None)

    (tmp_path / "deleted.png").rename(folder / "green/back.png")
    again = command_json("reproduce", "kept/2")
    assert (again["identical"], again["weights_sha256"]) == (True, second.weights_sha256)
    assert (again["missing_images"], again["differences"]) == ([], [])
    assert command_json("models", "kept") == listed

    job = site.record(again["job_id"])["key"]
    monkeypatch.setattr("pixkiln.model_zoo.trainer.session.cpu_name", lambda: "Another CPU")
    (difference,) = flows.reproduce("kept/2").differences
    assert "and is Another CPU" in difference and site.record(again["job_id"])["key"] != job


def test_a_time_limit_and_a_weights_file_that_is_gone_are_reproduced(site, tmp_path):
    import torch

    from pixkiln.model_zoo.card import ModelCard, Preprocessing
    from pixkiln.model_zoo.networks.build import build_network

    card = ModelCard(network="simple_cnn", classes=("a", "b"), preprocessing=Preprocessing(size=32))
    torch.save(build_network(card).state_dict(), tmp_path / "start.pth")
    folder = write(tmp_path / "hurried", colours())
    hurried = {"epochs": 10_000, "time_limit_minutes": 0.01, "weights": str(tmp_path / "start.pth")}
    result = flows.train(str(folder), **QUICK | hurried)
    assert site.events(result.job_id, "plan")
    (tmp_path / "start.pth").unlink()
    moved = folder.rename(tmp_path / "moved")
    again = flows.reproduce("hurried/1", dataset=str(moved))
    assert again.identical and not again.missing_images
