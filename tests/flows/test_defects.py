"""A defect detector, over the runs of one model."""

import json

import pytest

from pixkiln import flows
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks import load_model
from tests.support.commands import command_json, run_command
from tests.support.defects import plate, plates, small_backbone
from tests.support.images import write


def test_a_detector_grows_from_good_images_alone(site, tmp_path, monkeypatch):
    data = write(tmp_path / "plates", plates("good", 80))
    backbone = small_backbone(monkeypatch, tmp_path / "start.pth")

    def train(**more):
        return flows.train(str(data), normal_class="good", **backbone | more)

    first = train(output=str(tmp_path / "run"))
    assert (first.promoted, first.auroc, first.accepted_share) == (True, None, 0)
    assert first.false_alarm_rate < 0.3
    assert "nothing is known about missed defects" in (tmp_path / "run/report.html").read_text()
    assert json.loads((tmp_path / "run/model/model.json").read_text())["format_version"] == 4
    (found,) = load_model("plates").predict(plate(999, stained=True))
    assert (found.label, found.decision) == ("anomaly", "review")
    assert command_json("models", "plates")["versions"][0]["accuracy"] is None
    assert train(skip_unchanged=True).skipped

    cracks = write(tmp_path / "cracks", plates("crack", 4, stained=True))
    run_command("labels", "add", "plates", cracks, "--by", "QA", "--new-class", "crack")
    write(data, plates("stain", 130, first=10, stained=True))
    second = train()
    assert (second.weights_sha256, second.promoted) == (first.weights_sha256, True)
    assert (second.auroc, second.miss_rate, second.unknown_share) == (1, 0, 0)
    assert second.accepted_share > 0.5
    assert command_json("evaluate", data, "--model", "plates")["auroc"] == 1
    inbox = write(tmp_path / "inbox", plates("night", 60, first=500))
    assert not flows.predict(str(inbox), model="plates", output=str(tmp_path / "rows.csv")).drift
    run_command("export", "--model", "plates", "--output", tmp_path / "a.onnx", "--with-decision")
    assert flows.reproduce("plates/2").identical

    other = train(seed=1)
    assert (other.promoted, other.comparison.metric) == (False, "auroc")
    assert flows.compare("plates/2", candidate="plates/3", dataset=str(data)).metric == "auroc"

    classifier = flows.train(str(data), model="simple_cnn", epochs=1)
    assert not classifier.promoted and "cannot be compared with a detector" in classifier.reason
    with pytest.raises(InputError, match="cannot be compared"):
        flows.compare("plates/2", candidate="plates/4", dataset=str(data))
