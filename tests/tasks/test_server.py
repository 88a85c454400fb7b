"""The routes of `pixkiln serve`, called in this process."""

import asyncio
import base64
import json
import os
from contextlib import ExitStack
from dataclasses import replace

import httpx
import numpy as np
import pytest
from PIL import Image

from pixkiln.model_zoo.card import Calibration, RecallTarget
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.settings import ServeSettings
from pixkiln.tasks.serving.app import create_app
from pixkiln.tasks.serving.service import Service
from tests.support.commands import command_json, run_command
from tests.support.images import encode, picture, write
from tests.support.serving import colour_model

pytestmark = pytest.mark.usefixtures("home")

PREDICT = "/models/tiles/predict"
RED, GREEN, BLUE = (picture(0, colour) for colour in ("red", "green", "blue"))
WHITE, YELLOW = (encode(Image.new("RGB", (4, 4), colour)) for colour in ("white", "yellow"))
# It notes each batch's size, waits while the file `hold` exists, and fails on a yellow image.
WATCHED_NETWORK = """
import pathlib, time
from torch import nn

class Watched(nn.Sequential):
    def forward(self, images):
        with open("{folder}/batches", "a") as file:
            print(len(images), file=file)
        while pathlib.Path("{folder}/hold").exists():
            time.sleep(0.01)
        if (images[:, :2].flatten(1).amin(1) > 0.99).any():
            raise RuntimeError("too yellow")
        return super().forward({input})

def build(classes, image_size):
    return Watched(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, classes))
"""
CRASHING_CODEC = b"""
import os, resource, signal
from PIL import PngImagePlugin

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
load = PngImagePlugin.PngImageFile.load_prepare
def load_prepare(image):
    if image.fp.getvalue().endswith(b"crash"):
        os.kill(os.getpid(), signal.SIGSEGV)
    if image.fp.getvalue().endswith(b"loop"):
        seconds, _ = signal.getitimer(signal.ITIMER_PROF)
        signal.setitimer(signal.ITIMER_PROF, seconds / 1000)
        while True:
            pass
    return load(image)
PngImagePlugin.PngImageFile.load_prepare = load_prepare
"""


class Server:
    def __init__(self, app):
        self.app = app
        transport = httpx.ASGITransport(app)
        self.client = httpx.AsyncClient(transport=transport, base_url="http://localhost:8000")

    def get(self, path, **options):
        return asyncio.run(self.client.get(path, **options))

    def post(self, path=PREDICT, **options):
        return asyncio.run(self.client.post(path, **options))

    async def metric(self, name):
        lines = (await self.client.get("/metrics")).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    async def until_queued(self, count):
        async with asyncio.timeout(120):
            while await self.metric("pixkiln_queued_images") != count:
                await asyncio.sleep(0.01)


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setattr("pixkiln.tasks.serving.service.cores", lambda: 1)

    def start(*folders, token=None, **limits):
        folders = folders or [colour_model(tmp_path / "tiles")]
        service = Service(ServeSettings(**limits))
        stack.enter_context(service.running([str(folder) for folder in folders]))
        return Server(create_app(service, token))

    with ExitStack() as stack:
        yield start
        (tmp_path / "hold").unlink(missing_ok=True)


def watched(folder, network_input="images"):
    code = WATCHED_NETWORK.format(folder=folder, input=network_input)
    return colour_model(folder / "tiles", code=code)


def form(*images):
    return [("image", ("name.png", image)) for image in images]


