"""A model's label store, and what a training makes of it, without a server."""

import hashlib
import shutil
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier
from unittest import mock

import numpy as np
import pytest

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.job import HELD_OUT_FILE
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.data import checks
from pixkiln.tasks.data.leakage import leave_out_near_duplicates
from pixkiln.tasks.data.manifest import used
from pixkiln.tasks.data.prepared import build_dataset, split_rows
from pixkiln.tasks.evaluation.calibration import calibrate
from pixkiln.tasks.jobs.jobs import Job, JobRecord
from pixkiln.tasks.labels import store
from pixkiln.tasks.labels.adding import NewLabel, add_labels
from pixkiln.tasks.labels.store import History, LabelStore
from pixkiln.tasks.labels.training import labels_for_scoring
from pixkiln.tasks.orchestration.servers.temporary import is_healthy
from pixkiln.tasks.planning.request import check_request
from pixkiln.tasks.planning.resuming import labels_for_run
from pixkiln.tasks.registry import connection
from pixkiln.tasks.registry.label_run import LabelRun, label_cache
from pixkiln.tasks.storage.store import describe_file
from tests.support.calibrated import CLASSES, finished_job
from tests.support.commands import command_json, run_command
from tests.support.data import by_name, labels, look
from tests.support.images import colours, picture, write
from tests.support.labels import add, look_with_labels, make_champion, write_table
from tests.support.scenes import scene, smaller_copy
from tests.support.servers import s3_server
from tests.support.site import Site, free_port, wait_for
from tests.support.team import command


@pytest.fixture(scope="module", autouse=True)
def shared_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        home = tmp_path_factory.mktemp("labels")
        patch.setenv("PIXKILN_HOME", str(home))
        yield home


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def inbox(tmp_path):
    return write(tmp_path / "inbox", {f"{n}.png": picture(100 + n) for n in range(20)})


def fixes(inbox, *given):
    """A table with these labels for the inbox's first images."""
    rows = [(inbox / f"{number}.png", label) for number, label in enumerate(given)]
    return write_table(inbox.parent / "fixes.csv", rows)


def listed(name, *image):
    return command_json("labels", "list", name, *image)["labels"]


def current(name):
    return [label["label"] for label in listed(name) if label["state"] == "current"]


def test_the_latest_label_wins_and_a_withdrawn_one_keeps_its_record(name, inbox):
    first = add(name, fixes(inbox, "red", "red"))
    again = add(name, fixes(inbox, "red", "red"))
    second = add(name, fixes(inbox, "blue", "red", "red"), by="lead")
    counts = [
        (each["added"], each["changed"], each["unchanged"]) for each in (first, again, second)
    ]
    assert counts == [(2, 0, 0), (0, 0, 2), (1, 1, 1)] and again["batch"] is None

    for _ in range(2):
        command_json("labels", "undo", name, second["batch"])
    assert current(name) == ["red", "red"]
    history = listed(name, inbox / "0.png")
    assert [(each["label"], each["by"], each["state"]) for each in history] == [
        ("red", "inspector", "current"),
        ("blue", "lead", "withdrawn"),
    ]
    assert history[0]["sha256"] == hashlib.sha256(picture(100)).hexdigest()
    shutil.rmtree(inbox)
    assert listed(name, inbox / "0.png") == listed(name, history[0]["sha256"][:8]) == history
    assert first["batch"] in run_command("labels", "undo", name, "1", status=2).stderr


def test_an_unknown_class_stops_unless_it_is_declared(name, inbox):
    make_champion(name)
    typo = ("labels", "add", name, fixes(inbox, "red", "bleu"), "--by", "lead")
    assert 'no class "bleu". Did you mean "blue"?' in run_command(*typo, status=2).stderr
    assert listed(name) == []
    assert add(name, fixes(inbox, "green"), "--new-class", "green")["added"] == 1
    assert add(name, fixes(inbox, "green", "Green"))["added"] == 1
    assert current(name) == ["green", "green"]


def test_a_typo_from_before_the_first_version_stops_the_training(name, inbox, tmp_path):
    data = write(tmp_path / "data", colours(each=10))
    add(name, fixes(inbox, "blues"))
    assert (
        '"blues", but the dataset has "blue"'
        in checks.cannot_train(look_with_labels(name, data))[0]
    )
    assert add(name, fixes(inbox, "blues"), "--new-class", "blues")["batch"]
    assert checks.cannot_train(look_with_labels(name, data)) == []


def test_bad_images_are_skipped_only_up_to_a_limit(name, inbox):
    (inbox / "0.png").write_bytes(picture(0)[:100])
    (inbox / "1.png").unlink()
    refused = run_command("labels", "add", name, fixes(inbox, *["red"] * 4), "--by", "x", status=2)
    assert "2 of the 4 labels" in refused.stderr and not LabelStore(name).read().batches
    result = add(name, fixes(inbox, *["red"] * 20))
    assert (result["added"], result["skipped"]) == (18, 2)


