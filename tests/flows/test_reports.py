import base64
import io
import json
import re
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image
from prefect import flow
from prefect.automations import Automation
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.runtime import flow_run

from pixkiln import flows
from pixkiln.tasks._inference.evaluation import ScoredImage, compute_scores
from pixkiln.tasks._prefect.events import emit_model_event
from pixkiln.tasks._prefect.run_names import name_run
from pixkiln.tasks._reports import scores as sections
from pixkiln.tasks._reports.pages import as_html, table
from pixkiln.tasks._system.progress import ProgressRate
from tests.support.images import colours, picture, write
from tests.support.servers import web_server
from tests.support.site import wait_for

NASTY = "<img src=x onerror=alert(1)> *a|b* $x^$ [c](d) 猫"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.texts, self.images = [], []
        self.feed(text)

    def handle_data(self, data):
        self.texts.append(data.strip())

    def handle_starttag(self, tag, attributes):
        if tag == "img":
            self.images.append(dict(attributes))


def test_one_report_in_three_places_and_an_event_for_each_verdict(site, tmp_path):
    files = {name.replace("blue", NASTY): content for name, content in colours(each=40).items()}
    files |= {f"red/<b>{n}.png": picture(n, "blue") for n in range(100, 110)} | {"red/_x_.png": b""}
    data = write(tmp_path / "reported", files)
    flows.train(str(data), epochs=3)
    tie = flows.train(str(data), epochs=3, output=str(tmp_path / "out"))
    text = (tmp_path / "out/report.html").read_text()
    page = Page(text)
    assert {"reported version 2 was not promoted", "Champion, version 1", NASTY} < set(page.texts)
    assert {"red/_x_.png", "empty file", "Waiting for data", "GPU-hours"} < set(page.texts)
    assert any(words.startswith("red/<b>") for words in page.texts)
    titles = {"Learning curves", "Confusion matrix", "Calibration", "Thumbnail"}
    assert {image["alt"] for image in page.images} == titles
    assert all(image["src"].startswith("data:image/png;base64,") for image in page.images)
    assert f"{site.addresses['MLFLOW_TRACKING_URI']}/#/models/reported/versions/2" in text

    copy = site.mlflow().download_artifacts(tie.mlflow_run_id, "report.html", str(tmp_path))
    (shown,) = (a for a in site.of_run("artifacts", tie.flow_run_id) if a["key"] == "report")
    assert (
        Path(copy).read_text()
        == text
        == as_html("reported version 2 was not promoted", [shown["data"]])
    )
    run = site.api("GET", f"/flow_runs/{tie.flow_run_id}")
    assert re.fullmatch(r"train-reported-\d{8}-\d{6}", run["name"])
    assert run["state"]["message"] == tie.reason
    assert run["tags"] == ["rejected", f"accuracy {tie.accuracy:.1%}"]
    wait_for(lambda: len(site.announced("reported")) == 2, 60)
    assert site.announced("reported") == [("promoted", "1"), ("rejected", "2")]


def test_the_manuals_automation_sends_a_notification(site):
    manual = (Path(__file__).parents[2] / "docs/reports.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.S)
    with web_server({}) as (address, requests):
        message = {"subject": "{{subject}}", "body": "{{body}}"}
        CustomWebhookNotificationBlock(name="team", url=address, json_data=message).save("team")
        site.call("python", "-c", example.replace("slack-", "custom-"), **site.addresses)
        try:
            time.sleep(2)  # The server takes up a new automation a moment after it is stored.
            emit_model_event("drifted", "told", 3, "More cracks.")
            wait_for(lambda: requests, 120)
        finally:
            Automation.read(name="Tell the team").delete()
    told = {"subject": "pixkiln.model.drifted: told 3", "body": "More cracks."}
    assert json.loads(requests[0][1]) == told


def test_a_name_that_somebody_gave_stays(site):
    @flow(flow_run_name="nightly-check")
    def named():
        name_run("other")
        return flow_run.name

    assert named() == "nightly-check"


def test_a_name_stays_text_in_a_table():
    name = "a|<b>[x](y) \\* &amp; `c` ![](d)"
    assert name + " #" in Page(as_html("", [table(["Class"], [[name + "\n#"]])])).texts


def test_intervals_and_calibration_against_figures_worked_out_by_hand():
    assert sections.with_interval(0.8, 10) == "80.0% (49.0 to 94.3)"
    assert sections.with_interval(1, 5) == "100.0% (56.6 to 100.0)"
    answers = [ScoredImage("a", "a", True, 1.0)] * 2 + [ScoredImage("a", "b", True, 0.9)]
    answers.append(ScoredImage("b", "b", True, 0.5))
    scores = compute_scores(answers, ("a", "b"), 4)
    assert "| 75.0% |" in sections.headline(scores)  # Always "a".
    assert "35.0 points apart" in sections.calibration_section(scores, answers)[1]


@pytest.mark.parametrize("classes", [100, 1000])
def test_many_classes_give_a_bounded_picture_and_their_worst_pair_as_text(classes):
    names = [f"class with a long name {n}" for n in range(classes)]
    answers = [ScoredImage(name, name, True, 0.9) for name in names]
    answers += [ScoredImage(names[-1], names[3], True, 0.9)] * 4
    title, image, pairs = sections.confusion_section(compute_scores(answers, names, 0), answers)
    size = Image.open(io.BytesIO(base64.b64decode(image.rpartition(",")[2][:-1]))).size
    assert size == (1280, 1200) and ("100 weakest" in title) == (classes > 100)
    assert f"| {names[-1]} | {names[3]} | 4 | 80.0% |" in pairs


def test_the_pace_of_a_resume_counts_only_what_it_did(monkeypatch):
    clock = iter([100, 110])
    monkeypatch.setattr("pixkiln.tasks._system.progress.time.monotonic", lambda: next(clock, 110))
    pace = ProgressRate(1000, "steps")
    assert pace(500) == "500 of 1,000 steps"
    assert pace(550) == "550 of 1,000 steps, 5.0 a second, 0:01:30 left"
