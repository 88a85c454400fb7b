"""A home that a release has backed up, and the files beside it, work as they did.

tests/support/home_samples.py says how the samples were made.
"""

import hashlib
import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from prefect.flows import load_flow_from_entrypoint

from pixkiln.deployments.backup import archive
from pixkiln.deployments.models_file import ModelsFile
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.analysis_parameters import ReproduceParameters
from pixkiln.tasks.data import manifest
from pixkiln.tasks.jobs import jobs
from pixkiln.tasks.labels.audit import latest_audit
from pixkiln.tasks.labels.store import LabelStore
from pixkiln.tasks.orchestration.last_prediction import LastPrediction
from pixkiln.tasks.planning.reproduction import Original
from pixkiln.tasks.prediction.drift import read_test_distribution
from pixkiln.tasks.registry import connection
from pixkiln.tasks.registry.address import local_uri
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.training_record import read_training_record
from pixkiln.tasks.runtime.home import home, prefect_database
from pixkiln.tasks.storage.outputs import check_train_output
from pixkiln.tasks.storage.store import read_file
from tests.support.commands import command_json, run_command
from tests.support.data import look
from tests.support.home_samples import ROOT
from tests.support.images import picture, write
from tests.support.predictions import counts, predict, rows_in, without_onnx

# The oldest MLflow that the quick tests must pass with cannot open a newer one's database.
pytestmark = pytest.mark.full
HOMES = sorted(Path(__file__).parent.glob("stored/*/home.tar.xz"))
assert HOMES


@pytest.fixture(scope="module", params=HOMES, ids=lambda path: path.parent.name)
def sample(request, tmp_path_factory):
    """The unpacked sample. Its backup is restored as this process's home."""
    folder = tmp_path_factory.mktemp("sample")
    with tarfile.open(request.param) as packed:
        packed.extractall(folder, filter="data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIXKILN_HOME", str(folder / "home"))
        run_command("restore", folder / "backup.tar")
        try:
            connection.client()
        except PixkilnError as error:  # MLflow has changed its tables since.
            from mlflow.db import upgrade  # Slow to import.

            assert "mlflow db upgrade" in str(error)
            upgrade([local_uri()], standalone_mode=False)
        yield folder


def expected(sample, key):
    return json.loads((sample / "expected.json").read_text())[key]


def contains(found, recorded):
    """A later release may add keys."""
    return len(found) == len(recorded) > 0 and all(
        old.items() <= new.items() for new, old in zip(found, recorded, strict=True)
    )


def test_the_registry_keeps_its_history_and_the_waiting_version_can_be_approved(sample):
    listed = command_json("models", "paints")
    for key in ("versions", "history"):
        assert contains(listed[key], expected(sample, "models")[key])
    assert [change["kind"] for change in listed["history"]] == ["gate", "approval", "rollback"]

    assert command_json("promote", "paints", "pending")["version"] == 3
    assert command_json("rollback", "paints")["version"] == 1


def test_a_version_predicts_as_it_did_and_keeps_its_records(sample):
    with without_onnx():
        rows = command_json("predict", sample / "work/inbox", "--model", "paints/1")["predictions"]
    for row, old in zip(rows, expected(sample, "predictions"), strict=True):
        assert (row["label"], row["decision"]) == (old["label"], old["decision"])
        assert row["confidence"] == pytest.approx(old["confidence"], abs=1e-4)

    registry = Registry()
    record = read_training_record(registry, registry.require("paints", 3))
    assert record.origin.sources == [str(ROOT / "work/paints")]
    assert (len(record.origin.corrected), record.job.processes) == (4, 1)
    assert Original(ReproduceParameters(model="paints/3")).version.number == 3
    assert read_test_distribution(resolve_model("paints/1").folder, "").count == 9
    assert [job.record.state for job in jobs.all_jobs()] == ["done"] * 3
    check_train_output(sample / "work/run")


def test_the_label_store_keeps_its_batches_its_images_and_its_audit(sample):
    listed = command_json("labels", "list", "paints")
    for key in ("labels", "batches"):
        assert contains(listed[key], expected(sample, "labels")[key])
    assert {label["state"] for label in listed["labels"]} == {"current", "replaced", "withdrawn"}

    store = LabelStore("paints")
    copies = store.files(store.read().images.keys()).values()
    hashes = {hashlib.sha256(read_file(copy)).hexdigest() for copy in copies}
    assert hashes == {label["sha256"] for label in listed["labels"]}
    audit = latest_audit(Registry().require("paints", 1))
    assert (audit.overall.right, audit.overall.count) == (4, 4)


