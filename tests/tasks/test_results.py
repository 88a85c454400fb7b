"""Whatever an untrusted host sends back is checked before it is used."""

import json
import os
import shutil

import pytest
import torch

from pixkiln.model_zoo.card import read_card, read_seen
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.events import parse
from pixkiln.model_zoo.job import JobSpec
from pixkiln.model_zoo.model.weights import read_model, weights_digest
from pixkiln.tasks.jobs.backends import shell
from pixkiln.tasks.jobs.results import check_returned_model, fetch_checkpoint
from tests.support.jobs import make_job, result, train_in_process


class MakesFolderWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture(scope="module")
def trained_job(tmp_path_factory):
    folder = make_job(tmp_path_factory.mktemp("trained"), epochs=0.25)
    train_in_process(folder)
    return folder


@pytest.fixture
def job(trained_job, tmp_path):
    """The folder of a finished job, which the test may change."""
    return shutil.copytree(trained_job, tmp_path / "job")


def test_the_returned_card_and_seen_images_are_replaced_by_the_local_ones(job):
    card = read_card(job / "model")
    digest = b"x" * 16
    (job / "seen.bin").write_bytes(digest)
    (job / "model/model.json").write_text(json.dumps(card.to_json() | {"code": "import this"}))
    check_returned_model(job, JobSpec.read(job))
    assert read_card(job / "model") == card
    assert read_seen(job / "model") == {digest}


@pytest.mark.parametrize(
    ("defect", "reason"),
    [
        ("pickle", "weights.pt"),
        ("shape", "size mismatch"),
        ("nan", "not finite"),
        ("digest", "do not have the digest"),
        ("result", "steps"),
    ],
)
def test_a_model_with_any_defect_is_dropped(job, defect, reason):
    _, weights = read_model(job / "model")
    if defect == "shape":
        weights["head.weight"] = torch.ones(1)
    if defect == "nan":
        weights["head.weight"] = weights["head.weight"] / 0
    returned_result = result(job) | {"weights_sha256": weights_digest(weights)}
    if defect == "digest":
        returned_result["weights_sha256"] = "0" * 64
    if defect == "result":
        returned_result["steps"] = "many"
    if defect == "pickle":
        weights = MakesFolderWhenUnpickled(job / "ran")
    torch.save(weights, job / "model/weights.pt")
    (job / "result.json").write_text(json.dumps(returned_result))

    with pytest.raises(PixkilnError, match=f"(?s)returned an invalid model.*{reason}"):
        check_returned_model(job, JobSpec.read(job))
    for name in ("ran", "model", "result.json"):
        assert not (job / name).exists()


def test_only_a_newer_checkpoint_with_a_valid_name_is_fetched(tmp_path):
    for name in ("../../x", "step-9.pt; true", "zzz", "step-000000002.pt", "step-000000001.pt"):
        fetch_checkpoint(tmp_path / "job", name, lambda path: path.touch())
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["step-000000002.pt"]


@pytest.mark.parametrize(
    "event",
    [
        {"kind": "start", "step": 0},
        {"kind": []},
        {"kind": "pulse", "step": "1"},
        {"kind": "pulse", "time": 1e300},
        {"kind": "metrics", "step": 1, "values": {"../loss": 1}},
        {"kind": "metrics", "step": 1, "values": {"loss": "low"}},
    ],
    ids=str,
)
def test_a_malformed_event_is_treated_as_an_ordinary_line(event):
    assert parse(f"@pixkiln {json.dumps({'time': 1} | event)}") is None


def test_control_characters_are_removed_from_an_event():
    line = '@pixkiln {"kind": "warning", "time": 1, "message": "a\\u001b[2Jb"}'
    assert parse(line)["message"] == "a[2Jb"


def test_endless_output_does_not_fill_the_memory():
    with pytest.raises(PixkilnError, match="sent more than"):
        shell.Shell(None).run("yes")
