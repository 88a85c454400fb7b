"""The flow, evaluate, the served model and the exports give one answer."""

import base64
import os
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from pixkiln import flows
from pixkiln.deployments._stack.services import is_healthy
from tests.support.commands import run_command
from tests.support.environments import without_pixkiln
from tests.support.exports import onnx_predictions
from tests.support.images import write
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

    def ask(paths):
        records = [{"image": base64.b64encode(Path(p).read_bytes()).decode()} for p in paths]
        url = f"http://127.0.0.1:{port}/invocations"
        return httpx.post(url, json={"dataframe_records": records}, timeout=300, trust_env=False)

    try:
        wait_for(lambda: is_healthy(f"http://127.0.0.1:{port}/ping"), what="model server")
        yield ask
    finally:
        kill_with_children(process)


def test_all_four_agree_on_cifars_test_files_and_the_odd_images(site, real_data, tmp_path):
    files = {}
    with tarfile.open(real_data / "cifar10-jpeg.tar.gz") as archive:
        for member in archive:
            if member.isfile() and int(Path(member.name).stem) < IMAGES_PER_CLASS:
                files[member.name] = archive.extractfile(member).read()
    data = write(tmp_path / "data", files)
    trained = flows.train(str(data), name="agreed", epochs=2)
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
        from_server = [row["label"] for row in ask(paths).raise_for_status().json()["predictions"]]
        refusal = ask([__file__])
        assert refusal.status_code == 400 and "not an image" in refusal.text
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
