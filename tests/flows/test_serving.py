"""The flow, evaluate, the served model and the exports give one answer."""

import base64
import json
import os
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from pixkiln import flows
from pixkiln.tasks.orchestration.servers.temporary import is_healthy
from tests.support.commands import run_command
from tests.support.environments import without_pixkiln
from tests.support.exports import onnx_predictions
from tests.support.images import picture, write
from tests.support.models import make_model
from tests.support.predictions import rows_in
from tests.support.site import free_port, wait_for
from tests.support.team import kill_with_children

IMAGES_PER_CLASS = 200
TEST_IMAGES = 10 * IMAGES_PER_CLASS


@contextmanager
def served(site, uri, folder):
    scripts = without_pixkiln(folder)
    port = free_port()
    environment = site.env | site.addresses | {"PATH": f"{scripts}:{os.defpath}", "PYTHONPATH": ""}
    absent = subprocess.run([scripts / "python", "-c", "import pixkiln"], env=environment)
    assert absent.returncode
    command = [scripts / "mlflow", "models", "serve", "-m", uri, "--env-manager", "local"]
    process = psutil.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], env=environment)

    def ask(paths, form="dataframe_records"):
        records = [{"image": base64.b64encode(Path(p).read_bytes()).decode()} for p in paths]
        url = f"http://127.0.0.1:{port}/invocations"
        return httpx.post(url, json={form: records}, timeout=300, trust_env=False)

    try:
        wait_for(lambda: is_healthy(f"http://127.0.0.1:{port}/ping"), what="model server")
        yield ask
    finally:
        kill_with_children(process)


@pytest.mark.full
def test_each_form_of_a_request_gets_the_same_answer(tmp_path):
    """mlflow/mlflow issues 11170 and 1668"""
    # These are slow to import.
    from mlflow.exceptions import MlflowException
    from mlflow.pyfunc import load_model, scoring_server

    from pixkiln.tasks.registry.packaging import save_mlflow_model

    model = load_model(str(save_mlflow_model(make_model(tmp_path / "model"), tmp_path / "packed")))

    def answer(body):
        schema = model.metadata.get_input_schema()
        reply = scoring_server.invocations(json.dumps(body), "application/json", model, schema)
        return json.loads(reply.response)["predictions"]

    plain_text_image = b"P2\n2\n2\n255\n0\n90\n180\n255\n"
    texts = [
        base64.b64encode(picture(0)).decode(),
        base64.encodebytes(picture(1, "blue")).decode(),  # In lines, as the base64 command writes.
        base64.b64encode(plain_text_image).decode(),
    ]
    records = [{"image": text} for text in texts]
    expected = answer({"dataframe_records": records})
    assert [(row["decision"], row["labels"]) for row in expected] == [
        (None, [row["label"]]) for row in expected
    ]
    assert len(expected) == 3
    for form in ("inputs", "instances"):
        for content in (texts, records, {"image": texts}):
            assert answer({form: content}) == expected
    assert model.predict({"image": picture(0)})["label"].tolist() == [expected[0]["label"]]
    for kind in ("png", "jpeg", "x-portable-graymap"):  # Their lengths shift the base64 digits.
        uris = [{"image": f"data:image/{kind};base64,{text}"} for text in texts]
        for form in ("dataframe_records", "inputs", "instances"):
            assert answer({form: uris}) == expected
    pixels = [[[9, 9, 9]] * 4] * 4
    for body in (
        {"inputs": [pixels]},
        {"instances": [{"image": pixels}]},
        {"dataframe_records": [{"image": pixels}]},
    ):
        with pytest.raises(MlflowException) as refusal:
            answer(body)
        assert refusal.value.get_http_status_code() == 400 and "as base64" in refusal.value.message
    with pytest.raises(MlflowException, match="not an image"):
        answer({"inputs": [base64.b64encode(b"some text").decode()]})


def test_all_four_agree_on_cifars_test_files_and_the_odd_images(
    site, shortcuts, real_data, tmp_path
):
    files = {}
    with tarfile.open(real_data / "cifar10-jpeg.tar.gz") as archive:
        for member in archive:
            if member.isfile() and int(Path(member.name).stem) < IMAGES_PER_CLASS:
                files[member.name] = archive.extractfile(member).read()
    data = write(tmp_path / "data", files)
    trained = flows.train(str(data), name="agreed", epochs=2)
    shortcuts.close()  # The flow predicts with ONNX Runtime, as it does for users.
    odd = [str(real_data / name) for name in ("orientation", "png", "phone")]
    flows.predict([str(data / "test"), *odd], model="agreed", output=str(tmp_path / "rows.jsonl"))
    rows = rows_in(tmp_path / "rows.jsonl")
    paths = [row["path"] for row in rows]
    assert len(rows) > TEST_IMAGES + 20 and {row["status"] for row in rows} == {"ok"}
    clear = [r["top_k"][0]["confidence"] - r["top_k"][1]["confidence"] > 1e-4 for r in rows]
    ties = clear.count(False)
    assert ties < 15

    run_command("export", "--model", "agreed", "--output", tmp_path / "agreed.onnx")
    with served(site, "models:/agreed@champion", tmp_path / "bare") as ask:
        answers = ask(paths).raise_for_status().json()["predictions"]
        from_server = [answer["label"] for answer in answers]
        for form in ("inputs", "instances"):
            assert ask(paths[-3:], form).json() == ask(paths[-3:]).json()
        refusal = ask([__file__])
        assert refusal.status_code == 400 and "not an image" in refusal.text
    # Rounding can move an image that lies on a threshold.
    differing = [a["decision"] != row["decision"] for a, row in zip(answers, rows, strict=True)]
    assert sum(differing) <= 2 and {"review", "unknown"} <= {row["decision"] for row in rows}
    from_onnx, _ = onnx_predictions(tmp_path / "agreed.onnx", paths)
    for labels in (from_server, from_onnx):
        pairs = zip(rows, labels, clear, strict=True)
        assert [row["path"] for row, label, sure in pairs if sure and label != row["label"]] == []

    # Given the flow's labels as the truth, evaluate must find every one of them right.
    lines = (f"{r['path']},{r['label']}" for r, sure in zip(rows, clear, strict=True) if sure)
    (tmp_path / "truth.csv").write_text("\n".join(["path,label", *lines]))
    scores = flows.evaluate(str(tmp_path / "truth.csv"), model="agreed")
    assert scores.accuracy == 1 and scores.count > TEST_IMAGES - ties
    right = sum(Path(row["path"]).parent.name == row["label"] for row in rows)
    assert abs(right - TEST_IMAGES * trained.accuracy) <= ties + 1e-6
