import json
import os
import signal
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo._card import Preprocessing
from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._inference import tables
from pixkiln.tasks._inference.decoder import Decoder
from pixkiln.tasks._inference.summary import ClassDistribution, drift
from pixkiln.tasks._models.references import resolve_model
from tests.support.cifar import tar
from tests.support.images import colours, picture, write
from tests.support.models import make_model
from tests.support.predictions import counts, predict, rows_in

pytestmark = pytest.mark.usefixtures("home")
ODD = {"bad.jpg": b"<html>", ".DS_Store": b"x", "notes": b"words, not pixels", "bare": picture(7)}


@pytest.fixture
def model(tmp_path):
    return resolve_model(str(make_model(tmp_path / "model", classes=("=1+1", 'b,"', "é"))))


@pytest.fixture
def images(tmp_path):
    return write(tmp_path / "in", colours(each=150))


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.parquet", "rows"])
def test_each_format_has_the_classifiers_answers(model, images, name):
    output = write(images, ODD) / name  # Inside the source.
    assert counts(predict(model, images, output, top_k=2)) == (301, 0, 2, 1)
    rows = rows_in(output)
    assert [row["path"] for row in rows] == sorted(row["path"] for row in rows)
    bad, *good = rows
    assert list(bad) == "path label confidence top_k model_version status error".split()  # noqa: SIM905
    assert bad["status"] == "error" and "not an image" in bad["error"] and not bad["label"]
    answers = Classifier.load(model.folder).predict([row["path"] for row in good], top_k=2)
    for row, answer in zip(good, answers, strict=True):
        top = row["top_k"] if name == "rows.jsonl" else json.loads(row["top_k"])
        assert [item["label"] for item in top] == [label for label, _ in answer.top_k]
        assert float(row["confidence"]) == pytest.approx(answer.confidence, abs=1e-5)
        assert (row["label"].lstrip("'"), row["model_version"]) == (answer.label, model.version)

    written = output.stat().st_mtime_ns
    assert counts(predict(model, images, output, top_k=2)) == (0, 301, 2, 1)
    assert name == "rows" or output.stat().st_mtime_ns == written


def test_a_rerun_follows_the_source(model, images, tmp_path):
    output = tmp_path / "rows.csv"
    predict(model, images, output, after_listing=(images / "red/1.png").unlink)
    assert [row["error"] for row in rows_in(output) if row["error"]] == [
        "cannot be read (No such file or directory)"
    ]
    write(images, {"red/1.png": picture(1), "red/2.png": picture(500), "red/new.png": picture(501)})
    write(images, {os.fsdecode(b"red/\xff.png"): picture(502)})
    (images / "blue/3.png").unlink()
    assert counts(predict(model, images, output)) == (4, 297, 0, 0)
    predict(model, images, tmp_path / "fresh.csv")
    again, fresh = ([(r["path"], r["label"]) for r in rows_in(f)] for f in tmp_path.glob("*.csv"))
    assert again == fresh
    assert counts(predict(model, images, output, top_k=1)) == (301, 0, 0, 0)


def test_a_passing_fault_is_tried_again_and_a_bad_image_is_not(model, tmp_path, monkeypatch):
    images = write(tmp_path / "in", {"big.png": picture(0, side=64), "cut.png": picture(1)[:99]})
    with monkeypatch.context() as patch:
        patch.setenv("PIXKILN_MAX_PIXELS", "1000")
        assert counts(predict(model, images, tmp_path / "rows.csv")) == (0, 0, 0, 2)
    looked_at = []
    result = predict(model, images, tmp_path / "rows.csv", on_part=looked_at.extend)
    assert counts(result) == (1, 0, 0, 1) and len(looked_at) == 1


def test_the_user_chooses_whether_a_new_champion_rescores(model, images, tmp_path):
    one, two = (replace(model, name="m", version=n, key=n) for n in "12")
    output = tmp_path / "rows.jsonl"
    predict(one, images, output)
    write(images, {"new.png": picture(500)})
    assert counts(predict(two, images, output)) == (1, 300, 0, 0)
    assert [row["model_version"] for row in rows_in(output)].count("1") == 300
    assert counts(predict(two, images, output, rescore=True)) == (300, 1, 0, 0)
    assert {row["model_version"] for row in rows_in(output)} == {"2"}
    assert counts(predict(replace(two, name="other"), images, output)) == (301, 0, 0, 0)


def test_a_run_that_broke_off_leaves_its_parts_and_no_output(model, images, tmp_path):
    done = []

    def break_off(rows):
        done.extend(rows)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict(model, images, tmp_path / "rows", on_part=break_off)
    assert [path.name for path in (tmp_path / "rows").iterdir()] == ["_pixkiln"]
    assert counts(predict(model, images, tmp_path / "rows")) == (300 - len(done), len(done), 0, 0)
    assert len({row["path"] for row in rows_in(tmp_path / "rows")}) == 300


