"""Preparing a dataset beside a crashing codec, other runs, and files that were replaced."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from pixkiln.deployments.cli.app import app
from pixkiln.model_zoo.errors import InputError
from tests.support.images import colours, encode, picture, write
from tests.support.site import wait_for

pytestmark = pytest.mark.usefixtures("home")

# A PNG file says in its last bytes what its codec does, when it reads the header or the pixels.
FAULTY_CODEC = """
import os, pathlib, resource, signal, time
from PIL import PngImagePlugin

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
HERE = pathlib.Path(__file__).parent

def faulty(name):
    original = getattr(PngImagePlugin.PngImageFile, name)
    def method(image):
        order = image.fp.getvalue().rpartition(name.encode() + b":")[2]
        if order == b"crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if order == b"exit":
            os._exit(1)
        if order == b"print":
            os.write(1, b"libpng warning")
        if order == b"killed once" and not (HERE / "killed").exists():
            (HERE / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        while order == b"stall" and not (HERE / "go").exists():
            (HERE / "stalled").touch()
            time.sleep(0.05)
        return original(image)
    setattr(PngImagePlugin.PngImageFile, name, method)

faulty("_open")
faulty("load_prepare")
"""


@pytest.fixture
def codec(tmp_path, monkeypatch):
    """Every Python process that starts from here on has the faulty codec."""
    folder = write(tmp_path / "codec", {"sitecustomize.py": FAULTY_CODEC.encode()})
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return folder


@pytest.fixture
def inspect(capsys):
    def run(folder):
        app(["inspect", str(folder), "--json"], result_action="return_value")
        return json.loads(capsys.readouterr().out)

    return run


def test_a_file_that_crashes_its_codec_is_skipped_and_costs_no_other(tmp_path, codec, inspect):
    orders = {
        "blue/0.png": b"_open:crash",
        "blue/1.png": b"load_prepare:print",
        "red/0.png": b"load_prepare:crash",
        "red/1.png": b"load_prepare:exit",
        "red/9.png": b"_open:killed once",
    }
    files = colours()
    files |= {name: files[name] + order for name, order in orders.items()}
    summary = inspect(write(tmp_path / "data", files))
    assert {each["path"]: each["reason"] for each in summary["skipped"]} == {
        "blue/0.png": "the decoder died of signal 11",
        "red/0.png": "the decoder died of signal 11",
        "red/1.png": "the decoder ended with status 1",
    }
    assert summary["used"] == 57
    assert (codec / "killed").exists()


def test_a_bad_setting_is_not_blamed_on_the_files(tmp_path, monkeypatch, inspect):
    inspect(write(tmp_path / "first", colours()))  # This leaves a helper with the old setting.
    monkeypatch.setenv("PIXKILN_MAX_PIXELS", "many")
    with pytest.raises(InputError, match='PIXKILN_MAX_PIXELS is "many"'):
        inspect(write(tmp_path / "second", colours(first=100)))


@pytest.mark.full
def test_only_a_run_that_needs_the_same_images_waits_and_it_says_so(tmp_path, codec, inspect):
    cached = write(tmp_path / "cached", colours())
    expected = inspect(cached)
    slow = write(tmp_path / "slow", colours(first=100))
    write(slow, {"red/slow.png": picture(999) + b"load_prepare:stall"})
    log = tmp_path / "log"

    def start():
        command = [Path(sys.executable).with_name("pixkiln"), "inspect", slow]
        with log.open("w") as output:
            return subprocess.Popen(command, stdout=output, stderr=output)

    runs = [start()]
    try:
        wait_for((codec / "stalled").exists)
        assert inspect(cached) == expected
        runs.append(start())
        wait_for(lambda: "Waiting: another run is decoding images" in log.read_text())
    finally:
        (codec / "go").touch()
        exit_codes = [run.wait() for run in runs]
    assert exit_codes == [0, 0]


def bitmaps(folder):
    """They have one size and one modification time, as after unzipping."""
    rng = np.random.default_rng(0)
    for name in (f"{label}/{number}.bmp" for label in "ab" for number in range(12)):
        pixels = rng.integers(0, 256, (16, 16, 3), np.uint8)
        write(folder, {name: encode(Image.fromarray(pixels), "BMP")})
        os.utime(folder / name, (10**9, 10**9))
    return folder


def swap(first, second):
    aside = first.rename(first.with_name("aside"))
    second.rename(first)
    aside.rename(second)


def assert_is_noticed(change, folder, home, inspect):
    before = inspect(folder)["digest"]
    change()
    after = inspect(folder)["digest"]
    shutil.rmtree(home / "cache")
    assert before != after == inspect(folder)["digest"]


@pytest.mark.parametrize("replace", [shutil.copy2, swap])
def test_a_file_that_is_replaced_with_its_size_and_time_kept_is_read_again(
    tmp_path, home, inspect, replace
):
    folder = bitmaps(tmp_path / "data")
    assert_is_noticed(
        lambda: replace(folder / "a/0.bmp", folder / "b/0.bmp"), folder, home, inspect
    )


def test_two_folders_that_swap_names_are_read_again(tmp_path, home, inspect, monkeypatch):
    """That changes no file's times, and files that are written within one tick have the same."""
    real_stat = os.stat

    def stat_with_a_coarse_clock(path, **options):
        status = real_stat(path, **options)
        if not str(path).endswith(".bmp"):
            return status
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_ctime_ns": 1})

    folder = bitmaps(tmp_path / "data")
    monkeypatch.setattr(os, "stat", stat_with_a_coarse_clock)
    assert_is_noticed(lambda: swap(folder / "a", folder / "b"), folder, home, inspect)
