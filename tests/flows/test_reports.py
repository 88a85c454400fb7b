import json
import re
import time
from pathlib import Path

from prefect import flow
from prefect.automations import Automation
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.runtime import flow_run

from pixkiln import flows
from pixkiln.tasks.orchestration.runs import emit_model_event, name_run
from pixkiln.tasks.reports.pages import as_html
from tests.support.images import colours, picture, write
from tests.support.pages import Page
from tests.support.servers import web_server
from tests.support.site import wait_for

NASTY = "<img src=x onerror=alert(1)> *a|b* $x^$ [c](d) 猫"


def test_one_report_in_three_places_and_an_event_for_each_verdict(site, tmp_path):
    files = {name.replace("blue", NASTY): content for name, content in colours(each=80).items()}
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
    titles |= {"Accuracy by share accepted", "Heat map"}
    assert {image["alt"] for image in page.images} == titles
    assert all(image["src"].startswith("data:image/png;base64,") for image in page.images)
    assert f"{site.addresses['MLFLOW_TRACKING_URI']}/#/models/reported/versions/2" in text

    copy = site.mlflow().download_artifacts(tie.mlflow_run_id, "report.html", str(tmp_path))
    (shown,) = (a for a in site.of_run("artifacts", tie.flow_run_id) if a["key"] == "report")
    assert Path(copy).read_text() == text
    assert as_html("reported version 2 was not promoted", [shown["data"]]) == text
    run = site.api("GET", f"/flow_runs/{tie.flow_run_id}")
    assert re.fullmatch(r"train-reported-\d{8}-\d{6}", run["name"])
    assert run["state"]["message"] == tie.reason
    assert run["tags"] == ["rejected", f"accuracy {tie.accuracy:.1%}"]
    wait_for(lambda: len(site.announced("reported")) == 2, 60)
    assert site.announced("reported") == [("promoted", "1"), ("rejected", "2")]


def test_the_manuals_automation_sends_a_notification(site):
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.S)
    with web_server({}) as (address, requests):
        message = {"subject": "{{subject}}", "body": "{{body}}"}
        CustomWebhookNotificationBlock(name="team", url=address, json_data=message).save("team")
        exec(example.replace("slack-", "custom-"), {})
        try:
            time.sleep(2)  # The server takes up a new automation a moment after it is stored.
            emit_model_event("drifted", "told", 3, "More cracks.")
            wait_for(lambda: requests, 120)
        finally:
            Automation.read(name="Tell the team").delete()
    expected = {"subject": "pixkiln.model.drifted: told 3", "body": "More cracks."}
    assert json.loads(requests[0][1]) == expected


def test_a_name_that_somebody_gave_stays(site):
    @flow(flow_run_name="nightly-check")
    def named():
        name_run("other")
        return flow_run.name

    assert named() == "nightly-check"
