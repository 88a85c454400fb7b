"""No command replaces a file that pixkiln did not write, or one that was edited since."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data import prepared
from pixkiln.tasks.evaluation import exporting
from pixkiln.tasks.reports.pages import as_html
from pixkiln.tasks.steps import reporting
from pixkiln.tasks.storage import outputs
from tests.support.commands import run_command
from tests.support.data import look
from tests.support.images import colours, write
from tests.support.models import make_model
from tests.support.site import DEAD_ADDRESS

TRAIN_FILES = ["model/model.json", "manifest.csv", "result.json", "report.html"]


@pytest.fixture(autouse=True)
def working_folder(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "data", colours(each=3))


@pytest.fixture
def finish_training(tmp_path):
    """Fills the folder `out`, as the last step of a train run does."""

    def finish(name):
        model = make_model(tmp_path / "trained", classes=(name, "other"))
        data = prepared.build_dataset(look(write(tmp_path / name, colours([name], each=3))))
        result = reporting.TrainResult(name=name, reason="")
        report = tmp_path / "page.html"
        report.write_text(as_html(name, []))
        scores = SimpleNamespace(per_class={})
        reporting._write_output(tmp_path / "out", model, data, result, scores, report)

    return finish


def refusal_of_train(dataset, output):
    arguments = "train", "--dataset", dataset, "--output", output
    unreachable = {"PREFECT_API_URL": f"{DEAD_ADDRESS}/api", "MLFLOW_TRACKING_URI": "./mlruns"}
    return run_command(*arguments, status=2, **unreachable).stderr


def passes_the_check(output):
    """The check that follows the output's is that of the registry."""
    return "MLFLOW_TRACKING_URI" in refusal_of_train("data", output)


def edit(path):
    path.write_bytes(path.read_bytes() + b"\n")
    return path.read_bytes()


def visible_names(folder):
    return sorted(path.name for path in Path(folder).glob("[!.]*"))


@pytest.mark.parametrize("name", TRAIN_FILES)
def test_train_refuses_a_file_of_the_users_before_any_work(name):
    write(Path("out"), {name: b"mine"})
    assert "that pixkiln wrote" in refusal_of_train("data", "out")


@pytest.mark.parametrize("has_digest", [True, False])
def test_train_refuses_to_replace_the_labels_that_it_trains_on(has_digest):
    run_command("inspect", "data", "--manifest", "data/manifest.csv")
    edit(Path("data/manifest.csv"))
    if not has_digest:
        shutil.rmtree("data/.pixkiln-outputs")
    assert "choose another output" in refusal_of_train("data/manifest.csv", "data")


def test_a_second_run_replaces_the_first_even_after_its_folder_has_moved(finish_training):
    finish_training("first")
    finish_training("second")
    assert visible_names("out") == ["manifest.csv", "model", "report.html", "result.json"]
    assert all("second" in Path("out", name).read_text() for name in TRAIN_FILES)
    Path("out").rename("moved")
    assert passes_the_check("moved")


@pytest.mark.parametrize("name", TRAIN_FILES)
def test_an_edit_during_training_loses_neither_the_edit_nor_the_new_output(finish_training, name):
    finish_training("first")
    edited = edit(Path("out", name))
    finish_training("second")
    assert Path("out", name).read_bytes() == edited
    (new,) = Path("out").glob("*.new-1*")
    assert "second" in (new / "model.json" if new.is_dir() else new).read_text()
    assert "was changed after pixkiln wrote it" in refusal_of_train("data", "out")


def test_outputs_without_digests_are_refused_until_they_are_moved(finish_training):
    """Release 0.1 wrote the same files, and no digests."""
    finish_training("first")
    shutil.rmtree("out/.pixkiln-outputs")
    assert "Move it, or choose another output" in refusal_of_train("data", "out")
    finish_training("second")
    assert all("first" in Path("out", name).read_text() for name in TRAIN_FILES)
    Path("out").rename("kept")
    assert passes_the_check("out")


def test_evaluate_does_not_replace_the_report_of_a_train_run(finish_training):
    finish_training("first")
    with pytest.raises(InputError, match="is a train run's output"):
        outputs.check_evaluate_output(Path("out"))


def test_inspect_replaces_its_manifest_until_that_is_edited():
    command = "inspect", "data", "--manifest", "out/files.csv"
    run_command(*command)
    run_command(*command, "--exclude", "0.png")
    assert visible_names("out") == ["files.csv"]
    edited = edit(Path("out/files.csv"))
    assert "was changed" in run_command(*command, status=2).stderr
    assert Path("out/files.csv").read_bytes() == edited


@pytest.mark.parametrize("good_writes", [1, 2], ids=["before the rename", "after it"])
def test_a_crash_while_an_output_is_replaced_does_not_make_it_seem_edited(monkeypatch, good_writes):
    command = "inspect", "data", "--manifest", "files.csv"
    run_command(*command)
    writes = [outputs.atomic_file] * good_writes

    def write_or_crash(path):
        if not writes:
            raise InputError("crashed")
        return writes.pop()(path)

    with monkeypatch.context() as patch:
        patch.setattr(outputs, "atomic_file", write_or_crash)
        assert "crashed" in run_command(*command, "--exclude", "0.png", status=2).stderr
    run_command(*command)


@pytest.mark.parametrize("name", ["mine.onnx", "mine.pt2", "mine/weights.pt"])
def test_export_refuses_a_model_from_another_tool(name):
    write(Path(), {name: b"mine"})
    refused = run_command("export", "--model", "./m", "--output", Path(name).parts[0], status=2)
    assert "that pixkiln wrote" in refused.stderr


@pytest.mark.parametrize(
    "name",
    ["copy", *(pytest.param(f"a.{kind}", marks=pytest.mark.full) for kind in ("onnx", "pt2"))],
)
def test_export_replaces_its_own_copy_but_none_without_a_digest(name):
    command = "export", "--model", "./m", "--output", f"out/{name}"
    for label in ("first", "second"):
        make_model(Path("m"), classes=(label, "other"))
        run_command(*command)
    shutil.rmtree("out/.pixkiln-outputs")
    assert "that pixkiln wrote" in run_command(*command, status=2).stderr
    assert visible_names("out") == [name]


def test_an_output_is_written_where_another_user_owns_the_digests(tmp_path, monkeypatch):
    def atomic_file(path):
        if path.suffix == ".sha256":
            raise PermissionError
        return real_atomic_file(path)

    real_atomic_file = outputs.atomic_file
    monkeypatch.setattr(outputs, "atomic_file", atomic_file)
    with outputs.writing_output(tmp_path / "a.txt") as draft:
        draft.path.write_text("done")
    assert (tmp_path / "a.txt").read_text() == "done"


def test_a_model_is_not_exported_into_its_own_folder(tmp_path):
    model = make_model(tmp_path / "model")
    with pytest.raises(InputError, match="inside the model's own folder"):
        exporting.export(model, "folder", model / "copy")
