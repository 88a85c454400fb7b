"""With `append`, one output keeps every row ever scored, and has each image once.

`counts` gives the files scored, reused, ignored and failed.
"""

import hashlib
import random
import shutil
import tarfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.prediction.output import TakenOverError
from pixkiln.tasks.prediction.parts import read_predictions
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.storage.store import LocalStore
from tests.support.images import picture, write
from tests.support.models import make_model
from tests.support.predictions import counts, predict, predict_and_report, rows_in

FORMATS = ["rows.csv", "rows.jsonl", "rows.parquet", "rows"]

pytestmark = pytest.mark.usefixtures("shared_home")


@pytest.fixture(scope="module")
def model(tmp_path_factory, shared_home):
    folder = make_model(tmp_path_factory.mktemp("models") / "model", classes=("=a", "b,\n", "é"))
    return replace(resolve_model(str(folder)), name="m", version="1", key="1")


@pytest.fixture
def inbox(tmp_path):
    return tmp_path / "inbox"


def refill(inbox, night, count=3):
    """Each night's photos have the same names. Returns their paths and hashes."""
    shutil.rmtree(inbox, ignore_errors=True)
    inbox.mkdir()
    photos = {f"IMG_{number:02}.png": picture(100 * night + number) for number in range(count)}
    write(inbox, photos)
    return [(str(inbox / name), hashlib.sha256(each).hexdigest()) for name, each in photos.items()]


def images_in(output):
    return [(row["path"], row["sha256"] or None) for row in rows_in(output)]


def sidecar_of(output):
    return output / "_pixkiln" if output.is_dir() else Path(f"{output}.pixkiln")


def append(model, images, output, **options):
    return predict(model, images, output, append=True, **options)


@pytest.mark.parametrize("name", FORMATS)
def test_refills_empty_nights_and_new_champions_keep_every_row(model, inbox, tmp_path, name):
    output = tmp_path / name
    expected, rows = [], []
    for night, count in enumerate([0, 3, 0, 2, 3]):
        expected += refill(inbox, night, count)
        write(inbox, {".keep": b"", "README": b"Put photos here."})
        champion = replace(model, version=str(night), key=str(night))
        report = predict_and_report(champion, inbox, output, append=True)
        assert counts(report.result) == (count, 0, 2, 0)
        assert report.result.versions == ({str(night): count} if count else {})
        assert sum(each.count for each in list(report.distributions.values())[:1]) == count
        assert images_in(output) == expected and rows_in(output)[: len(rows)] == rows
        rows = rows_in(output)
        assert counts(append(champion, inbox, output)) == (0, count, 2, 0)

    assert "".join(row["model_version"] for row in rows) == "11133444"
    assert all(row["scored_at"] for row in rows)
    assert {row.label for row in read_predictions(str(output))} <= {"=a", "b,\n", "é"}
    assert [(row.path, row.sha256) for row in read_predictions(str(output))] == expected
    assert not list(sidecar_of(output).glob("[cd]*"))  # Nothing was changed or dropped.


def test_an_image_that_is_touched_or_comes_back_gets_no_second_row(model, inbox, tmp_path):
    output = tmp_path / "rows.csv"
    expected = refill(inbox, 0)
    append(model, inbox, output)
    expected += refill(inbox, 1)
    append(model, inbox, output)
    refill(inbox, 0)
    assert counts(append(model, inbox, output)) == (0, 3, 0, 0)

    (inbox / "IMG_00.png").rename(inbox / "renamed.png")
    assert counts(append(model, inbox, output)) == (1, 2, 0, 0)
    assert images_in(output) == [*expected, (str(inbox / "renamed.png"), expected[0][1])]


@pytest.mark.parametrize("name", ["rows.csv", "rows"])
def test_a_night_reads_no_old_row_and_no_old_image(model, inbox, tmp_path, monkeypatch, name):
    refill(inbox, 0)
    append(model, inbox, tmp_path / name)
    opened = set()
    for method in ("read_file", "open_file"):

        def spy(store, file, *arguments, original=getattr(LocalStore, method)):  # noqa: B008
            opened.add(Path(file.location).name)
            return original(store, file, *arguments)

        monkeypatch.setattr(LocalStore, method, spy)
    append(model, write(inbox, {"new.png": picture(9)}), tmp_path / name)
    assert opened == {"new.png", "000001.parquet"}


