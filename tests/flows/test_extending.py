"""The examples of docs/extending.md."""

import re
import runpy
from pathlib import Path

import pytest

from pixkiln import flows
from tests.support.images import colours, write
from tests.support.site import Site

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
NETWORK, SETTINGS, FLOW = re.findall(r"```(?:python|toml)\n(.*?)```", PAGE, re.S)
SERVE = """
import sys, mlflow, pandas
model = mlflow.pyfunc.load_model("models:/own-network/1")
print(model.predict(pandas.DataFrame({"image": [open(sys.argv[1], "rb").read()]})).label[0])
"""


def test_a_network_and_a_recipe_of_ones_own(site, tmp_path):
    data, source = write(tmp_path / "own-network", colours()), site.home / "tiny.py"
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
    assert "does not know that version" in refused.stderr


def test_a_flow_of_ones_own(site, tmp_path):
    (tmp_path / "rates.py").write_text(FLOW)
    data = write(tmp_path / "own-flow", colours(each=40))
    assert runpy.run_path(str(tmp_path / "rates.py"))["best_rate"](str(data)) in (0.05, 0.15)
    runs = site.mlflow().search_runs(site.mlflow().get_experiment_by_name("own-flow").experiment_id)
    assert sorted((run.data.params["lr"], run.info.status) for run in runs) == [
        ("0.05", "FINISHED"),
        ("0.15", "FINISHED"),
    ]
