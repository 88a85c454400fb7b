"""What a stranger's host could send back."""

import json
import os

import pytest
import torch

from pixkiln.model_zoo._card import read_card, read_seen
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._events import parse
from pixkiln.model_zoo._job import JobSpec
from pixkiln.model_zoo._weights import read_model, weights_digest
from pixkiln.tasks._launch.backends.common import shell
from pixkiln.tasks._launch.results import check_returned_model, take_checkpoint
from tests.support.jobs import make_job, result, train_here


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def job(tmp_path):
    train_here(make_job(tmp_path, epochs=0.25))
    return tmp_path


def test_the_card_and_the_seen_images_are_ours_whatever_came_back(job):
    card = read_card(job / "model")
    (job / "seen.bin").write_bytes(b"x" * 16)
    (job / "model/model.json").write_text(json.dumps(card.to_json() | {"code": "import this"}))
    check_returned_model(job, JobSpec.read(job))
    assert read_card(job / "model") == card and read_seen(job / "model") == {b"x" * 16}


@pytest.mark.parametrize("fault", ["pickle", "shape", "nan", "result"])
def test_anything_but_the_networks_tensors_is_dropped(job, fault):
    weights, told = read_model(job / "model")[1], result(job)
    weights["head.weight"] = {"shape": torch.ones(1), "nan": weights["head.weight"] / 0}.get(
        fault, weights["head.weight"]
    )
    told |= {"weights_sha256": weights_digest(weights), "steps": "many" if fault == "result" else 1}
    torch.save(Payload(job / "ran") if fault == "pickle" else weights, job / "model/weights.pt")
    (job / "result.json").write_text(json.dumps(told))
    with pytest.raises(PixkilnError, match="not the model that was asked for"):
        check_returned_model(job, JobSpec.read(job))
    assert not any((job / name).exists() for name in ("ran", "model", "result.json"))


def test_only_a_checkpoints_own_name_is_taken(tmp_path):
    for name in ("../../x", "step-9.pt; true", "zzz", "step-000000002.pt", "step-000000001.pt"):
        take_checkpoint(tmp_path / "job", name, lambda path: path.touch())
    assert [p.name for p in tmp_path.rglob("*") if p.is_file()] == ["step-000000002.pt"]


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
def test_a_malformed_event_is_a_line_like_any_other(event):
    assert parse(f"@pixkiln {json.dumps({'time': 1} | event)}") is None


def test_a_host_can_neither_steer_the_terminal_nor_fill_the_memory():
    line = '@pixkiln {"kind": "warning", "time": 1, "message": "a\\u001b[2Jb"}'
    assert parse(line)["message"] == "a[2Jb"
    with pytest.raises(PixkilnError, match="sent more than"):
        shell.Shell(None).run("yes")
