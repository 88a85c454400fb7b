"""`pixkiln serve` as its own process, on the home's registry."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import httpx
import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from pixkiln.tasks.orchestration.servers.state import Stack
from tests.deployments.test_browser import FLAGS
from tests.support.calibrated import NETWORK
from tests.support.commands import run_command
from tests.support.images import encode, picture, write
from tests.support.serving import add_version, serving
from tests.support.site import DEAD_ADDRESS, Site, wait_for

pytestmark = pytest.mark.full

MANUAL = Path(__file__).parents[2] / "docs/serving.md"
RED = picture(0, "red")


@pytest.fixture
def tiles(home, tmp_path):
    """A site whose model `tiles` has two versions. The first is the champion."""
    write(home, {"colours.py": NETWORK.encode()})
    add_version("tiles", champion=True)
    add_version("tiles")
    return Site(tmp_path, '[networks]\ncolours = "colours.py"')


def run_block(site, url, containing, **environment):
    """Run the manual's shell block that has this text. Returns the JSON that it prints."""
    blocks = re.findall(r"```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (block,) = (block for block in blocks if containing in block)
    photos = {"a.jpg": "red", "b.jpg": "blue"}
    write(
        site.folder, {n: encode(Image.new("RGB", (40, 30), c), "JPEG") for n, c in photos.items()}
    )
    # Only the port differs, since 8000 may be taken.
    script = block.replace("localhost:8000", f"localhost:{httpx.URL(url).port}")
    printed = subprocess.check_output(
        ["bash", "-ec", script], cwd=site.folder, env=site.env | environment, text=True
    )
    return json.loads(f"[{printed.replace('}{', '},{')}]")


def labels(answer):
    return [prediction["label"] for prediction in answer["predictions"]]


def test_no_request_fails_during_a_promotion_and_a_rollback(tiles, need):
    """mlflow/mlflow issues 4039 and 8007"""
    need(shutil.which("curl"), "curl")
    stop = threading.Event()
    seen = [[] for _ in range(3)]

    def keep_asking(url, versions):
        with httpx.Client(timeout=120, trust_env=False) as client:
            while not stop.wait(0.02):
                files = [("image", RED)] * 2
                answer = client.post(f"{url}/models/tiles/predict", files=files).raise_for_status()
                version = answer.json()["model_version"]
                assert labels(answer.json()) == [f"red {version}"] * 2
                versions.append(version)

    def wait_until_all_get(version):
        pairs = list(zip(clients, seen, strict=True))
        wait_for(lambda: all(client.done() or got[-1:] == [version] for client, got in pairs), 120)

    with serving(tiles, "tiles") as (process, url), ThreadPoolExecutor(len(seen)) as pool:
        two_files, one_file, health = run_block(tiles, url, "--data-binary")
        (invoked,) = run_block(tiles, url, "/invocations")
        assert labels(two_files) == ["red 1", "blue 1"]
        assert labels(one_file) == labels(invoked) == ["red 1"]
        assert (health["status"], health["models"]["tiles"]["version"]) == ("ok", "1")

        clients = [pool.submit(keep_asking, url, versions) for versions in seen]
        try:
            wait_until_all_get("1")
            run_command("promote", "tiles", "2")
            wait_until_all_get("2")
            run_command("rollback", "tiles")
            wait_until_all_get("1")
        finally:
            stop.set()
        for client, versions in zip(clients, seen, strict=True):
            client.result()
            assert [version for version, _ in groupby(versions)] == ["1", "2", "1"]

        # A request that has begun is still answered after SIGTERM.
        with socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=120) as client:
            head = "POST /models/tiles/predict HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue"
            client.sendall(f"{head}\r\nContent-Length: {len(RED)}\r\n\r\n".encode())
            assert b"100 Continue" in client.recv(1000)
            process.send_signal(signal.SIGTERM)
            wait_for(lambda: is_closed(url), 120)
            client.sendall(RED)
            assert b'"red 1"' in client.makefile("rb").read()
        log = process.communicate()[1]
    assert process.returncode == 0 and "Traceback" not in log and "Warning" not in log
    wait_for(lambda: not tiles.processes(), 60, "end of the helpers")


def is_closed(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) != 0


def test_the_openapi_page_sends_an_image_with_the_token_and_needs_no_internet(tiles, need):
    chromium = need(shutil.which("chromium"), "chromium")
    token = {"PIXKILN_SERVE_TOKEN": "open-sesame"}
    # The home's stack is up, but its MLflow does not answer. The server must not depend on it.
    Stack(
        ports={"mlflow": httpx.URL(DEAD_ADDRESS).port},
        addresses={"MLFLOW_TRACKING_URI": DEAD_ADDRESS},
        processes={"mlflow": (os.getpid(), psutil.Process().create_time())},
    ).write()
    with serving(tiles, "tiles", **token) as (process, url), sync_playwright() as driver:
        (answer,) = run_block(tiles, url, "Bearer", **token)
        assert labels(answer) == ["red 1"]

        page = driver.chromium.launch(executable_path=chromium, args=FLAGS).new_page()
        page.set_default_timeout(120_000)
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(url)
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".modal-ux input").fill("open-sesame")
        page.get_by_role("button", name="Apply credentials").click()
        page.locator(".modal-ux .btn-done").click()
        page.get_by_role("link", name="/models/{name}/predict").click()
        page.get_by_role("button", name="Try it out").click()
        page.locator("input[type=file]").set_input_files(tiles.folder / "b.jpg")
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text("blue 1", timeout=120_000)
        page.screenshot(path=tiles.folder / "docs.png", full_page=True)
        assert [each for each in requested if not each.startswith((url, "data:", "blob:"))] == []
        process.terminate()
        assert "open-sesame" not in "".join(process.communicate())
