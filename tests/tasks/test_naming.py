"""The name under which a deployment with a name of its own registers another dataset."""

import pytest

from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.registry import connection
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.steps import data as data_steps
from tests.support.images import colours, write

CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
RELEASED = ("cifar", {"dataset": "cifar10", "name": "cifar10"})


@pytest.mark.parametrize(
    ("deployment", "classes", "expected"),
    [
        pytest.param(RELEASED, "cat dog", "tiles", id="other-classes"),
        pytest.param(RELEASED, CIFAR10_CLASSES, "cifar10", id="a-copy-of-cifar"),
        pytest.param(("team-cifar", RELEASED[1]), "cat dog", "tiles", id="renamed-deployment"),
        pytest.param(("cifar", {"dataset": "/d", "name": "cifar10"}), "a b", "tiles", id="edited"),
        pytest.param(("own", {"dataset": "/d", "name": "cifar10"}), "a b", "tiles", id="inherited"),
        pytest.param(("own", {"name": "cifar10"}), "a b", "cifar10", id="stored-without-a-dataset"),
        pytest.param(("retrain", {"dataset": ""}), "a b", "cifar10", id="named-in-the-form"),
        pytest.param(None, "a b", "cifar10", id="named-on-the-command-line"),
    ],
)
def test_other_classes_are_called_cifar10_only_if_the_user_chose_that_name(
    home, tmp_path, monkeypatch, run_log, deployment, classes, expected
):
    monkeypatch.setattr(data_steps, "stored_deployment", lambda: deployment, raising=False)
    monkeypatch.setattr(connection, "check_reachable", lambda: None)
    monkeypatch.setattr(Registry, "model_names", lambda _: [])
    monkeypatch.setattr(Registry, "list_versions", lambda *_: [])
    image = colours()["red/0.png"]
    data = write(tmp_path / "tiles", {f"{label}/0.png": image for label in classes.split()})

    request = data_steps.check_parameters.fn(TrainParameters(dataset=str(data), name="cifar10"))

    assert request.name == expected
    assert any('is named "tiles"' in line for line in run_log) == (expected == "tiles")
