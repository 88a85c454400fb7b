"""The examples of docs/extending.md."""

import importlib.util
import re
from pathlib import Path

import pytest

from pixkiln import flows
from tests.support.images import colours, digits, write
from tests.support.site import Site

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
NETWORK, SETTINGS, FLOW = re.findall(r"```(?:python|toml)\n(.*?)```", PAGE, re.S)
SERVE = """
import sys, mlflow, pandas
model = mlflow.pyfunc.load_model("models:/own-network/1")
print(model.predict(pandas.DataFrame({"image": [open(sys.argv[1], "rb").read()]})).label[0])
"""


def test_a_network_and_a_recipe_of_ones_own(site, shortcuts, tmp_path):
    shortcuts.close()  # The code must reach a rank.
    data = write(tmp_path / "own-network", colours())
    source = site.home / "tiny.py"
    source.write_text(NETWORK)
    site.configure(SETTINGS)
    assert flows.train(str(data), recipe="quick", output=str(tmp_path)).accuracy == 1
    source.write_text(NETWORK.replace("Linear(16, classes)", "Linear(16, 1)"))
    with pytest.raises(ValueError, match="one row of 2 logits"):
        flows.train(str(data), model="tiny")

    image = data / "red/0.png"  # The model keeps its code, whatever becomes of the file.
    assert site.pixkiln("predict", image, "--model", "own-network").stdout.split()[1] == "red"
    assert site.call("python", "-c", SERVE, image, **site.addresses).stdout == "red\n"
    refused = Site(tmp_path / "other").pixkiln("predict", image, "--model", tmp_path, status=2)
    assert "custom code that is not registered" in refused.stderr


@pytest.fixture
def example(tmp_path):
    """The page's flows, as a module."""
    path = tmp_path / "rates.py"
    path.write_text(FLOW)
    spec = importlib.util.spec_from_file_location("rates", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("better", [0.05, 0.15])
def test_the_example_flow_chooses_the_rate_that_scores_higher(example, better):
    example.try_rate = lambda _dataset, lr: 0.9 if lr == better else 0.6
    assert example.best_rate.fn("anything") == better


def test_a_flow_of_ones_own_trains_twice_and_registers_nothing(site, example, tmp_path):
    """The flow fails once after both trainings. Its retry sees more images, and trains nothing."""
    files = {f"{label}/{n}.png": image for n, (label, image) in enumerate(digits()[:400])}
    data = write(tmp_path / "own-flow", files)
    try_rate = example.try_rate
    calls = []

    def try_and_record(dataset, lr):
        score = try_rate(dataset, lr)
        calls.append((lr, score))
        if len(calls) == 2:
            label, image = digits()[400]
            write(data, {f"{label}/400.png": image})
            raise RuntimeError("The first try fails.")
        return score

    example.try_rate = try_and_record
    best = example.best_rate.with_options(retries=1)(str(data))
    assert calls[2:] == calls[:2]
    scores = dict(calls)
    assert scores[best] == max(scores.values())

    mlflow = site.mlflow()
    runs = mlflow.search_runs(mlflow.get_experiment_by_name("own-flow").experiment_id)
    assert sorted(run.data.params["lr"] for run in runs) == ["0.05", "0.15"]
    for run in runs:
        assert run.info.status == "FINISHED"
        history = mlflow.get_metric_history(run.info.run_id, "val_accuracy")
        score = scores[float(run.data.params["lr"])]
        assert pytest.approx(score) in [point.value for point in history]
    assert not mlflow.search_registered_models("name = 'own-flow'")
