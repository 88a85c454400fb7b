"""What was released keeps working.

No sample under tests/stored is ever changed, and no promise is removed from interface.txt.
"""

import json
import re
import tarfile
import tomllib
from collections import Counter
from pathlib import Path

import pandas
import pytest
from prefect.flows import load_flow_from_entrypoint

from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo.card import FORMAT_VERSION, read_card
from pixkiln.model_zoo.trainer import probe_job
from pixkiln.tasks import TrainParameters
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.data import manifest
from pixkiln.tasks.jobs import jobs
from pixkiln.tasks.planning.request import check_request
from pixkiln.tasks.planning.selection import read_selection, selection_in
from pixkiln.tasks.prediction.output import Output
from pixkiln.tasks.prediction.parts import list_parts, require_part
from pixkiln.tasks.registry import connection
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.storage.outputs import writing_output
from tests.support import interface, later_samples, model_samples
from tests.support.data import look
from tests.support.jobs import train_in_process
from tests.support.predictions import counts, predict, rows_in
from tests.support.servers import s3_server, upload

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("stored/*/formats.tar.xz"))
since_0_2 = pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.name)
since_0_3 = pytest.mark.parametrize("release", RELEASES[2:], ids=lambda path: path.name)
pytestmark = pytest.mark.usefixtures("home")

SITE_SETTINGS = """
[networks]
tiny = "tiny.py"

[recipes.quick]
base = "resnet"
network = "tiny"
epochs = 12
"""
SITE_NETWORK = "def build(classes, image_size): ...\n"
# Release 0.1 computed these digests, with SITE_SETTINGS and SITE_NETWORK.
RELEASED_DIGESTS = [
    ({}, "9b87109e4253b2c07422ea0b4cc034d246a80daadd89594c82bfd95dfb68a7ec"),
    # These do not affect the model, so the digest stays the same.
    (
        {
            "name": "tiles",
            "processes": 2,
            "checkpoint_seconds": 5,
            "max_skipped": 0.2,
            "min_new_images": 10,
        },
        "9b87109e4253b2c07422ea0b4cc034d246a80daadd89594c82bfd95dfb68a7ec",
    ),
    (
        {"epochs": 3, "lr": 0.01, "seed": 1, "augment": "strong"},
        "97a4f351d6600ff818747dd64f19cf68f33ff7fea8a1c224e3c0327943441874",
    ),
    (
        {"metric": "macro_f1", "min_gain": 0.01, "min_recall": 0.5},
        "7b4ccabb59bc5f57a39c34ba28b24998b2ac4c00a888c3d51972aea3fd2c946b",
    ),
    ({"recipe": "quick"}, "9a434bded9d91f4e06d5671c2f6018d322bf804887070418ac07f0049d0c6ca1"),
    ({"model": "tiny"}, "84500bf35b120a6e02f4a55210252153a0f60837df78e81092ab569dad63c842"),
]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def sample(release, tmp_path):
    """The files that tests/support/samples.py stored with a release, unpacked."""
    with tarfile.open(release / "formats.tar.xz") as archive:
        archive.extractall(tmp_path / "sample", filter="data")
    return tmp_path / "sample"


