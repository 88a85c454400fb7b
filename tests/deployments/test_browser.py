"""The way in that most people take: Prefect's forms and pages, in a real Chromium.

Set PIXKILN_SCREENSHOTS to a folder to keep what the tests saw.
"""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from pixkiln.tasks.orchestration.servers.state import ui_address
from tests.support.commands import command_json
from tests.support.images import colours, write

# Neither the browser nor a page may look for anything but our servers.
FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--no-first-run", "--disable-gpu"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Visitor:
    """A person with a browser, and without a terminal."""

    def __init__(self, site, page, screenshots):
        self.site = site
        self.page = page
        self.screenshots = screenshots
        self.ui = ui_address(site.addresses["PREFECT_API_URL"])

    def open(self, deployment, subpage=""):
        identifier = self.site.deployment(deployment)["id"]
        self.page.goto(f"{self.ui}/deployments/deployment/{identifier}{subpage}")

    def field(self, name):
        return self.page.get_by_label(re.compile(rf"^{name}( \(Optional\))?$"))

    def fill(self, **values):
        for name, value in values.items():
            self.field(name).fill(str(value))

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def start(self, role="button", name="Submit"):
        """Returns the run's id, or None if the server refuses."""
        with self.page.expect_response("**/create_flow_run") as response:
            self.page.get_by_role(role, name=name).click()
        return response.value.json().get("id")

    def finish(self, run):
        self.page.goto("about:blank")  # A live page would take a core from the run.
        return self.site.finish(run)["type"]

    def read_title(self, run, screenshot):
        """As much of the run's title as its page shows."""
        self.page.goto(f"{self.ui}/runs/flow-run/{run}")
        name = self.site.run(run)["name"]
        title = self.page.get_by_title(name, exact=True)
        expect(title).to_be_in_viewport()
        share = title.evaluate("title => title.clientWidth / title.scrollWidth")
        self.keep(screenshot)
        return name[: int(share * len(name))]

    def keep(self, name):
        if self.screenshots:
            self.page.screenshot(path=Path(self.screenshots) / f"{name}.png")


@pytest.fixture
def visitor(site, need):
    chromium = need(shutil.which("chromium"), "chromium")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        yield Visitor(site, page, os.environ.get("PIXKILN_SCREENSHOTS"))
        browser.close()


def test_from_the_form_to_the_report_and_the_version_in_mlflow(site, visitor):
    page, name = visitor.page, "digits_by_form"
    visitor.open("train/cifar", "/run")
    visitor.fill(dataset="digits\n", name=name, epochs=3)
    visitor.keep("form")
    run = visitor.start()
    assert visitor.finish(run) == "COMPLETED", site.log(run)
    assert re.fullmatch(rf"train-{name}-\d{{8}}-\d{{6}}", site.run(run)["name"])

    page.goto(site.mlflow().get_model_version(name, "1").tags["pixkiln.flow_run_url"])
    assert page.url.startswith(visitor.ui)
    for tag in ("promoted", re.compile(r"^accuracy \d")):
        expect(page.get_by_text(tag, exact=True).first).to_be_in_viewport()
    page.get_by_role("tab", name="Artifacts").click()
    card = page.get_by_role("link", name=re.compile("markdown report", re.I))
    expect(card).to_be_visible()
    visitor.keep("run")
    card.click()
    heading = page.get_by_role("heading", name=f"{name} version 1 is the champion")
    expect(heading).to_be_in_viewport()
    for picture in ("Learning curves", "Confusion matrix", "Calibration"):
        expect(page.get_by_alt_text(picture)).not_to_have_js_property("naturalWidth", 0)
    visitor.keep("report")
    page.goto(page.get_by_role("link", name="Open version 1 in MLflow").get_attribute("href"))
    expect(page.get_by_role("heading", name="Version 1")).to_be_visible()
    expect(page.get_by_text("champion").first).to_be_visible()