def test_a_multi_label_model_takes_several_labels_or_none(name, inbox, tmp_path):
    make_champion(name, multi_label=True)
    add(name, fixes(inbox, '["red", "blue"]', "[]", "red"))
    assert current(name) == [["blue", "red"], [], ["red"]]
    scan = look_with_labels(name, write(tmp_path / "data", colours(each=5)), multi_label=True)
    assert [labels(scan)[f"{inbox}/{n}.png"] for n in range(3)] == [
        '["blue", "red"]',
        "[]",
        '["red"]',
    ]


def test_two_first_writers_at_once_lose_nothing(name, inbox):
    barrier = Barrier(2, timeout=120)

    def write_half(half):
        files = [describe_file(str(inbox / f"{n}.png"), "") for n in range(half, 20, 2)]
        new = [NewLabel(file, ("red",)) for file in files]
        barrier.wait()
        return add_labels(name, new, by=str(half), source="", history=History())

    with ThreadPoolExecutor(2) as pool:
        batches = {result.batch for result in pool.map(write_half, (0, 1))}
    assert {label["batch"] for label in listed(name)} == batches and len(current(name)) == 20


def test_an_interrupted_writer_leaves_no_half_batch(name, inbox):
    with mock.patch.object(LabelRun, "set_tag", side_effect=KeyboardInterrupt):
        run_command("labels", "add", name, fixes(inbox, "red"), "--by", "x", status=130)
    assert not LabelStore(name).read().batches
    assert add(name, fixes(inbox, "red"))["added"] == 1


def test_an_annotation_of_another_tool_is_taken_once(name, inbox):
    pulled = [NewLabel(describe_file(str(inbox / "0.png"), "0.png"), ("red",), ref="tool:1")]
    add_labels(name, pulled, by="tool", source="")
    add(name, fixes(inbox, "blue"))
    assert add_labels(name, pulled, by="tool", source="").batch is None
    assert current(name) == ["blue"]


def test_a_store_that_cannot_be_read_whole_is_an_error(name, inbox, shared_home):
    add(name, fixes(inbox, "red"))
    (label,) = LabelStore(name).read().labels
    run, pack = label.copy[0].split("/")
    (stored,) = shared_home.glob(f"mlflow/**/{run}/artifacts/{pack}")
    assert zipfile.ZipFile(stored).read(f"{label.sha256}.png") == picture(100)
    stored.write_bytes(b"damaged")
    with pytest.raises(PixkilnError, match="is damaged"):
        LabelStore(name).files({store.digest_of(label.sha256)})

    with mock.patch.object(store, "FORMAT_VERSION", 99):
        LabelStore(name).withdraw(label.batch, "x")
    with pytest.raises(InputError, match="format version 99"):
        LabelStore(name).read()
    connection.client().delete_run(run)
    with pytest.raises(PixkilnError, match="is deleted"):
        LabelStore(name).read()


def test_new_images_are_only_trained_on_and_outlast_the_inbox_and_the_cache(name, inbox, tmp_path):
    data = write(tmp_path / "data", colours(each=10))
    before = {entry.digest: entry.split for entry in look(data).entries}
    add(name, fixes(inbox, *["red"] * 20))
    shutil.rmtree(inbox)
    shutil.rmtree(label_cache(), ignore_errors=True)  # Only an earlier read makes it.
    scan = look_with_labels(name, data, include=["*/?.png"])
    after = {entry.digest: entry.split for entry in used(scan.entries)}
    assert before.items() < after.items()
    assert [after[digest] for digest in after.keys() - before.keys()] == ["train"] * 20
    assert build_dataset(scan).stored_labels.added == 20


def test_representative_images_are_split_and_a_correction_moves_none(name, inbox, tmp_path):
    data = write(tmp_path / "data", colours(each=10))
    add(name, fixes(inbox, *["red"] * 20), "--representative")
    first = {entry.digest: entry.split for entry in used(look_with_labels(name, data).entries)}
    add(name, fixes(inbox, *["blue"] * 20))
    scan = look_with_labels(name, data)
    assert {entry.digest: entry.split for entry in used(scan.entries)} == first
    assert build_dataset(scan).stored_labels.tested > 0


