"""The way in that most people take: Prefect's forms and pages, in a real Chromium."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from pixkiln.model_zoo.card import read_card
from tests.support.images import colours, write
from tests.support.site import wait_for

# Neither the browser nor a page may look for anything but our servers.
FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]


@pytest.fixture
def page(need):
    chromium = need(shutil.which("chromium"), "chromium")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        yield page
        browser.close()


def test_from_the_form_to_the_report_and_the_version_in_mlflow(site, page, tmp_path):
    """Set PIXKILN_SCREENSHOTS to a folder to keep what it saw."""
    shots = Path(os.environ.get("PIXKILN_SCREENSHOTS") or tmp_path)
    ui = site.addresses["PREFECT_API_URL"].removesuffix("/api")
    name = "digits_by_form"
    deployment = site.deployment("train/cifar")
    fields = deployment["parameter_openapi_schema"]["properties"]
    assert all(field["description"] for field in fields.values())
    page.goto(f"{ui}/deployments/deployment/{deployment['id']}/run")
    expect(page.get_by_text("Passes over the training images")).to_be_visible()
    page.get_by_role("button", name="Dismiss").click()
    title, dataset, model = page.get_by_role("textbox").all()[:3]
    title.fill("by-form")
    dataset.fill("digits")
    model.fill(name)
    page.screenshot(path=shots / "form.png")
    page.get_by_role("button", name="Submit").click()

    query = {"flow_runs": {"name": {"any_": ["by-form"]}}}
    (run,) = wait_for(lambda: site.api("POST", "/flow_runs/filter", query), 120)
    page.goto("about:blank")  # A live page would take a core from the training.
    assert site.finish(run["id"])["type"] == "COMPLETED"
    page.goto(f"{ui}/runs/flow-run/{run['id']}")
    for tag in ("promoted", re.compile(r"^accuracy \d")):
        expect(page.get_by_text(tag, exact=True).first).to_be_in_viewport()
    page.screenshot(path=shots / "run.png")
    page.get_by_role("tablist").get_by_text("Artifacts").click()
    page.get_by_role("link", name=re.compile("markdown report", re.I)).click()
    expect(
        page.get_by_role("heading", name=f"{name} version 1 is the champion")
    ).to_be_in_viewport()
    for picture in ("Learning curves", "Confusion matrix", "Calibration"):
        expect(page.get_by_alt_text(picture)).not_to_have_js_property("naturalWidth", 0)
    page.screenshot(path=shots / "report.png")
    page.goto(page.get_by_role("link", name="Open version 1 in MLflow").get_attribute("href"))
    expect(page.get_by_role("heading", name="Version 1")).to_be_visible()
    expect(page.get_by_text("champion").first).to_be_visible()
    page.screenshot(path=shots / "mlflow.png")


def test_a_schedule_from_the_dialog_keeps_the_deployments_parameters(site, page, tmp_path):
    ui = site.addresses["PREFECT_API_URL"].removesuffix("/api")
    shown = {
        "dataset": str(write(tmp_path / "data", colours())),
        "name": "by_schedule",
        "model": "simple_cnn",
        "image_size": 24,
        "epochs": 1,
        "output": str(tmp_path / "out"),
    }
    before = site.deployment("train/retrain")
    path = f"/deployments/{before['id']}"
    site.api("PATCH", path, {"parameters": shown})
    page.goto(f"{ui}/v2/deployments/deployment/{before['id']}")
    page.get_by_role("button", name="Schedule", exact=True).click()
    expect(page.get_by_text("Passes over the training images")).to_be_attached()
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.goto("about:blank")
    (schedule,) = (each for each in site.api("GET", f"{path}/schedules") if each["active"])
    try:
        assert schedule["parameters"]["model"] is None, "The dialog no longer stores nulls."
        # The scheduler makes its runs an hour ahead. Start the first of them now.
        site.api("POST", f"{path}/schedule", {})
        query = {"deployments": {"id": {"any_": [before["id"]]}}, "sort": "EXPECTED_START_TIME_ASC"}
        query["flow_runs"] = {"state": {"type": {"any_": ["SCHEDULED"]}}}
        run = site.api("POST", "/flow_runs/filter", query)[0]["id"]
        site.retry(run)
        assert site.finish(run)["type"] == "COMPLETED", site.log(run)
    finally:
        site.api("DELETE", f"{path}/schedules/{schedule['id']}")
        site.api("PATCH", path, {"parameters": before["parameters"]})
    card = read_card(tmp_path / "out/model")
    assert (card.network, card.preprocessing.size) == ("simple_cnn", 24)
    assert site.run(run)["parameters"] == shown


def test_a_mistake_in_the_short_form_is_explained_on_the_runs_first_screen(site, page, tmp_path):
    ui = site.addresses["PREFECT_API_URL"].removesuffix("/api")
    unsorted = write(tmp_path / "data", colours()) / "red"
    page.goto(f"{ui}/v2/deployments/deployment/{site.deployment('train/custom')['id']}/run")
    page.get_by_role("textbox", name="dataset").fill(str(unsorted))
    expect(page.get_by_text("Peak learning rate")).to_have_count(0)
    with page.expect_response("**/create_flow_run") as response:
        page.get_by_role("button", name="Submit").click()
    run = response.value.json()["id"]
    page.goto("about:blank")
    assert site.finish(run)["type"] == "FAILED"
    assert "in a folder" in site.state(run)["message"]
    page.goto(f"{ui}/runs/flow-run/{run}")
    expect(page.get_by_text(re.compile("^error: ")).first).to_be_in_viewport()
