"""A 10-bit dataset, from training to each way of using its model."""

import json

import onnx
import pandas

from pixkiln import flows
from pixkiln.model_zoo.card import read_card
from tests.support.commands import command_json, run_command
from tests.support.images import deep_images, write
from tests.support.predictions import rows_in

QUICK = {"epochs": 3, "batch_size": 16}


def test_the_range_of_training_is_used_wherever_the_model_is(site, tmp_path):
    import mlflow.pyfunc

    data = write(tmp_path / "welds", deep_images(each=60))
    first = flows.train(str(data), **QUICK, value_range=(0, 1023))
    assert (first.promoted, first.accuracy) == (True, 1)

    # The gate scores the champion with its own range. With the candidate's, all would look dark.
    wide = flows.train(str(data), **QUICK, value_range=(0, 8191))
    assert wide.comparison.champion == 1

    warm = flows.train(str(data), **QUICK, warm_start=True, output=str(tmp_path / "warm"))
    assert warm.accuracy == 1
    assert read_card(tmp_path / "warm/model").preprocessing.value_range == (0, 1023)

    new_images = dict(sorted(deep_images(each=4, first=500).items()))
    expected = [name.partition("/")[0] for name in new_images]
    new = write(tmp_path / "new/test", new_images)
    assert command_json("evaluate", new.parent, "--model", "welds")["accuracy"] == 1
    flows.predict(str(new), model="welds", output=str(tmp_path / "rows.csv"))
    assert [row["label"] for row in rows_in(tmp_path / "rows.csv")] == expected
    served = mlflow.pyfunc.load_model("models:/welds/1")
    assert (
        list(served.predict(pandas.DataFrame({"image": new_images.values()}))["label"]) == expected
    )

    exported = run_command("export", "--model", "welds", "--output", tmp_path / "welds.onnx")
    assert "scale 0 to 0 and 1023 to 255" in exported.stdout
    metadata = {item.key: item.value for item in onnx.load(tmp_path / "welds.onnx").metadata_props}
    assert json.loads(metadata["model.json"])["preprocessing"]["value_range"] == [0, 1023]
