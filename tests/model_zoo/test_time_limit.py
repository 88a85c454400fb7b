"""A time limit on the ranks, with a clock that moves only when a step is taken."""

import time
from types import SimpleNamespace

import pytest

from pixkiln.model_zoo.trainer.learner import Learner
from tests.support.jobs import StopAfter, events_in, make_job, train_in_process

pytestmark = pytest.mark.usefixtures("heartbeat_at_each_step")
LIMITED = {"network": "simple_cnn", "epochs": 100, "job": {"time_limit_seconds": 600}}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, step_seconds=lambda step: 20)
    real_step = Learner.step

    def timed_step(learner, step, batches):
        clock.now += clock.step_seconds(step)
        return real_step(learner, step, batches)

    monkeypatch.setattr(Learner, "step", timed_step)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    return clock


@pytest.mark.parametrize("later_step_seconds", [10, 20, 40])
def test_the_schedule_ends_when_the_time_does(tmp_path, clock, capfd, later_step_seconds):
    clock.step_seconds = lambda step: 20 if step < 8 else later_step_seconds
    outcome = train_in_process(make_job(tmp_path, "finetune", **LIMITED))
    assert 540 <= outcome["train_seconds"] <= 660
    points = events_in(capfd.readouterr().out, "metrics")
    rates = [point["values"]["lr"] for point in points if "lr" in point["values"]]
    assert rates[-1] < 0.05 * max(rates)


def test_a_limit_never_adds_epochs(tmp_path, clock):
    outcome = train_in_process(make_job(tmp_path, "finetune", **LIMITED | {"epochs": 2}))
    assert outcome["steps"] == 8


def test_a_resumed_job_keeps_its_plan_on_a_slower_node(tmp_path, clock, capfd):
    assert train_in_process(make_job(tmp_path, "finetune", **LIMITED), StopAfter(8)) is None
    planned_steps = events_in(capfd.readouterr().out, "plan")[-1]["steps"]
    clock.step_seconds = lambda step: 60
    assert train_in_process(tmp_path)["steps"] == planned_steps < 40