def labels(response):
    return [each.get("label") or each["error"] for each in response.json()["predictions"]]


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_answers_are_those_of_predict(serve, tmp_path, multi_label):
    calibration = Calibration(
        temperature=2, target_accuracy=0.9, accept_threshold=0.6, held_out_count=99
    )
    if multi_label:
        calibration = replace(calibration, class_thresholds=(0.5, 0.2, 0.9))
    else:  # With this threshold, the two grey images are blue.
        target = RecallTarget(
            label="blue",
            recall=0.9,
            threshold=0.1,
            held_out_cases=30,
            held_out_recall=1,
            is_supported=True,
        )
        calibration = replace(calibration, recall_targets=(target,))
    model = colour_model(tmp_path / "tiles", calibration=calibration, multi_label=multi_label)
    exif = Image.Exif()
    exif[0x0112] = 6
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 70, 3), np.uint8))
    images = [RED, YELLOW, BLUE[:60], encode(noise, "JPEG", exif=exif), picture(1, "grey")]
    folder = write(tmp_path / "new", {f"{n}.png": image for n, image in enumerate(images)})
    expected = command_json("predict", folder, "--model", model)

    server = serve(model)
    answer = server.post(files=form(*images)).raise_for_status().json()
    assert answer["model_version"] == expected["model_version"]
    for served, row in zip(answer["predictions"], expected["predictions"], strict=True):
        if row["error"]:
            assert served == {"error": row["error"]}
            continue
        assert served.keys() >= {"label", "confidence", "top_k", "decision", "labels"}
        assert [served[key] for key in ("label", "decision", "labels")] == [
            row[key] for key in ("label", "decision", "labels")
        ]
        for ours, theirs in zip([served, *served["top_k"]], [row, *row["top_k"]], strict=True):
            assert ours["label"] == theirs["label"]
            assert ours["confidence"] == pytest.approx(theirs["confidence"], abs=1e-5)
    assert {"accept", "review"} <= {each.get("decision") for each in answer["predictions"]}
    assert multi_label or [each["label"] for each in answer["predictions"][3:]] == ["blue"] * 2
    (alone,) = server.post(content=RED, params={"top_k": 1}).json()["predictions"]
    assert [each["label"] for each in alone["top_k"]] == ["red"]


def test_each_form_of_mlflows_protocol_is_read(serve):
    """mlflow/mlflow issue 1668"""
    server = serve()
    texts = [
        base64.b64encode(RED).decode(),
        base64.encodebytes(GREEN).decode(),
        f"data:image/png;base64,{base64.b64encode(BLUE).decode()}",
        base64.urlsafe_b64encode(RED).decode().rstrip("="),
    ]
    records = [{"image": text} for text in texts]
    documents = [
        {"dataframe_records": records, "params": {}},
        {"dataframe_split": {"columns": ["id", "image"], "data": [[7, text] for text in texts]}},
        *({key: data} for key in ("inputs", "instances") for data in (texts, records)),
        {"inputs": {"image": texts}},
    ]
    answers = [server.post("/invocations", json=document) for document in documents]
    table = "\ufeffimage\r\n" + "".join(f'"{text}"\r\n' for text in texts) + "\r\n"
    answers.append(server.post("/invocations", content=table, headers={"Content-Type": "text/csv"}))
    assert [labels(answer) for answer in answers] == [["red", "green", "blue", "red"]] * 8
    assert server.get("/ping").status_code == 200


