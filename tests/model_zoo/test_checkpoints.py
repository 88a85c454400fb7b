"""Saving checkpoints and resuming from them, on one rank in this process."""

import itertools
import resource
from dataclasses import replace

import pytest

from pixkiln.model_zoo.job import EPOCHS_FOLDER, JobSpec, epoch_file_name
from tests.support.constants import set_constants
from tests.support.jobs import StopAfter, events_in, make_job, train_in_process

pytestmark = pytest.mark.usefixtures("heartbeat_at_each_step")


def make_two_checkpoints(folder):
    make_job(folder, job={"checkpoint_seconds": 0})
    train_in_process(folder, StopAfter(3))
    older, newer = sorted((folder / "checkpoints").iterdir())
    return older, newer


def loss_curve(output):
    curve = []
    for event in events_in(output, "metrics"):
        values = event["values"]
        curve.append((event["step"], values.get("train_loss"), values.get("val_loss")))
    return curve


@pytest.mark.parametrize(
    "changes",
    [
        {"recipe": "speedrun", "images": 48},
        {"recipe": "tutorial", "micro_batch_size": 8, "balance": True},
        {
            "recipe": "finetune",
            "network": "squeezenet1_1",
            "size": 32,
            "mix": True,
            "average_decay": 0.9,
        },
        {"recipe": "finetune", "network": "simple_cnn", "head_only": True},
    ],
    ids=["muon", "adam", "dropout-mixup-ema", "head-only"],
)
def test_repeated_resumes_give_the_same_weights_and_the_same_loss_curve(tmp_path, capfd, changes):
    uninterrupted = train_in_process(make_job(tmp_path / "uninterrupted", **changes))
    expected_curve = loss_curve(capfd.readouterr().out)

    folder = make_job(tmp_path / "interrupted", **changes)
    # Feature extraction also checks for a stop request.
    checks_before_first_step = 3 if changes.get("head_only") else 1
    for stops in itertools.count():
        resumed = train_in_process(folder, StopAfter(checks_before_first_step + stops % 3))
        if resumed:
            break

    assert stops > 1
    assert resumed["resumed_from_step"] > 0
    assert resumed["weights_sha256"] == uninterrupted["weights_sha256"]
    assert len(expected_curve) > uninterrupted["steps"]
    assert loss_curve(capfd.readouterr().out) == expected_curve


@pytest.mark.parametrize("damage", ["truncated", "bit flip"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, capfd, damage):
    older, newer = make_two_checkpoints(tmp_path / "job")
    content = bytearray(newer.read_bytes())
    if damage == "truncated":
        del content[1000:]
    else:
        content[len(content) // 2] ^= 1
    newer.write_bytes(content)

    resumed = train_in_process(tmp_path / "job")
    uninterrupted = train_in_process(make_job(tmp_path / "uninterrupted"))
    assert resumed["resumed_from_step"] == int(older.stem.removeprefix("step-"))
    assert resumed["weights_sha256"] == uninterrupted["weights_sha256"]
    assert "is damaged" in events_in(capfd.readouterr().out, "warning")[0]["message"]


def test_a_half_written_checkpoint_never_replaces_a_good_one(tmp_path, capfd):
    """pytorch/pytorch issue 119856"""
    before = {path: path.read_bytes() for path in make_two_checkpoints(tmp_path)}
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, hard_limit))
    try:
        train_in_process(tmp_path, StopAfter(4))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    after = {path: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()}
    assert after == before
    assert "File too large" in events_in(capfd.readouterr().out, "warning")[0]["message"]


def test_checkpoint_epochs_sets_how_often_one_is_saved(tmp_path, capfd):
    train_in_process(make_job(tmp_path, epochs=5, job={"checkpoint_epochs": 2}))
    checkpoints = events_in(capfd.readouterr().out, "checkpoint")
    assert [event["step"] for event in checkpoints] == [8, 16]


def test_the_last_whole_epoch_is_kept_even_if_it_is_not_validated(tmp_path):
    keeping = {"checkpoint_epochs": 1, "keep_checkpoints": True}
    train_in_process(make_job(tmp_path, epochs=2.25, job=keeping))
    kept = sorted(path.name for path in (tmp_path / EPOCHS_FOLDER).iterdir())
    assert kept == [epoch_file_name(1), epoch_file_name(2)]


def test_another_jobs_checkpoint_is_refused(tmp_path):
    make_two_checkpoints(tmp_path)
    replace(JobSpec.read(tmp_path), identity="other").write(tmp_path)
    with pytest.raises(ValueError, match="other data or settings"):
        train_in_process(tmp_path)


@pytest.mark.parametrize(
    ("first_cpu", "second_cpu", "precision"),
    [("avx2 avx512_bf16", "avx2", "bfloat16"), ("avx2", "avx2 avx512_bf16", "float32")],
)
def test_a_job_keeps_its_precision_on_another_cpu(
    tmp_path, monkeypatch, capfd, first_cpu, second_cpu, precision
):
    set_constants(monkeypatch, cpu_info_file=tmp_path / "cpuinfo", bfloat16_networks=["sprint_net"])
    folder = make_job(tmp_path / "job", images=48)
    (tmp_path / "cpuinfo").write_text(first_cpu)
    assert train_in_process(folder, StopAfter(2)) is None
    (tmp_path / "cpuinfo").write_text(second_cpu)
    assert train_in_process(folder)["resumed_from_step"] > 0
    starts = events_in(capfd.readouterr().out, "start")
    assert [event["precision"] for event in starts] == [precision, precision]
