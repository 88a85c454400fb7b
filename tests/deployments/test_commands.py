"""The commands, in this process. Only the tests that take `site` need servers."""

import csv
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from pixkiln.model_zoo.networks.build import SimpleCNN
from tests.support.commands import command_json, parameters_from, run_command
from tests.support.images import colours, picture, write
from tests.support.models import make_model
from tests.support.site import DEAD_ADDRESS, Site

# With this, a command starts no Prefect server of its own while it checks its input.
NO_PREFECT = {"PREFECT_API_URL": f"{DEAD_ADDRESS}/api"}


@pytest.fixture(autouse=True)
def working_folder(shared_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "blank.json").touch()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --dataset cifar-10", 'Did you mean "cifar10"'),
        ("train --dataset digits --model resnet81", 'Did you mean "resnet18"'),
        ("train --dataset digits --recipe sprnt", 'Did you mean "sprint"'),
        ("train --dataset digits --target slurm", 'no target "slurm"'),
        ("train --dataset digits --nodes 2", "one machine"),
        ("train --dataset digits --budget 2", "not a Clore target"),
        ("jobs logs nothing", "There is no job nothing"),
        ("cluster up", "[clusters.NAME]"),
        ("train --epoch 3", "--epochs"),
        ("train --epochs 0", "epochs is 0"),
        ("train --lr nan", "lr is nan"),
        ("train --group-by part.*", "in parentheses"),
        ("train --dataset digits --weights gone.pth", "does not exist"),
        ("train --config gone.toml", "Cannot read gone.toml"),
        ("train --config blank.json", "blank.json is empty"),
        ("evaluate --dataset digits --model nobody", 'No model "nobody"'),
        ("predict empty", "either model or weights"),
        ("predict gone --model nobody --output a.csv", "gone does not exist"),
        ("predict empty --model nobody --output a.xlsx", "must end in .csv"),
        ("predict empty --model nobody --shards 2", "needs an --output"),
        ("export --model nobody --output a.bin", "give --format"),
        (
            "export --model nobody --output .",
            "a folder that pixkiln wrote",
        ),
        ("deploy --cron often", "not a cron expression"),
    ],
)
def test_bad_input_names_its_cause(shared_home, line, message):
    refused = run_command(*line.split(), status=2, **NO_PREFECT)
    assert message in refused.stderr and not refused.stdout
    assert not list(shared_home.glob("jobs/*"))