def test_a_bad_request_is_told_what_to_send_and_no_path_is_opened(serve, tmp_path):
    server = serve()
    path = write(tmp_path, {"red.png": RED}) / "red.png"
    as_json = {"headers": {"Content-Type": "application/json"}}
    for route, options, status, advice in [
        ("/invocations", {"json": {"inputs": [[[[9, 9, 9]] * 8] * 8]}}, 400, "as base64"),
        ("/invocations", {"json": {"inputs": [[[[9, 9, 9]] * 99] * 99]}}, 400, "as base64"),
        ("/invocations", {"json": {"inputs": [str(path)]}}, 400, "as base64"),
        ("/invocations", {"json": {"inputs": [path.as_uri()]}}, 400, "as base64"),
        ("/invocations", {"json": {"inputs": [None, "é"]}}, 400, "as base64"),
        ("/invocations", {"json": {"inputs": []}}, 400, "no image"),
        ("/invocations", {"json": {"inputs": [{"file": "a"}]}}, 400, 'column "image"'),
        ("/invocations", {"json": {"dataframe_split": [1]}}, 400, 'column "image"'),
        ("/invocations", {"json": ["a"]}, 400, "dataframe_records"),
        ("/invocations", {"content": b"[" * 9000, **as_json}, 400, "not valid"),
        ("/invocations", {"content": RED, **as_json}, 400, "not valid"),
        ("/invocations", {"content": RED}, 415, "Content-Type"),
        (PREDICT, {"content": str(path)}, 400, "not an image"),
        (PREDICT, {"content": b""}, 400, "empty"),
        (PREDICT, {"files": {"image": (None, str(path))}}, 400, "image=@"),
        (PREDICT, {"files": {"file": RED}}, 400, 'no field "image"'),
        (PREDICT, {"headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        (PREDICT, {"content": RED, "params": {"top_k": 0}}, 400, "top_k"),
        ("/models/tile/predict", {"content": RED}, 404, 'Did you mean "tiles"'),
    ]:
        response = server.post(route, **options)
        assert (response.status_code, advice in response.json()["message"]) == (status, True), (
            options
        )


def test_an_image_that_breaks_a_codec_or_the_network_costs_no_other(serve, tmp_path, monkeypatch):
    codec = write(tmp_path / "codec", {"sitecustomize.py": CRASHING_CODEC})
    monkeypatch.setenv("PYTHONPATH", str(codec), prepend=os.pathsep)
    server = serve(watched(tmp_path))
    response = server.post(files=form(RED, GREEN + b"crash", YELLOW, BLUE))
    assert response.status_code == 200
    assert labels(response) == [
        "red",
        "the decoder died of signal 11",
        "the model failed (RuntimeError('too yellow'))",
        "blue",
    ]
    assert labels(server.post(content=RED + b"loop")) == ["decoding it takes over 30 s"]
    assert server.post(content=YELLOW).status_code == 500


def test_requests_over_a_limit_get_413(serve, monkeypatch):
    monkeypatch.setenv("PIXKILN_MAX_PIXELS", "1000")
    server = serve(request_mb=0.01, queue_images=3)
    chunks_sent = 0

    async def endless_body():
        nonlocal chunks_sent
        while True:
            chunks_sent += 1
            yield bytes(1000)

    bomb = encode(Image.new("1", (2000, 2000)))
    for options, setting in [
        ({"content": bytes(11_000)}, "serve.request_mb"),
        ({"content": endless_body()}, "serve.request_mb"),
        ({"files": form(*[WHITE] * 4)}, "serve.queue_images"),
        ({"content": bomb}, "PIXKILN_MAX_PIXELS"),
    ]:
        response = server.post(**options)
        assert response.status_code == 413 and setting in response.json()["message"]
    assert chunks_sent == 11
    first, second = labels(server.post(files=form(bomb, RED)).raise_for_status())
    assert "2000x2000 is over the limit" in first and second == "red"


@pytest.mark.parametrize("limit", [{"queue_images": 6}, {"queue_mb": 0.03, "request_mb": 0.01}])
def test_clients_share_a_batch_and_a_full_queue_answers_503_at_once(serve, tmp_path, limit):
    server = serve(watched(tmp_path), **limit)
    images = [image.ljust(5000) for image in (RED, GREEN, BLUE) * 2]

    async def scenario():
        write(tmp_path, {"hold": b"", "batches": b""})
        waiting = asyncio.gather(*(server.client.post(PREDICT, content=each) for each in images))
        await server.until_queued(6)
        refusal = await server.client.post(PREDICT, content=images[0])
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
        assert (await server.client.get("/health")).status_code == 200
        (tmp_path / "hold").unlink()
        return await waiting

    assert [labels(each) for each in asyncio.run(scenario())] == [["red"], ["green"], ["blue"]] * 2
    assert max(map(int, (tmp_path / "batches").read_text().split())) > 1
    assert labels(server.post(content=images[0])) == ["red"]
    metrics = server.get("/metrics").text
    assert 'pixkiln_requests_total{model="tiles",status="200"} 7.0' in metrics
    assert 'pixkiln_requests_total{model="tiles",status="503"} 1.0' in metrics


def test_the_images_of_a_client_that_hangs_up_are_not_scored(serve, tmp_path):
    server = serve(watched(tmp_path))

    async def scenario():
        write(tmp_path, {"hold": b"", "batches": b""})
        staying = asyncio.create_task(server.client.post(PREDICT, content=RED))
        while not (tmp_path / "batches").read_text():
            await asyncio.sleep(0.01)
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": GREEN})
        scope = {"type": "http", "method": "POST", "path": PREDICT, "query_string": b""}
        scope["headers"] = [(b"host", b"localhost")]
        leaving = asyncio.create_task(server.app(scope, messages.get, asyncio.Queue().put))
        await server.until_queued(2)
        messages.put_nowait({"type": "http.disconnect"})
        await leaving
        await server.until_queued(1)
        (tmp_path / "hold").unlink()
        return await staying, await server.client.post(PREDICT, content=BLUE)

    assert [labels(each) for each in asyncio.run(scenario())] == [["red"], ["blue"]]
    assert (tmp_path / "batches").read_text().split() == ["1", "1"]


def test_an_answer_does_not_depend_on_the_batch_even_if_the_network_mixes_images(serve, tmp_path):
    server = serve(watched(tmp_path, "images + images.mean(0)"))
    together = server.post(files=form(RED, BLUE, BLUE)).json()["predictions"]
    assert together[:1] == server.post(content=RED).json()["predictions"]


def test_each_of_several_models_has_its_route(serve, tmp_path):
    german = colour_model(tmp_path / "Fliesen grün", ("rot", "grün", "blau"))
    server = serve(colour_model(tmp_path / "tiles"), german)
    assert labels(server.post(content=GREEN)) == ["green"]
    assert labels(server.post("/models/Fliesen grün/predict", content=GREEN)) == ["grün"]
    assert "/models/NAME/predict" in server.post("/invocations", json={}).json()["message"]
    assert list(server.get("/health").json()["models"]) == ["tiles", "Fliesen grün"]
    with pytest.raises(InputError, match='served as "tiles"'):
        serve(tmp_path / "tiles", colour_model(tmp_path / "other/tiles"))


def test_without_a_token_another_sites_page_is_refused(serve):
    server = serve()
    for headers, status in [
        ({"Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "odd`name.test:8000"}, 403),
        ({"Host": "rebound.test:8000", "Origin": "http://rebound.test:8000"}, 403),
    ]:
        assert server.post(content=RED, headers=headers).status_code == status
        assert server.get("/health", headers=headers).status_code == status


def test_with_a_token_only_the_status_is_open(serve):
    server = serve(token="sesame")
    for wrong in ("", "Bearer sesam", "Basic sesame", "Bearer sésame".encode()):
        headers = {"Authorization": wrong}
        assert server.post(content=RED, headers=headers).status_code == 401
        assert server.post("/invocations", json={}, headers=headers).status_code == 401
        assert server.get("/metrics", headers=headers).status_code == 401
        assert server.get("/health", headers=headers).json() == {"status": "ok", "models": {}}
    headers = {"Authorization": "Bearer sesame", "Host": "models.test"}
    assert labels(server.post(content=RED, headers=headers)) == ["red"]
    assert "tiles" in server.get("/health", headers=headers).json()["models"]
    assert "sesame" not in json.dumps(server.get("/openapi.json").json())


def test_another_address_needs_a_token():
    refusal = run_command("serve", "tiles", "--host", "0.0.0.0", status=2, PIXKILN_SERVE_TOKEN=" ")
    assert "set PIXKILN_SERVE_TOKEN" in refusal.stderr


def test_a_gpu_is_used_if_there_is_one(gpus, serve):
    server = serve()
    assert server.get("/health").json()["models"]["tiles"]["device"] == "cuda"
    assert labels(server.post(files=form(RED, BLUE))) == ["red", "blue"]