def test_a_roboflow_photo_keeps_its_split_when_it_gains_a_variant(sample):
    dataset, registry = sample / "work/paints", Registry()
    then = manifest.used(registry.manifest(registry.require("paints", 1)))
    for seed, entry in enumerate(then, 1000):
        write(dataset, {entry.file.name.replace(".rf.a1", ".rf.b2"): picture(seed, entry.label)})
    splits = {entry.digest: entry.split for entry in look(dataset).entries}
    assert len(splits) == 160
    assert [splits[entry.digest] for entry in then] == [entry.split for entry in then]


def test_an_output_keeps_its_rows_with_and_without_append(sample):
    work, model = sample / "work", resolve_model("paints/1")

    def appended():
        return [row for part in sorted(work.glob("appended/*.parquet")) for row in rows_in(part)]

    def results(rows):
        return [(row["sha256"], row["confidence"], row["scored_at"]) for row in rows]

    old_rows = appended()
    inbox = write(sample / "inbox", {"new.png": picture(0)})
    assert counts(predict(model, inbox, f"{work}/appended/", append=True)) == (1, 0, 0, 0)
    assert len(old_rows) == 8 and contains(appended()[:-1], old_rows)

    old_rows = rows_in(work / "rows.csv")  # Their files are at another path now.
    assert counts(predict(model, work / "inbox", work / "rows.csv")) == (0, 4, 0, 0)
    assert results(rows_in(work / "rows.csv")) == results(old_rows)


def test_models_toml_describes_the_stored_deployments_whose_flows_take_their_values(sample):
    with closing(sqlite3.connect(prefect_database())) as database:
        stored = database.execute(
            "SELECT entrypoint, d.parameters, schedule FROM deployment d JOIN deployment_schedule "
            "ON d.id = deployment_id WHERE name = 'paints' ORDER BY entrypoint DESC"
        ).fetchall()
        ((last_prediction,),) = database.execute("SELECT value FROM variable")
    file = ModelsFile(sample / "work/models.toml")
    assert (file.source, file.deployments[0].keys.retrain_after_labels) == ("project vision", 500)
    for wanted, (entry_point, parameters, schedule) in zip(file.deployments, stored, strict=True):
        parameters = json.loads(parameters.replace(str(ROOT), str(sample)))
        assert wanted.parameters == parameters
        assert wanted.keys.schedule == json.loads(schedule)["cron"]
        flow = load_flow_from_entrypoint(entry_point, use_placeholder_flow=False)
        assert flow.validate_parameters(parameters).items() >= parameters.items()
    assert LastPrediction.model_validate_json(last_prediction).scored == 4


def read_backup(sample):
    with (sample / "backup.tar").open("rb") as file:
        archive.read_header(file)


def read_record(_):
    read_training_record(Registry(), Registry().require("paints", 1))


READERS = {
    "deployments.backup.archive": read_backup,
    "deployments.models_file": lambda sample: ModelsFile(sample / "work/models.toml"),
    "model_zoo.card": lambda _: resolve_model(str(next(home().glob("jobs/*/model")))),
    "tasks.data.manifest": lambda _: Registry().manifest(Registry().require("paints", 1)),
    "tasks.jobs.jobs": lambda _: jobs.read_job(next(home().glob("jobs/*")).name),
    "tasks.labels.store": lambda _: LabelStore("paints").read(),
    "tasks.prediction.output": lambda sample: predict(
        resolve_model("paints/1"), sample / "work/inbox", sample / "work/rows.csv"
    ),
    "tasks.registry.champions": lambda _: Registry().history("paints"),
    "tasks.registry.training_record": read_record,
}


@pytest.mark.parametrize("module", READERS)
def test_a_format_has_a_version_that_an_older_reader_refuses(sample, monkeypatch, module):
    monkeypatch.setattr(f"pixkiln.{module}.FORMAT_VERSION", 0)
    with pytest.raises(InputError, match="Upgrade pixkiln"):
        READERS[module](sample)