def test_a_rollback_of_an_unknown_model_names_it():
    refused = run_command("rollback", "nobody", status=2)
    assert 'No model "nobody"' in refused.stderr and not refused.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --dataset digits --recipe sprint --strategy fsdp", "muon optimizer needs unsh"),
        ("train --dataset digits --head-only", "needs pretrained weights"),
        ("train --dataset empty", "it is empty"),
    ],
)
def test_bad_input_that_only_the_flow_finds_names_its_cause(site, line, message):
    jobs = set(site.home.glob("jobs/*"))
    refused = run_command(*line.split(), status=2)
    assert message in refused.stderr and not refused.stdout
    assert set(site.home.glob("jobs/*")) == jobs


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"dataset": "digits", "batch-size": 8, "lr": 1e-3, "epochs": 9}'),
        ("a.toml", 'dataset = "digits"\r\nbatch_size = 8\r\nlr = 1e-3\r\nepochs = 9'),
        ("a.YML", "\ufeffdataset: digits\nbatch_size: 8\nlr: 1e-3\nepochs: 9"),
    ],
)
def test_a_config_file_gives_parameters_and_flags_win(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    params = parameters_from("train", "--config", name, "--epochs", 2).model_dump(
        exclude_unset=True
    )
    assert params == {"dataset": "digits", "batch_size": 8, "lr": 0.001, "epochs": 2}


@pytest.mark.usefixtures("shortcuts")
def test_the_tutorials_bare_weights_predict_as_in_the_tutorial(tmp_path):
    network = SimpleCNN(10, 32).eval()
    torch.save({f"module.{k}": v for k, v in network.state_dict().items()}, "cifar10.pth")
    write(tmp_path, {"dog.png": picture(0, side=32)})
    (prediction,) = command_json("predict", "dog.png", "--weights", "cifar10.pth")["predictions"]
    pixels = torch.tensor(np.array(Image.open("dog.png"))).permute(2, 0, 1)
    expected = network(pixels[None] / 127.5 - 1).softmax(1).max().item()
    assert prediction["confidence"] == pytest.approx(expected, abs=1e-5)


def test_predict_accounts_for_each_file_and_replaces_no_file_of_the_users(site, tmp_path):
    make_model(tmp_path / "model", classes=("=1+1", "@b"))
    write(tmp_path, {"in/a.png": picture(0), "in/b.jpg": b"<html>", "in/.DS_Store": b"x"})
    result = command_json("predict", "in", "--model", "./model", "--output", "rows.csv")
    assert [result[key] for key in ("listed", "scored", "ignored", "failed")] == [3, 1, 1, 1]
    good, bad = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert good["label"] in ("'=1+1", "'@b") and "not an image" in bad["error"]

    (tmp_path / "labels.csv").write_text("mine")
    refused = run_command("predict", "in", "--model", "./model", "--output", "labels.csv", status=2)
    assert "labels.csv" in refused.stderr
    assert (tmp_path / "labels.csv").read_text() == "mine"


def test_inspect_accounts_for_each_file(tmp_path):
    files = colours() | {"red/cut.png": picture(99)[:80], "Thumbs.db": b"x"}
    write(tmp_path / "data", files | {"blue/red.png": files["red/0.png"]})
    result = command_json("inspect", "data", "--manifest", "files.csv")
    assert (result["classes"], result["used"]) == (["blue", "red"], 59)
    assert result["listed"] == result["used"] + result["ignored"] + len(result["skipped"]) == 63
    assert result["label_conflicts"] == [["blue/red.png", "red/0.png"]]
    assert len((tmp_path / "files.csv").read_text().splitlines()) == 64
    assert "red/cut.png (damaged" in run_command("inspect", "data").stdout


@pytest.mark.parametrize(
    ("uri", "status", "message"),
    [("./mlruns", 2, "a plain folder"), (DEAD_ADDRESS, 1, "cannot be reached")],
    ids=["folder", "dead-server"],
)
def test_a_registry_that_cannot_be_used_fails_before_training(shared_home, uri, status, message):
    """Project-MONAI/MONAI issue 8891."""
    environment = NO_PREFECT | {"MLFLOW_TRACKING_URI": uri}
    refused = run_command("train", "--dataset", "digits", status=status, **environment)
    assert message in refused.stderr and "Traceback" not in refused.stderr
    assert not list(shared_home.glob("jobs/*"))


@pytest.mark.parametrize(
    "code",
    [
        "from pixkiln.flows import *",
        "from pixkiln.deployments.cli.app import app; app(['train', '--help'])",
    ],
)
def test_neither_torch_nor_mlflow_is_loaded_early(tmp_path, code):
    ask = f"{code}\nimport sys; print({{'torch', 'mlflow'}} & set(sys.modules))"
    assert Site(tmp_path).call("python", "-c", ask).stdout.endswith("set()\n")


def test_prefect_is_not_loaded_before_its_address_is_set(tmp_path):
    """It reads its settings once, and would then start a server of its own."""
    modules = ("stack.lifecycle", "stack.connect", "doctor.report", "demo")
    imports = "".join(f"import pixkiln.deployments.{module}\n" for module in modules)
    ask = f"{imports}import sys; print('prefect' in sys.modules)"
    assert Site(tmp_path).call("python", "-c", ask).stdout == "False\n"


def test_bash_completes_commands_and_flags():
    questions = """
ask() {
  COMP_WORDS=(pixkiln "$@") COMP_CWORD=$# COMP_LINE="pixkiln $*"; COMP_POINT=${#COMP_LINE}
  _pixkiln; echo "${COMPREPLY[*]}"
}
ask off; ask train --budg
"""
    script = run_command("completion", "bash").stdout + questions
    completions = subprocess.check_output(["bash"], input=script, text=True)
    assert completions.split() == ["offers", "--budget"]


def test_a_terminal_gets_a_bar_and_a_pipe_gets_none(tmp_path):
    code = (
        "import time; from pixkiln.tasks.runtime.progress import progress\n"
        "with progress('[red]Work', 9, 'files') as report:\n"
        "    for done in range(4): report(done); time.sleep(0.3)"
    )
    terminal, child_end = pty.openpty()
    variables = {"TERM": "xterm", "COLUMNS": "120"}
    subprocess.run([sys.executable, "-c", code], stderr=child_end, env=variables, check=True)
    shown = os.read(terminal, 2**16).decode()
    assert "[red]Work" in shown and re.search(r"of 9 files, [\d.]+ a second, 0:00:\d\d left", shown)
    assert "\x1b" not in Site(tmp_path).call("python", "-c", code).stderr
