"""Labels that are spellings of one class."""

import pytest

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.data.manifest import used
from pixkiln.tasks.planning.request import check_request
from pixkiln.tasks.planning.resuming import classes_for_run
from tests.support.commands import command_json, run_command
from tests.support.data import look
from tests.support.images import picture, write
from tests.support.label_formats import lines
from tests.support.labels import make_champion

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def table(tmp_path):
    def write_table(cells):
        files = {f"{number}.png": picture(number) for number in range(len(cells))}
        rows = ([name, f'"{cell}"'] for name, cell in zip(files, cells, strict=True))
        return write(tmp_path, files | {"a.csv": lines(["path", "label"], *rows)}) / "a.csv"

    return write_table


def read(dataset, known=(), **flags):
    scan = look(dataset, scan_options={"known_classes": known}, **flags)
    return [entry.label for entry in used(scan.entries)]


@pytest.mark.parametrize(
    ("cells", "name"),
    [
        (["Cat", "cat", "CAT", "cat"], "cat"),
        (["red\u00a0fox", "red\u00a0fox", "red  fox", "Red\nfox", "red fox\u200b"], "red fox"),
        (["01", "1.0", "1"], "1"),
        (["OK", "ok", "OK"], "OK"),
        (["rust\a", "rust\a", "rust"], "rust"),
    ],
)
def test_plain_spellings_become_one_class(table, cells, name):
    assert read(table([*cells, "10"])) == [name] * len(cells) + ["10"]


@pytest.mark.parametrize("cells", [["A", "a"], ["1.1", "1.10"], ["1", "1.000"], ["CO", "Co"]])
def test_a_doubtful_pair_is_a_question_and_both_answers_work(table, cells):
    path = table(cells)
    assert f"{cells[0]!r} and {cells[1]!r}" in run_command("inspect", path, status=2).stderr
    assert command_json("inspect", path, "--merge-labels")["classes"] == cells[:1]
    assert sorted(command_json("inspect", path, "--no-merge-labels")["classes"]) == cells
    assert read(path, exclude="1.png") == cells[:1]


def test_a_control_character_is_refused_and_never_printed(table):
    with pytest.raises(InputError, match=r"'a\\x1b\[2J' has a control character"):
        look(table(["a\x1b[2J", "b"]))


def test_two_spellings_in_one_cell_do_not_make_a_dataset_multi_label(table):
    assert read(table(["cat|Cat", "cat", "dog"])) == ["cat", "cat", "dog"]


def test_a_model_keeps_its_classes_until_they_are_merged_on_purpose(table):
    path = table(["cat", "cat", "Cat", "CAT", "A", "a"])
    assert read(path, ["Cat", "A", "a"]) == ["Cat"] * 4 + ["A", "a"]
    both = ["Cat", "cat", "A", "a"]
    assert read(path, both) == ["cat", "cat", "Cat", "cat", "A", "a"]
    assert read(path, both, merge_labels=True) == ["cat"] * 4 + ["A"] * 2
    assert "give --merge-labels" in look(path, 16, {"known_classes": both}).findings.warnings[0]


@pytest.mark.full
def test_a_retraining_keeps_the_classes_of_the_champion(table):
    path = table(["cat", "cat", "Cat", "dog"])
    request = check_request(TrainParameters(dataset=str(path), name="pets"))
    assert read(path, classes_for_run(request)) == ["cat", "cat", "cat", "dog"]
    make_champion("pets", classes=("Cat", "cat", "Dog"))
    assert read(path, classes_for_run(request)) == ["cat", "cat", "Cat", "Dog"]