def test_rescoring_adds_one_row_for_each_version(model, inbox, tmp_path):
    output = tmp_path / "rows.csv"
    images = refill(inbox, 0)
    append(model, inbox, output)
    newer = replace(model, version="2", key="2")
    runs = [(newer, False), (newer, True), (newer, True), (model, True), (newer, False)]
    scored = [append(each, inbox, output, rescore=rescore).scored for each, rescore in runs]
    assert scored == [0, 3, 0, 0, 0]
    assert images_in(output) == images * 2


def test_a_failed_file_has_one_error_row_however_often_it_is_tried(
    model, inbox, tmp_path, monkeypatch
):
    output = tmp_path / "rows.csv"
    write(inbox, {"broken.png": b"x", "large.png": picture(0)})
    with monkeypatch.context() as patch:
        patch.setenv("PIXKILN_MAX_PIXELS", "4")
        assert counts(append(model, inbox, output)) == (0, 0, 0, 2)
        assert counts(append(model, inbox, output)) == (0, 1, 0, 1)
    assert counts(append(model, inbox, output)) == (1, 1, 0, 0)
    assert [row["status"] for row in rows_in(output)] == ["error", "error", "ok"]


def test_a_glob_may_match_nothing_but_a_folder_must_exist(model, inbox, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        append(model, inbox, tmp_path / "rows.csv")
    inbox.mkdir()
    assert append(model, inbox / "*.png", tmp_path / "rows.csv").listed == 0


@pytest.mark.parametrize("lost", ["nothing", "index.json", "history"])
def test_a_run_without_append_leaves_a_history_alone(model, inbox, tmp_path, lost):
    output = tmp_path / "rows.csv"
    expected = refill(inbox, 0)
    append(model, inbox, output)
    with suppress(FileNotFoundError):
        (sidecar_of(output) / lost).rename(tmp_path / "lost")
    expected += refill(inbox, 1)
    with pytest.raises(InputError, match="Turn on append"):
        predict(model, inbox, output)
    append(model, inbox, output)
    assert images_in(output) == expected


@pytest.mark.parametrize("has_parts", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_an_ordinary_output_gets_its_dropped_rows_back(model, inbox, tmp_path, name, has_parts):
    output = tmp_path / name
    expected, rows = [], []
    for night in range(2):
        expected += refill(inbox, night)
        predict(model, inbox, output)
        rows += rows_in(output)
    if not has_parts:
        shutil.rmtree(sidecar_of(output) / "parts")
    assert counts(append(model, inbox, output)) == (0, 3, 0, 0)
    expected += refill(inbox, 2)
    append(model, inbox, output)
    assert images_in(output) == expected and rows_in(output)[:6] == rows


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_the_rows_of_a_released_output_stay(model, inbox, tmp_path, release):
    with tarfile.open(Path(__file__).parents[1] / f"stored/{release}/formats.tar.xz") as archive:
        members = [member for member in archive if "predictions/" in member.name]
        archive.extractall(tmp_path, members, filter="data")
    output = tmp_path / "predictions/rows.csv"
    released = rows_in(output)
    new_images = refill(inbox, 0)
    append(model, inbox, output)
    rows = rows_in(output)
    assert [{name: row[name] for name in released[0]} for row in rows[:-3]] == released
    assert images_in(output)[-3:] == new_images


@pytest.mark.parametrize("name", ["rows.csv", "rows"])
def test_no_single_lost_or_damaged_file_costs_a_row(model, inbox, tmp_path, name):
    output = tmp_path / "out" / name
    expected = []
    for night in range(2):
        expected += refill(inbox, night, 2)
        append(model, inbox, output)
    files = [path for path in output.parent.rglob("*.*") if "to-label" not in str(path)]
    files = [path for path in files if path.is_file()]
    assert len(files) >= 5
    for night, path in enumerate(files * 2, 2):
        if not path.exists():  # Rebuilding the history has merged it.
            continue
        if night < len(files) + 2:
            path.unlink()
        elif path.parent.name != "history" or path.suffix != ".parquet":
            path.write_bytes(path.read_bytes()[:-20])
        expected += refill(inbox, night, 1)
        append(model, inbox, output)
        assert sorted(images_in(output)) == sorted(expected), path


@pytest.mark.parametrize("name", ["rows.csv", "rows"])
def test_an_output_is_copied_only_if_it_was_really_edited(model, inbox, tmp_path, name):
    output = tmp_path / name
    expected = refill(inbox, 0)
    append(model, inbox, output)
    table = output if output.suffix else output / "part-00000.parquet"
    for night, edit in enumerate([b"", b"My notes"], 1):
        content = table.read_bytes() + edit
        table.write_bytes(content)
        expected += refill(inbox, night)
        append(model, inbox, output)
        copies = [path.read_bytes() for path in sidecar_of(output).glob("changed-*")]
        assert images_in(output) == expected and copies == ([content] if edit else [])


def test_an_edited_output_is_never_rebuilt_from_a_damaged_history(model, inbox, tmp_path):
    output = tmp_path / "rows.csv"
    expected = refill(inbox, 0)
    append(model, inbox, output)
    (sidecar_of(output) / "history/000000.parquet").write_bytes(b"")
    output.write_bytes(b"\xef\xbb\xbf" + output.read_bytes())  # As Excel saves it.
    edited = output.read_bytes()
    with pytest.raises(PixkilnError, match=r"or delete .*history"):
        append(model, inbox, output)
    assert output.read_bytes() == edited

    shutil.rmtree(sidecar_of(output) / "history")
    append(model, inbox, output)
    assert images_in(output) == expected


def test_an_output_is_read_as_a_spreadsheet_saves_it_but_not_with_other_rows(tmp_path):
    text = "\ufeffPath;Label;Confidence;model_version;status\r\n/a.png;'=a;0,5;1;ok\r\n;;;;\r\n"
    (row,) = read_predictions(str(write(tmp_path, {"a.csv": text.encode()}) / "a.csv"))
    assert (row.path, row.label, row.confidence, row.labels) == ("/a.png", "=a", 0.5, '["=a"]')
    write(tmp_path, {"a.csv": f"{text}Total;;0,5;;\r\n".encode()})
    with pytest.raises(InputError, match="rows that predict wrote"):
        list(read_predictions(str(tmp_path / "a.csv")))


class Killed(BaseException):
    pass


@pytest.mark.full
@pytest.mark.parametrize("name", FORMATS)
def test_a_kill_at_any_write_loses_and_doubles_nothing(model, inbox, tmp_path, monkeypatch, name):
    """Each night, runs are killed at ever later writes. A killed extension leaves half a row."""
    output = tmp_path / name
    chance = random.Random(name)
    writes_left = -1

    def dying(original):
        def method(store, location, *arguments):
            nonlocal writes_left
            writes_left -= 1
            if writes_left:
                return original(store, location, *arguments)
            if original.__name__ == "extend":
                with Path(location).open("ab") as file:
                    file.write(arguments[0].read()[: chance.randrange(400)])
            raise Killed

        return method

    expected = refill(inbox, 0, 2)
    predict(model, inbox, output)  # The first kills hit the start of the history.
    for method in ("writing", "extend", "remove"):
        monkeypatch.setattr(LocalStore, method, dying(getattr(LocalStore, method)))
    for night in range(1, 19):
        expected += refill(inbox, night, 1)
        for writes_left in (night, chance.randrange(1, 12), -1):  # noqa: B007
            with suppress(Killed):
                append(model, inbox, output)
        assert images_in(output) == expected, night


def test_rows_of_a_killed_run_are_kept_even_if_their_images_are_gone(model, inbox, tmp_path):
    def kill(_):
        raise Killed

    expected = refill(inbox, 0)
    with pytest.raises(Killed):
        append(model, inbox, tmp_path / "rows.csv", on_part=kill)
    refill(inbox, 1, 0)
    append(model, inbox, tmp_path / "rows.csv")
    assert images_in(tmp_path / "rows.csv") == expected


def test_two_runs_that_share_no_lock_add_each_image_once(model, inbox, tmp_path, monkeypatch):
    """As in S3. The second run starts at the last moment: when the first is adding its batch."""
    output = tmp_path / "rows.csv"
    expected = refill(inbox, 0)

    def after_another_run(*arguments):
        monkeypatch.undo()
        append(model, inbox, output)
        return LocalStore.upload_new(*arguments)

    monkeypatch.setattr(LocalStore, "upload_new", after_another_run)
    with pytest.raises(TakenOverError):
        append(model, inbox, output)
    assert counts(append(model, inbox, output)) == (0, 3, 0, 0)
    assert images_in(output) == expected
