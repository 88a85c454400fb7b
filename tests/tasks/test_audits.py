"""Samples of prediction outputs, and the live accuracy that their labels give."""

import hashlib
import json
import shutil
import uuid
from pathlib import Path

import pytest

from pixkiln.tasks.labels.audit import latest_audit
from pixkiln.tasks.orchestration.status import read_registered, read_status
from pixkiln.tasks.prediction.output import Output
from pixkiln.tasks.prediction.parts import write_rows
from pixkiln.tasks.prediction.rows import Row
from tests.support.commands import command_json, run_command
from tests.support.images import picture, write
from tests.support.labels import add, make_champion, write_table
from tests.support.predictions import rows_in

pytestmark = pytest.mark.usefixtures("shared_home")


@pytest.fixture
def champion():
    return make_champion(uuid.uuid4().hex)


def scored(inbox, numbers, *, seed=0, version="1", day="2027-01-01"):
    """Fill the inbox. The model says red, and accepts those with an even number."""
    rows = []
    for number in numbers:
        content = picture(seed + number)
        write(inbox, {f"{number}.png": content})
        prediction = (str(inbox / f"{number}.png"), "red", 0.9, "[]", version, "ok", None)
        row = Row(*prediction, "", "", "", "review" if number % 2 else "accept", '["red"]')
        sha256 = hashlib.sha256(content).hexdigest()
        rows.append(row._replace(sha256=sha256, scored_at=f"{day}T01:00:00+00:00"))
    return rows


def sample(champion, folder, rows, *flags, output="rows.csv"):
    write_rows(Output(f"{folder}/{output}"), iter(rows))
    table = folder / f"{uuid.uuid4().hex}.csv"
    command_json("labels", "sample", champion.name, folder / output, "--output", table, *flags)
    return table


def number_of(row):
    return int(Path(row["path"]).stem)


def answer(champion, table, label_of, columns=None):
    rows = [row | {"label": label_of(row)} for row in rows_in(table)]
    write_table(table, [{key: row[key] for key in columns or row} for row in rows])
    add(champion.name, table)
    return latest_audit(champion)


@pytest.mark.parametrize(
    ("output", "columns"), [("rows.csv", None), ("rows.jsonl", ("path", "label")), ("rows/", None)]
)
def test_a_blind_sample_gives_the_accuracy_after_its_images_are_gone(
    champion, tmp_path, output, columns
):
    table = sample(champion, tmp_path, scored(tmp_path / "inbox", range(20)), output=output)
    assert not {"red", "accept", "0.9"} & {cell for row in rows_in(table) for cell in row.values()}
    assert all(Path(row["copy"]).read_bytes() == picture(number_of(row)) for row in rows_in(table))
    assert latest_audit(champion) is None
    for folder in (tmp_path / "inbox", *tmp_path.glob(f"{table.stem}-*")):
        shutil.rmtree(folder)

    audit = answer(champion, table, lambda row: "blue" if number_of(row) < 8 else "red", columns)
    assert (audit.overall.accuracy, audit.overall.count, audit.accepted.count) == (0.6, 20, 10)
    assert (audit.overall.low, audit.overall.high) == pytest.approx((0.3866, 0.7812), abs=1e-4)
    (status,) = read_status(champion.name, read_registered(), has_prefect=False).models
    assert audit.summary.endswith(
        "60.0% (38.7 to 78.1) of 20 images, and on 60.0% (31.3 to 83.2) of 10 accepted ones."
    )
    (problem,) = status.problems
    assert status.audited_accuracy == 0.6 and "refutes version 1's promise of 95%" in problem


def test_images_that_were_passed_over_neither_flatter_nor_refute(champion, tmp_path):
    table = sample(champion, tmp_path, scored(tmp_path / "inbox", range(20)))
    rows = rows_in(table)
    audit = answer(champion, table, lambda row: "red" if row in rows[:5] else "")
    assert (audit.overall.accuracy, audit.overall.count) == (1, 5)
    later = [row["path"] for row in rows[15:]]
    audit = answer(champion, table, lambda row: "red" if row["path"] in later else row["label"])
    assert (audit.overall.accuracy, audit.overall.passed_over) == (0.5, 10)
    assert audit.overall.high == pytest.approx(1) and audit.problem is None


def test_corrections_answer_no_audit_and_an_audit_is_of_one_version(champion, tmp_path):
    rows = scored(tmp_path / "inbox", range(10))
    table = sample(champion, tmp_path, rows)
    add(champion.name, write_table(tmp_path / "mistakes.csv", [(rows[0].path, "blue")]))
    guesses = [{"path": r.path, "label": "red", "guess": "red", "confidence": 1} for r in rows]
    add(champion.name, write_table(tmp_path / "to-label.csv", guesses))
    assert latest_audit(champion) is None

    assert answer(champion, table, lambda _: "red").overall.count == 10
    assert add(champion.name, table)["batch"] is None
    assert latest_audit(make_champion(champion.name)) is None
    command_json("labels", "undo", champion.name, rows_in(table)[0]["audit"])
    assert latest_audit(champion) is None


def test_an_appended_output_gives_each_present_image_once_with_its_last_row(champion, tmp_path):
    inbox = tmp_path / "inbox"
    replaced = scored(inbox, range(10), seed=100)
    rows = scored(inbox, range(10))
    newest = make_champion(champion.name)
    rescored = scored(inbox, range(4), version="2", day="2027-01-02")
    table = sample(champion, tmp_path, replaced + rows + rescored)
    assert sorted(row["sha256"] for row in rows_in(table)) == sorted(row.sha256 for row in rows)
    assert answer(newest, table, lambda _: "red").overall.count == 4
    recent = sample(champion, tmp_path, rows + rescored, "--since", "2027-01-02")
    assert sorted(map(number_of, rows_in(recent))) == [0, 1, 2, 3]

    shutil.rmtree(inbox)
    command = ("labels", "sample", champion.name, tmp_path / "rows.csv", "--output")
    assert "has been deleted" in run_command(*command, tmp_path / "new.csv", status=2).stderr
    assert "was changed" in run_command(*command, table, status=2).stderr


def test_the_sample_comes_from_the_whole_output_of_that_model(champion, tmp_path):
    rows = scored(tmp_path / "inbox", range(100))
    numbers = [number_of(row) for row in rows_in(sample(champion, tmp_path, rows, "--size", 40))]
    # A fair draw fails this less than once in a billion times.
    assert len(set(numbers)) == 40 and 4 < sum(number < 50 for number in numbers) < 36

    index = {"format_version": 3, "run": "a", "pins": {"a": "models:/other/1"}}
    write(tmp_path, {"rows.csv.pixkiln/index.json": json.dumps(index).encode()})
    command = ("labels", "sample", champion.name, tmp_path / "rows.csv")
    assert (
        "models:/other/1" in run_command(*command, "--output", tmp_path / "a.csv", status=2).stderr
    )
