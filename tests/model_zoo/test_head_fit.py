"""A probe's head for many classes: the same optimum in few passes, and progress meanwhile."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.head_fit import synthetic_features
from pixkiln.model_zoo.model.objective import MultiLabelObjective, Objective
from pixkiln.model_zoo.probe import fitting, regression
from pixkiln.model_zoo.probe.features import Features
from pixkiln.tasks.orchestration.live import show_feature_progress
from pixkiln.tasks.runtime import progress
from tests.support.constants import set_constants
from tests.support.jobs import events_in, make_job, train_in_process

CLASSES = 60


def fit_along_the_penalties(folder, values, labels, objective):
    """The held-out fifth's logits from the finished head, and the passes that it took."""
    features = Features(folder, np.zeros(len(values), bool), values.shape[1])
    features.new[:] = values
    passes = []
    torch.manual_seed(0)
    fitter = regression.Regression(
        features, labels, objective, lambda: None, on_pass=lambda *numbers: passes.append(numbers)
    )
    is_held_out = torch.arange(len(labels)) % 5 == 0
    weights = fitter.zero_weights(1)
    for penalty in (1.0, 0.2, 0.04, 0.008, 0.0016):
        weights = fitter.fit(weights, (~is_held_out).float()[:, None], penalty)
    head = fitter.head(weights[..., 0])
    return torch.from_numpy(values)[is_held_out].float() @ head.weight.T + head.bias, len(passes)


@pytest.mark.parametrize("multi_label", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("each", "width"), [(5, 800), pytest.param(15, 200, marks=pytest.mark.full)]
)
def test_many_classes_take_few_passes_and_lose_nothing_by_it(
    tmp_path, monkeypatch, each, width, multi_label
):
    values, labels = synthetic_features(CLASSES, each, width)
    labels = torch.from_numpy(labels).long()
    objective = Objective(CLASSES)
    if multi_label:
        alone = torch.eye(CLASSES, dtype=torch.bool)
        objective = MultiLabelObjective(alone | alone.roll(1, 0))
    logits, passes = fit_along_the_penalties(tmp_path, values, labels, objective)

    set_constants(monkeypatch, head_many_classes=CLASSES, head_iterations=200)
    exact, _ = fit_along_the_penalties(tmp_path, values, labels, objective)
    assert passes < 80
    losses = [objective.losses(each, labels[::5]).mean().item() for each in (logits, exact)]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)
    correct = [objective.is_correct(each, labels[::5]).sum() for each in (logits, exact)]
    assert correct[0] >= correct[1] - 2


def test_a_slow_fit_shows_its_progress(tmp_path, monkeypatch, capfd, run_log):
    clock = itertools.count(100, 20)
    slow_time = SimpleNamespace(monotonic=lambda: next(clock))
    monkeypatch.setattr(fitting, "time", slow_time)
    monkeypatch.setattr(progress, "time", slow_time)
    train_in_process(make_job(tmp_path, "probe", network="simple_cnn"))
    with show_feature_progress(lambda _: None) as on_event:
        for event in events_in(capfd.readouterr().out):
            on_event(event)
    lines = [line for line in run_log if line.startswith("Fitting the head: ")]
    done = [int(line.split()[3]) for line in lines]
    assert done == sorted(done) and len(set(done)) > 10
    assert lines[-1].endswith(" left")