def test_the_manuals_way_to_schedule_approve_and_label_a_model(site, visitor, tmp_path):
    """It follows "In the browser" of docs/models.md."""
    page, name = visitor.page, "by_schedule"
    before = site.deployment("train/retrain")
    path = f"/deployments/{before['id']}"
    # The dialog stores a null for `model`, which must not unset the deployment's.
    stored = before["parameters"] | {"recipe": "sprint", "model": "sprint_net", "epochs": 8}
    site.api("PATCH", path, {"parameters": stored})
    own = {"dataset": str(write(tmp_path / "data", colours())), "name": name}
    try:
        visitor.open("train/retrain")
        visitor.press("Schedule")
        page.get_by_role("tab", name="Cron").click()
        page.get_by_label("Value", exact=True).fill("0 3 * * 1")
        visitor.fill(**own)
        visitor.field("require_approval").click()
        visitor.keep("schedule")
        visitor.press("Save")
        expect(page.get_by_role("dialog")).to_be_hidden()
        site.api("POST", f"{path}/schedule", {})  # The first Monday's run starts now.
        query = {"deployments": {"id": {"any_": [before["id"]]}}, "sort": "EXPECTED_START_TIME_ASC"}
        query["flow_runs"] = {"state": {"type": {"any_": ["SCHEDULED"]}}}
        run = site.api("POST", "/flow_runs/filter", query)[0]["id"]
        site.retry(run)
        assert visitor.finish(run) == "COMPLETED", site.log(run)
    finally:
        for schedule in site.api("GET", f"{path}/schedules"):
            if schedule["id"] not in {each["id"] for each in before["schedules"]}:
                site.api("DELETE", f"{path}/schedules/{schedule['id']}")
        site.api("PATCH", path, {"parameters": before["parameters"]})
    assert site.run(run)["parameters"] == stored | own | {"require_approval": True}

    visitor.open("status/models", "/run")
    visitor.fill(name=name)
    run = visitor.start()
    assert visitor.finish(run) == "COMPLETED", site.log(run)
    assert f"{name}: Version 1 waits" in visitor.read_title(run, "status")

    visitor.open("promote/version", "/run")
    visitor.fill(name=name, by="reviewer", reason="The report looks right.")
    page.get_by_label("Select").click()
    page.get_by_role("option", name="pending").click()
    run = visitor.start()
    assert visitor.finish(run) == "COMPLETED", site.log(run)
    assert f"Version 1 is the champion of {name}." in visitor.read_title(run, "approved")
    assert command_json("models", name)["history"][-1]["by"] == "reviewer"

    visitor.open("labels/add", "/run")
    visitor.fill(
        name=name, source=write(tmp_path / "more", colours(each=2, first=50)), by="reviewer"
    )
    run = visitor.start()
    assert visitor.finish(run) == "COMPLETED", site.log(run)
    assert f"for {name}: 4 added" in visitor.read_title(run, "labelled")


def test_after_a_mistake_the_first_screen_says_what_to_give(site, visitor, tmp_path):
    page = visitor.page
    visitor.open("train/custom", "/run")
    visitor.fill(dataset="photos/cats", name="waste/v2", epochs=0)
    assert visitor.start() is None
    for advice in ("An absolute path on the worker", "A name such as waste-v2", "A number above 0"):
        expect(page.get_by_text(re.compile(f"^'{advice}"))).to_be_visible()

    visitor.open("train/custom", "/run")
    page.get_by_label("Run Name").fill("mine")
    visitor.fill(dataset=write(tmp_path / "data", colours(("train", "test"))))
    run = visitor.start()
    assert visitor.finish(run) == "FAILED"
    assert visitor.read_title(run, "failed").startswith("Add class folders or a label table")
    assert site.run(run)["name"].endswith("«mine»")
    advice = site.state(run)["message"]
    assert "--" not in advice and "no field for label_from: use its JSON tab" in advice
