import csv
import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from pixkiln.deployments._cli import app, runs
from pixkiln.model_zoo._networks.simple_cnn import SimpleCNN
from tests.support.images import colours, picture, write
from tests.support.models import make_model
from tests.support.site import Site, free_port


@pytest.fixture
def command(site, tmp_path, monkeypatch, capsys):
    """The entry point, in this process. Returns the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", dict(site.env))
    monkeypatch.setattr(app, "show_log", lambda: None)

    def call(line):
        monkeypatch.setattr("sys.argv", ["pixkiln", *line.split()])
        return app.main(), *capsys.readouterr()

    return call


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --dataset cifar-10", 'Did you mean "cifar10"'),
        ("train --dataset digits --model resnet81", 'Did you mean "resnet18"'),
        ("train --dataset digits --recipe sprnt", 'Did you mean "sprint"'),
        ("train --dataset digits --target slurm", 'no target "slurm"'),
        ("train --dataset digits --nodes 2", "one machine"),
        ("train --dataset digits --recipe sprint --strategy fsdp", "muon optimizer needs whole"),
        ("train --dataset digits --budget 2", "not a Clore target"),
        ("jobs logs nothing", "There is no job nothing"),
        ("cluster up", "[clusters.NAME]"),
        ("train --epoch 3", "--epochs"),
        ("train --epochs 0", "epochs is 0"),
        ("train --lr nan", "lr is nan"),
        ("train --group-by part.*", "in parentheses"),
        ("train --dataset empty", "it is empty"),
        ("train --dataset digits --weights gone.pth", "does not exist"),
        ("train --dataset digits --head-only", "needs something to start from"),
        ("train --config gone.toml", "Cannot read gone.toml"),
        ("train --config blank.json", "blank.json is empty"),
        ("evaluate --dataset digits --model nobody", 'No model "nobody"'),
        ("predict empty", "either model or weights"),
        ("predict gone --model nobody --output a.csv", "gone does not exist"),
        ("predict empty --model nobody --output a.xlsx", "must end in .csv"),
        ("predict empty --model nobody --shards 2", "needs an --output"),
        ("export --model nobody --output a.bin", "give --format"),
        ("export --model nobody --output .", "not a model folder"),
        ("rollback nobody", 'No model "nobody"'),
        ("deploy --cron often", "not a cron expression"),
    ],
)
def test_bad_input_names_its_cause(command, site, tmp_path, line, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "blank.json").touch()
    jobs = set(site.home.glob("jobs/*"))
    status, out, err = command(line)
    assert (status, out) == (2, "") and message in err
    assert set(site.home.glob("jobs/*")) == jobs


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"dataset": "digits", "batch-size": 8, "lr": 1e-3, "epochs": 9}'),
        ("a.toml", 'dataset = "digits"\r\nbatch_size = 8\r\nlr = 1e-3\r\nepochs = 9'),
        ("a.YML", "\ufeffdataset: digits\nbatch_size: 8\nlr: 1e-3\nepochs: 9"),
    ],
)
def test_a_config_file_gives_parameters_and_flags_win(command, tmp_path, monkeypatch, name, text):
    def show_parameters(_name, given, _check):
        raise app.PixkilnError(given.model_dump_json(exclude_unset=True))

    monkeypatch.setattr(runs, "_run_flow", show_parameters)
    (tmp_path / name).write_text(text)
    given = json.loads(command(f"train --config {name} --epochs 2")[2].removeprefix("Error:"))
    assert given == {"dataset": "digits", "batch_size": 8, "lr": 0.001, "epochs": 2}


def test_the_tutorials_bare_weights_predict_as_in_the_tutorial(command, tmp_path):
    network = SimpleCNN(10, 32).eval()
    torch.save({f"module.{k}": v for k, v in network.state_dict().items()}, "cifar10.pth")
    write(tmp_path, {"dog.png": picture(0, side=32)})
    status, out, _ = command("predict dog.png --weights cifar10.pth --json")
    pixels = torch.tensor(np.array(Image.open("dog.png"))).permute(2, 0, 1)
    expected = network(pixels[None] / 127.5 - 1).softmax(1).max().item()
    assert status == 0
    assert json.loads(out)["predictions"][0]["confidence"] == pytest.approx(expected, abs=1e-5)


def test_predict_accounts_for_each_file_and_replaces_no_file_of_the_users(command, tmp_path):
    make_model(tmp_path / "model", classes=("=1+1", "@b"))
    write(tmp_path, {"in/a.png": picture(0), "in/b.jpg": b"<html>", "in/.DS_Store": b"x"})
    status, out, _ = command("predict in --model ./model --output rows.csv --json")
    counts = [json.loads(out)[key] for key in ("listed", "scored", "ignored", "failed")]
    assert (status, counts) == (0, [3, 1, 1, 1])
    good, bad = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert good["label"] in ("'=1+1", "'@b") and "not an image" in bad["error"]
    (tmp_path / "labels.csv").write_text("mine")
    assert command("predict in --model ./model --output labels.csv")[0] == 2
    assert (tmp_path / "labels.csv").read_text() == "mine"


def test_inspect(command, tmp_path):
    files = colours() | {"red/cut.png": picture(99)[:80], "Thumbs.db": b"x"}
    write(tmp_path / "data", files | {"blue/red.png": files["red/0.png"]})
    status, out, _ = command("inspect data --manifest files.csv --json")
    found = json.loads(out)
    assert (status, found["classes"], found["used"]) == (0, ["blue", "red"], 59)
    assert found["listed"] == found["used"] + found["ignored"] + len(found["skipped"]) == 63
    assert found["label_conflicts"] == [["blue/red.png", "red/0.png"]]
    assert len((tmp_path / "files.csv").read_text().splitlines()) == 64
    assert "red/cut.png (damaged" in command("inspect data")[1]


@pytest.mark.parametrize(
    ("uri", "status", "message"),
    [("./mlruns", 2, "a plain folder"), ("http://127.0.0.1:{}", 1, "cannot be reached")],
)
def test_s6_a_registry_that_cannot_be_used_fails_before_training(site, uri, status, message):
    jobs = set(site.home.glob("jobs/*"))
    where = {"MLFLOW_TRACKING_URI": uri.format(free_port())}
    done = site.pixkiln("train", "--dataset", "digits", status=status, **where)
    assert message in done.stderr and "Traceback" not in done.stderr
    assert set(site.home.glob("jobs/*")) == jobs


@pytest.mark.parametrize(
    "code",
    [
        "import pixkiln.flows",
        "from pixkiln.deployments._cli.app import app; app(['train', '--help'])",
    ],
)
def test_neither_torch_nor_mlflow_is_loaded_early(tmp_path, code):
    ask = f"{code}\nimport sys; print({{'torch', 'mlflow'}} & set(sys.modules))"
    assert Site(tmp_path).call("python", "-c", ask).stdout.endswith("set()\n")


def test_bash_completes_commands_and_flags(command):
    script = (
        command("completion bash")[1]
        + """
ask() {
  COMP_WORDS=(pixkiln "$@") COMP_CWORD=$# COMP_LINE="pixkiln $*"; COMP_POINT=${#COMP_LINE}
  _pixkiln; echo "${COMPREPLY[*]}"
}
ask off; ask train --budg
"""
    )
    assert subprocess.check_output(["bash"], input=script, text=True).split() == [
        "offers",
        "--budget",
    ]


def test_a_terminal_gets_a_bar_and_a_pipe_gets_none(tmp_path):
    code = (
        "import time; from pixkiln.tasks._system.progress import progress\n"
        "with progress('[red]Work', 9, 'files') as report:\n"
        "    for done in range(4): report(done); time.sleep(0.3)"
    )
    ours, theirs = pty.openpty()
    variables = {"TERM": "xterm", "COLUMNS": "120"}
    subprocess.run([sys.executable, "-c", code], stderr=theirs, env=variables, check=True)
    shown = os.read(ours, 2**16).decode()
    assert "[red]Work" in shown and re.search(r"of 9 files, [\d.]+ a second, 0:00:\d\d left", shown)
    assert "\x1b" not in Site(tmp_path).call("python", "-c", code).stderr
