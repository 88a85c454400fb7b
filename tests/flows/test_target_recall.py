"""A target recall, over the runs of one model."""

from pathlib import Path

import pytest

from pixkiln import flows
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks import load_model
from tests.support.calibrated import tinted_files
from tests.support.commands import command_json
from tests.support.images import write

QUICK = {"recipe": "sprint", "image_size": 16, "epochs": 4, "batch_size": 16}


def test_a_target_recall_is_set_kept_and_not_dropped_by_accident(site, tmp_path):
    data = write(tmp_path / "tinted", tinted_files())

    def train(**more):
        return flows.train(str(data), **QUICK | more)

    with pytest.raises(InputError, match="needs 133 held-out images of that class, but there are"):
        train(target_recall=["red=0.98"])
    plain = train()
    wanted = {"target_recall": ["red=0.9"], "skip_unchanged": True}
    strict = train(**wanted, output=str(tmp_path / "run"))
    assert (strict.version, strict.job_id, strict.promoted) == (2, plain.job_id, True)
    assert "Missed cases and false alarms" in Path(tmp_path, "run/report.html").read_text()
    assert train(**wanted).skipped

    found = strict.target_recall["red"]
    predictions = load_model("tinted").predict(sorted(data.glob("test/*/*")))
    flagged = sum(prediction.label == "red" for prediction in predictions)
    assert flagged == found["cases"] - found["missed"] + found["false_alarms"]
    assert found["recall"] >= 0.9 and found["false_alarms"] > 0
    assert command_json("evaluate", data, "--model", "tinted")["target_recall"] == {"red": found}

    dropped = train()
    assert (dropped.version, dropped.promoted) == (1, False)
    assert "lose the champion's target recall red=0.9" in dropped.reason
    assert train(**wanted, seed=1).comparison.metric == "specificity"
