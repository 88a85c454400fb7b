"""The flow, evaluate, the served model and the exports give one answer."""

import base64
import json
import os
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from PIL import Image

from pixkiln import flows
from pixkiln.deployments._stack.services import answers
from pixkiln.model_zoo import Classifier
from pixkiln.model_zoo._card import Preprocessing
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.model_zoo._images import read_pixels
from pixkiln.tasks._models import exporting
from tests.support.environments import without_pixkiln
from tests.support.images import picture, write
from tests.support.models import make_model
from tests.support.predictions import rows_in
from tests.support.site import free_port, wait_for
from tests.support.team import kill_with_children


def onnx_labels(path, images):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    card = json.loads(session.get_modelmeta().custom_metadata_map["model.json"])
    pixels = np.stack(
        [read_pixels(image, Preprocessing(size=card["preprocessing"]["size"])) for image in images]
    )
    batches = np.array_split(pixels, -(-len(pixels) // 500))
    shares = np.concatenate([session.run(None, {"pixels": batch})[0] for batch in batches])
    return [card["classes"][number] for number in shares.argmax(1)], shares.max(1)


@pytest.mark.parametrize(
    ("network", "views"),
    [
        ("sprint_net", "mirror_shift"),
        pytest.param("resnet18", "plain", marks=pytest.mark.full),
        pytest.param("vit_b_32", "plain", marks=pytest.mark.full),
    ],
)
def test_exports_answer_as_the_original(tmp_path, network, views):
    import torch

    model = make_model(tmp_path / "model", network=network, size=32, views=views)
    images = [picture(0), picture(1, "blue", side=50), Image.new("RGB", (9, 70), "teal")]
    expected = [answer.confidence for answer in Classifier.load(model).predict(images)]
    for kind in ("onnx", "pt2", "folder"):
        assert exporting.export(model, kind, tmp_path / f"copy.{kind}") < 1e-4
    assert onnx_labels(tmp_path / "copy.onnx", images)[1] == pytest.approx(expected, abs=1e-4)
    extra = {"model.json": ""}
    program = torch.export.load(tmp_path / "copy.pt2", extra_files=extra).module()
    shares = program(
        torch.tensor(np.stack([read_pixels(image, Preprocessing(size=32)) for image in images]))
    )
    assert shares.max(1).values.tolist() == pytest.approx(expected, abs=1e-4)
    assert json.loads(extra["model.json"])["classes"] == ["a", "b", "c"]


def test_an_export_that_answers_otherwise_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "averaged_logits", lambda net, images, _: -net(images))
    with pytest.raises(PixkilnError, match="differs from the original"):
        exporting.export(make_model(tmp_path / "model"), "pt2", tmp_path / "copy.pt2")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@contextmanager
def served(site, uri, folder):
    scripts, port = without_pixkiln(folder), free_port()
    environment = site.env | site.addresses | {"PATH": f"{scripts}:{os.defpath}", "PYTHONPATH": ""}
    absent = subprocess.run([scripts / "python", "-c", "import pixkiln"], env=environment)
    assert absent.returncode
    command = [scripts / "mlflow", "models", "serve", "-m", uri, "--env-manager", "local"]
    process = psutil.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], env=environment)

    def ask(paths):
        records = [{"image": base64.b64encode(Path(p).read_bytes()).decode()} for p in paths]
        url = f"http://127.0.0.1:{port}/invocations"
        return httpx.post(url, json={"dataframe_records": records}, timeout=300, trust_env=False)

    try:
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/ping"), what="model server")
        yield ask
    finally:
        kill_with_children(process)


@pytest.mark.full
def test_all_four_agree_on_cifars_test_files_and_the_odd_images(site, real_data, tmp_path):
    with tarfile.open(real_data / "cifar10-jpeg.tar.gz") as archive:
        wanted = (
            m for m in archive if m.isfile() and (m.name[:4] == "test" or m.name[-8:] < "0500")
        )
        data = write(tmp_path / "data", {m.name: archive.extractfile(m).read() for m in wanted})
    trained = flows.train(str(data), name="agreed", epochs=2)
    odd = [str(real_data / name) for name in ("orientation", "png", "phone")]
    flows.predict([str(data / "test"), *odd], model="agreed", output=str(tmp_path / "rows.jsonl"))
    rows = rows_in(tmp_path / "rows.jsonl")
    paths = [row["path"] for row in rows]
    assert len(rows) > 10_020 and {row["status"] for row in rows} == {"ok"}
    clear = [r["top_k"][0]["confidence"] - r["top_k"][1]["confidence"] > 1e-4 for r in rows]
    ties = clear.count(False)
    assert ties < 30

    site.pixkiln("export", "--model", "agreed", "--output", "agreed.onnx")
    with served(site, "models:/agreed@champion", tmp_path / "bare") as ask:
        from_server = [row["label"] for row in ask(paths).raise_for_status().json()["predictions"]]
        refusal = ask([__file__])
        assert refusal.status_code == 400 and "not an image" in refusal.text
    for labels in (from_server, onnx_labels(site.folder / "agreed.onnx", paths)[0]):
        pairs = zip(rows, labels, clear, strict=True)
        assert [row["path"] for row, label, sure in pairs if sure and label != row["label"]] == []

    # Given the flow's labels as the truth, evaluate must find every one of them right.
    lines = (f"{r['path']},{r['label']}" for r, sure in zip(rows, clear, strict=True) if sure)
    (tmp_path / "truth.csv").write_text("\n".join(["path,label", *lines]))
    scores = flows.evaluate(str(tmp_path / "truth.csv"), model="agreed")
    assert scores.accuracy == 1 and scores.count > 10_000 - ties
    right = sum(Path(row["path"]).parent.name == row["label"] for row in rows)
    assert abs(right - 10_000 * trained.accuracy) <= ties + 1e-6