def test_a_folder_that_shrinks_keeps_no_old_part(model, images, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_FILE_ROWS", 100)
    predict(model, images, tmp_path / "rows")
    assert len(json.loads((tmp_path / "rows/_SUCCESS").read_text())["parts"]) == 3
    predict(model, images / "red", tmp_path / "rows")
    assert len(rows_in(tmp_path / "rows")) == 150


def test_archives_are_streamed_and_followed_by_content(model, tmp_path, home):
    files, archive = colours(each=100) | ODD, tmp_path / "in.tar.gz"
    archive.write_bytes(tar(files))
    assert counts(predict(model, archive, tmp_path / "rows.csv", shards=3)) == (201, 0, 2, 1)
    archive.write_bytes(tar({"new.png": picture(500)} | files | {"red/5.png": picture(501)}))
    assert counts(predict(model, archive, tmp_path / "rows.csv")) == (2, 200, 2, 1)
    assert rows_in(tmp_path / "rows.csv")[0]["path"] == f"{archive}/new.png"
    assert not (home / "cache").exists()
    with pytest.raises(PixkilnError, match="changed during the run"):
        predict(model, archive, tmp_path / "b.csv", lambda: archive.write_bytes(tar(files)))


def test_one_bad_member_is_one_error_row(model, tmp_path, home):
    (home / "pixkiln.toml").write_text("[limits]\nfile_mb = 0.01")
    files = {
        "a.png": picture(0),
        "b.png": picture(1),
        "big.png": bytes(20_000),
        "c.mp4": bytes(20_000),
    }
    with zipfile.ZipFile(path := tmp_path / "in.zip", "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    path.write_bytes(path.read_bytes().replace(picture(0), picture(0)[::-1]))
    assert counts(predict(model, path, tmp_path / "rows.csv")) == (1, 0, 1, 2)


def test_nothing_of_the_users_is_lost(model, images, tmp_path):
    output = tmp_path / "rows.csv"
    output.write_text("mine")
    with pytest.raises(InputError, match="Choose another output"):
        predict(model, images, output)
    output.unlink()
    first = predict(model, images, output)
    rows = output.read_text()
    for files in ({}, {"a.txt": b"x"}):
        (tmp_path / "none").mkdir(exist_ok=True)
        with pytest.raises(InputError, match="There is no image"):
            predict(model, write(tmp_path / "none", files), output)
    output.write_text(rows + "my note")
    assert counts(predict(model, images, output)) == (0, 300, 0, 0)
    (kept,) = tmp_path.glob("rows.csv.pixkiln/changed-*")
    assert (output.read_text(), kept.read_text()) == (rows, rows + "my note")
    lowest = sorted(float(row["confidence"]) for row in rows_in(output))[:100]
    assert [float(row["confidence"]) for row in rows_in(first.to_label)] == lowest


def test_a_damaged_part_is_scored_again(model, images, tmp_path):
    predict(model, images, output := tmp_path / "rows.csv")
    os.truncate(min(tmp_path.glob("rows.csv.pixkiln/parts/*")), 500)
    output.unlink()
    with pytest.raises(PixkilnError, match="was damaged"):
        predict(model, images, output)
    assert 0 < predict(model, images, output).scored < 300 == len(rows_in(output))


def test_of_two_runs_on_one_output_only_the_later_publishes(model, images, tmp_path):
    output = tmp_path / "rows.csv"
    with pytest.raises(PixkilnError, match="taken over"):
        predict(model, images, output, lambda: predict(model, images / "red", output))
    assert {Path(row["path"]).parent.name for row in rows_in(output)} == {"red"}


def test_a_decoder_that_is_killed_costs_no_image():
    decoder = Decoder(Preprocessing(size=16))
    first = decoder.decode([picture(0), picture(1)])
    decoder._process.send_signal(signal.SIGKILL)
    assert decoder.decode([picture(0), picture(1)]) == first
    assert decoder.close() == 0


@pytest.mark.parametrize("size", [10, 100, 10_000])
@pytest.mark.parametrize("classes", [2, 10, 300])
def test_chance_is_seldom_called_drift(size, classes):
    random = np.random.default_rng(0)

    def sample():
        drawn = random.multinomial(size, np.ones(classes) / classes)
        labels = {str(n): int(count) for n, count in enumerate(drawn)}
        return ClassDistribution(
            model="m", labels=labels, confidence=random.beta(4, 1, size).mean()
        )

    assert sum(bool(drift(sample(), sample(), "then")) for _ in range(200)) <= 3


def test_drift():
    then = ClassDistribution(model="m", labels={"a": 500, "b": 500}, confidence=0.9)
    now = ClassDistribution(model="m", labels={"a": 160, "b": 40}, confidence=0.7)
    mix, confidence = drift(now, then, "the test split")
    assert "moved by 30%" in mix and "is 70%, and was 90% in the test split" in confidence
    assert len(drift(now, replace(then, model="another"), "the last run")) == 1
