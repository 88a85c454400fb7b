"""The way in that most people take: Prefect's form, in a real Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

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
        (page := browser.new_page(viewport={"width": 1400, "height": 1000})).set_default_timeout(
            120_000
        )
        expect.set_options(timeout=120_000)
        yield page
        browser.close()