def read_files(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def intact_images(sample):
    files = read_files(sample / "images")
    del files["red/cut.png"]
    return list(files.values())


def released_predictions(sample):
    stored = json.loads((sample / "expected.json").read_text())["answers"]
    return [[label, pytest.approx(confidence, abs=1e-4)] for label, confidence in stored]


def predict_with(model_folder, images):
    predictions = Classifier.load(model_folder).predict(images)
    return [[prediction.label, prediction.confidence] for prediction in predictions]


def test_no_promise_is_broken_and_none_is_made_by_accident():
    current = set(interface.promises())
    pinned = interface.pinned()
    assert not pinned - current, "These were released, and must come back."
    assert not current - pinned, "If these are meant for ever: python -m tests.support.interface"


def test_the_releases_samples_are_there():
    """Without them, pytest would skip the tests that use them."""
    assert [release.name for release in RELEASES[:3]] == ["0.1", "0.2", "0.3"]


def test_each_stored_entry_point_still_loads_the_flow_of_its_deployment():
    """A Prefect server keeps the entry point that a release registered, and workers import it."""
    pattern = r"^deployment (\w+)/\w+ runs (\S+) on"
    deployments = re.findall(pattern, interface.FILE.read_text(), re.MULTILINE)
    assert ("sweep", "pixkiln.flows.sweep") in deployments
    for flow_name, entry_point in deployments:
        flow = load_flow_from_entrypoint(entry_point, use_placeholder_flow=False)
        assert flow.name == flow_name


def test_the_same_parameters_give_the_released_settings_digest(home, monkeypatch):
    """A scheduled run skips training only if its digest equals that of the newest version."""
    (home / "pixkiln.toml").write_text(SITE_SETTINGS)
    (home / "tiny.py").write_text(SITE_NETWORK)
    # The digest does not depend on the registry, and creating one takes seconds.
    monkeypatch.setattr(connection, "check_reachable", lambda: None)
    for values, digest in RELEASED_DIGESTS:
        params = TrainParameters(dataset="digits", skip_unchanged=True, **values)
        assert check_request(params).settings_digest == digest, values


def test_a_released_model_folder_predicts_as_it_did(sample):
    assert predict_with(sample / "model", intact_images(sample)) == released_predictions(sample)


@pytest.mark.full
def test_a_released_registered_model_predicts_and_serves_as_it_did(sample):
    from mlflow.pyfunc import load_model  # Slow to import.

    client = connection.client()
    experiment_id = client.create_experiment("a", (sample / "store").as_uri())
    run = client.create_run(experiment_id).info
    client.log_artifacts(run.run_id, str(sample / "registered"))
    client.create_registered_model("sample")
    tags = json.loads((sample / "expected.json").read_text())["tags"]
    client.create_model_version("sample", f"{run.artifact_uri}/model", run.run_id, tags)

    images = intact_images(sample)
    expected = released_predictions(sample)
    assert predict_with(resolve_model("sample/1").folder, images) == expected
    served = load_model(str(sample / "registered/model"))
    answers = served.predict(pandas.DataFrame({"image": images}))
    assert answers.iloc[:, :2].values.tolist() == expected


def test_a_released_job_resumes_from_its_checkpoint(sample, home):
    (home / "jobs").symlink_to(sample)
    job = jobs.read_job("job")
    assert job.record.state == "stopped"
    assert train_in_process(job.folder)["resumed_from_step"] > 0

    image = sample / "images/red/0.png"
    (resumed,) = Classifier.load(job.folder / "model").predict(image)
    (released,) = Classifier.load(sample / "model").predict(image)
    assert resumed.label == released.label
    assert resumed.confidence == pytest.approx(released.confidence, abs=0.01)


@pytest.mark.full
def test_a_released_prediction_output_is_reused(sample, tmp_path, monkeypatch):
    released = read_files(sample / "predictions")
    with s3_server(tmp_path) as (address, client):
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        upload(client, read_files(sample / "images"), "new/")
        upload(client, released)
        model = resolve_model(str(sample / "model"))
        result = predict(model, "s3://photos/new", "s3://photos/rows.csv")
        rows = client.get_object(Bucket="photos", Key="rows.csv")["Body"].read()
        upload(client, {"z.png": intact_images(sample)[0]}, "new/")
        extended = predict(model, "s3://photos/new", "s3://photos/rows.csv")
        more_rows = client.get_object(Bucket="photos", Key="rows.csv")["Body"].read()
    assert counts(result) == (0, 6, 0, 1)
    assert rows == released["rows.csv"]
    assert counts(extended) == (1, 6, 0, 1)
    for old_line, line in zip(rows.splitlines(), more_rows.splitlines()[:-1], strict=True):
        assert (line + b",").startswith(old_line + b",")


@pytest.mark.parametrize("release", RELEASES[:2], ids=lambda path: path.name)
def test_the_rows_of_a_released_sidecar_get_the_new_columns(sample):
    output = Output(str(sample / "predictions/rows.csv"))
    rows = [row.record() for part in list_parts(output) for row in require_part(output, part)]
    released = rows_in(output.location)
    assert [row["path"] for row in rows] == [row["path"] for row in released]
    expected = [(None, [row["label"]] if row["label"] else None) for row in released]
    assert [(row["decision"], row["labels"]) for row in rows] == expected


def test_images_keep_the_digests_and_splits_of_a_released_manifest(sample):
    def identities(entries):
        return [(entry.digest, entry.label, entry.split) for entry in entries]

    released = manifest.read_manifest(sample / manifest.MANIFEST_FILE)
    current = look(sample / "images").entries
    assert len(current) == 7
    assert identities(current) == identities(released)


def test_a_released_pixkiln_toml_is_read_with_all_its_keys(release, monkeypatch):
    path = release / "pixkiln.toml"
    monkeypatch.setenv("PIXKILN_CONFIG", str(path))
    settings = load_settings()
    document = tomllib.loads(path.read_text())
    assert settings.model_dump(mode="json", exclude_unset=True) == document
    for name, table in document["targets"].items():
        assert settings.any_target(name).model_fields_set == table.keys()
    assert settings.recipe("long").epochs == 200


def expected_later(sample, key):
    return json.loads((sample / "expected-later.json").read_text())[key]


@since_0_2
def test_a_released_calibrated_model_gives_its_labels_and_decisions(sample):
    expected = expected_later(sample, "multi_label")
    assert {"accept", "unknown"} <= {each["decision"] for each in expected}
    for found, wanted in zip(later_samples.multi_label_predictions(sample), expected, strict=True):
        assert (found.labels, found.decision) == (wanted["labels"], wanted["decision"])
        assert found.confidence == pytest.approx(wanted["confidence"], abs=1e-4)


@since_0_2
def test_a_released_multi_label_manifest_keeps_its_labels(sample):
    entries = manifest.read_manifest(sample / "multi_label" / manifest.MANIFEST_FILE)
    labels = Counter(entry.labels for entry in manifest.used(entries))
    assert labels == {("red",): 60, ("green",): 60, ("blue", "green"): 60}


@since_0_2
def test_dinov2_computes_what_it_was_released_with(sample):
    expected = expected_later(sample, "dinov2")
    assert later_samples.dinov2_outputs() == pytest.approx(expected, abs=1e-4)


@since_0_2
def test_a_released_probe_resumes_from_its_features(release, sample, monkeypatch):
    if release.name == "0.2":  # Its accuracy is that of the stored folds, which ignore scenes.
        monkeypatch.setattr(probe_job, "folds_by_scene", lambda _, __, rows, ___: rows["fold"])
    result = train_in_process(sample / "probe")
    assert result["resumed_from_step"] > 0
    assert result["validation"]["accuracy"] == expected_later(sample, "probe")["accuracy"]


@since_0_2
def test_a_released_search_goes_on_with_its_interrupted_trial(sample):
    study = later_samples.open_search(sample)
    assert [result.score for result in study.results()] == [0.5]
    trial = study.start_next(None)
    assert (trial.number, trial.time_limit_minutes) == (2, 7)


@since_0_2
def test_a_released_output_is_still_known_as_pixkilns_own(sample):
    with writing_output(sample / "output/report.html") as draft:
        draft.path.write_text("New")
    assert [path.read_text() for path in sample.glob("output/*.html")] == ["New"]


@since_0_3
def test_each_kind_of_released_model_predicts_as_it_did(release, tmp_path):
    with tarfile.open(release / "models.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    for name, recorded in expected.items():
        assert read_card(tmp_path / name / "model").format_version == recorded["format_version"]
        found = model_samples.predictions(tmp_path, name)
        for new, old in zip(found, recorded["predictions"], strict=True):
            assert (new["labels"], new["decision"]) == (old["labels"], old["decision"]), name
            assert dict(new["top_k"]) == pytest.approx(dict(old["top_k"]), abs=1e-3), name
    if release == RELEASES[-1]:
        newest = max(recorded["format_version"] for recorded in expected.values())
        assert newest == FORMAT_VERSION, "A new format needs a sample: see model_samples.py."

    selection = read_selection(jobs.Job("a", None, tmp_path / "convnet"))
    assert selection == selection_in(read_card(tmp_path / "convnet/model"))
    assert [each.state for each in selection.candidates] == ["lost", "failed", "leads"]
    assert (selection.leader.score.brier, selection.winner.epochs) == (0.125, 24)