def test_a_correction_names_an_image_as_the_dataset_does_and_stays_in_test(name, tmp_path):
    data = write(tmp_path / "data", colours(each=10))
    entries = look(data).entries
    make_champion(name, entries)
    tested = next(e.file.name for e in entries if (e.split, e.label) == ("test", "red"))
    (tmp_path / "tables").mkdir()
    add(name, write_table(tmp_path / "tables/fix.csv", [(tested, "blue")]))
    for_scoring = look(data, scan_options={"stored": labels_for_scoring(name)})
    for scan in (look_with_labels(name, data), for_scoring):
        (entry,) = (entry for entry in used(scan.entries) if entry.file.name == tested)
        assert (entry.label, entry.split, len(used(scan.entries))) == ("blue", "test", 20)

    gone = write_table(tmp_path / "tables/gone.csv", [("/wiped/red/0.png", "blue")])
    run_command("labels", "add", name, gone, "--by", "x", status=2)


def test_a_selected_image_stays_out_of_test_when_it_is_filed_in_the_dataset(name, inbox, tmp_path):
    data = write(tmp_path / "data", colours(each=10))
    make_champion(name, look(data).entries)
    add(name, fixes(inbox, *["red"] * 20))
    shutil.copytree(inbox, data / "red/filed")

    def splits(scan):
        return {entry.split for entry in used(scan.entries) if "filed" in entry.file.name}

    assert "test" in splits(look(data))
    assert splits(look_with_labels(name, data)) == {"train"}


def test_a_selected_image_leaks_neither_by_its_group_nor_as_a_near_duplicate(name, tmp_path):
    names = [
        f"{split}/{c}/{split}{c}_1.png" for split in ("train", "test") for c in ("red", "blue")
    ]
    data = write(tmp_path / "data", {path: scene(n) for n, path in enumerate(names)})
    new = {"red/copy.jpg": smaller_copy(scene(2)), "blue/testblue_2.png": scene(9)}
    add(name, write(tmp_path / "new", new))
    scan = look_with_labels(name, data, size=64, group_by=r"(\w+)_\d")
    leave_out_near_duplicates(scan)
    assert [by_name(scan)[path].status for path in new] == ["skipped", "skipped"]
    assert sorted(labels(scan)) == sorted(names)
    assert build_dataset(scan).stored_labels.left_out == 2


def test_selected_images_do_not_calibrate_a_probe(name, inbox, tmp_path):
    add(name, fixes(inbox, *["red"] * 20))
    data = build_dataset(look_with_labels(name, write(tmp_path / "data", colours(CLASSES, 10))))
    labels = split_rows(data, "train", "val")["label"]
    images = np.arange(len(labels))
    job = finished_job(tmp_path / "job", data, provenance={"recipe": {"probe": True}})
    reference = {"embeddings": np.eye(3), "groups": np.arange(3)}
    np.savez(
        job / HELD_OUT_FILE, logits=np.eye(3)[labels], labels=labels, images=images, **reference
    )
    assert calibrate(job, data, 0.5).held_out_count == len(labels) - 20


def test_a_job_that_is_resumed_by_its_id_keeps_the_labels_that_it_began_with(name, inbox):
    add(name, fixes(inbox, "red"))
    job = Job(name, JobRecord(settings={"name": name}, label_batch=1, flow_run_ids=["run"]))
    job.save()
    add(name, fixes(inbox, "red", "red"))

    def count(retried_run=None, **parameters):
        request = check_request(TrainParameters(dataset=str(inbox), name=name, **parameters))
        return len(labels_for_run(request, retried_run).current)

    assert [count(job_id=name), count("run"), count(), count(job_id=name, fresh=True)] == [
        1,
        1,
        2,
        2,
    ]


@pytest.mark.full
@pytest.mark.parametrize("artifacts", ["proxied", "s3"])
def test_another_worker_gets_the_labels_and_images(name, inbox, tmp_path, monkeypatch, artifacts):
    with ExitStack() as servers:
        if artifacts == "s3":
            address, _ = servers.enter_context(s3_server(tmp_path))
            monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", address)
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/team.db")
            write(tmp_path, {"first/pixkiln.toml": b'artifact_root = "s3://photos/mlflow"'})
        else:
            port = free_port()
            start = "server", "--host", "127.0.0.1", "--port", port, "--workers", 1
            start += "--backend-store-uri", f"sqlite:///{tmp_path}/team.db"
            no_jobs = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
            servers.enter_context(command(Site(tmp_path), "mlflow", *start, **no_jobs))
            wait_for(lambda: is_healthy(f"http://127.0.0.1:{port}/health"), what="MLflow server")
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("PIXKILN_HOME", str(tmp_path / "first"))
        add(name, fixes(inbox, "red", "blue"))
        for folder in (inbox, tmp_path / "first"):
            shutil.rmtree(folder)
        monkeypatch.setenv("PIXKILN_HOME", str(tmp_path / "second"))
        found = labels(look_with_labels(name, write(tmp_path / "data", colours(each=2))))
    assert [found[f"{inbox}/{number}.png"] for number in (0, 1)] == ["red", "blue"]
