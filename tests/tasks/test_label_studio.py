"""`labels push` and `labels pull`, against a real Label Studio."""

import hashlib
import io
import json
import logging
import shutil
import time
import uuid
from contextlib import ExitStack
from datetime import UTC, datetime

import httpx
import pytest
from PIL import Image

from pixkiln.tasks.labels.audit import latest_audit
from pixkiln.tasks.labels.store import LabelStore, digest_of
from pixkiln.tasks.prediction.output import Output
from pixkiln.tasks.prediction.parts import write_rows
from pixkiln.tasks.prediction.rows import Row
from pixkiln.tasks.storage.store import read_file
from tests.support.commands import command_json, run_command
from tests.support.images import encode, picture, write
from tests.support.label_studio import LEGACY_TOKEN, USER, label_studio
from tests.support.labels import add, make_champion, write_table
from tests.support.site import DEAD_ADDRESS
from tests.support.tools import tool_python

pytestmark = pytest.mark.full
ODD = '$price <b> & "猫", 2'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Starts the server when a test first asks for it, and gives every test the same one."""
    with ExitStack() as stack:
        started = []

        def start(python):
            if not started:
                folder = tmp_path_factory.mktemp("studio")
                started.append(stack.enter_context(label_studio(python, folder)))
            return started[0]

        yield start


@pytest.fixture
def studio(need, server, tmp_path_factory, monkeypatch):
    """A client of the server, and a home whose settings name it."""
    client = server(tool_python(need, "label-studio"))
    home = tmp_path_factory.getbasetemp() / "studio-home"
    settings = f'[label_studio]\nurl = "{client.base_url}"\ntoken = "{LEGACY_TOKEN}"\n'
    monkeypatch.setenv("PIXKILN_HOME", str(write(home, {"pixkiln.toml": settings.encode()})))
    return client


@pytest.fixture
def name():
    return uuid.uuid4().hex * 2  # Longer than a project's title may be.


def scored(folder, files, labels=("red",), version="1", accepted=()):
    """Write the files into an inbox, with their predictions. The first is least certain."""
    rows = []
    for number, (file, content) in enumerate(files.items()):
        path = write(folder / "inbox", {file: content}) / file
        guess = (str(path), "".join(labels[:1]), 0.5 + number / 100, "[]", version, "ok", None)
        decision = "accept" if file in accepted else "review"
        row = Row(*guess, "", "", "", decision, json.dumps(labels))
        rows.append(row._replace(sha256=hashlib.sha256(content).hexdigest()))
    write_rows(Output(f"{folder}/rows.csv"), iter(rows))
    return folder / "rows.csv"


def photos(*seeds):
    return {f"{number}.png": picture(seed) for number, seed in enumerate(seeds)}


def push(name, source, *flags):
    return command_json("labels", "push", name, source, *flags)


def pull(name, *flags):
    result = command_json("labels", "pull", name, *flags)
    return {key: count for key, count in result.items() if isinstance(count, int) and count}


def number_of(pushed):
    return int(pushed["project"].rpartition("/")[2])


def tasks_in(studio, pushed):
    query = {"project": number_of(pushed), "fields": "all"}
    return sorted(studio.get("/api/tasks/", params=query).json()["tasks"], key=lambda t: t["id"])


def answer(*choices, control="choice", image="image"):
    result = {"from_name": control, "to_name": image, "type": "choices"}
    return {"result": [result | {"value": {"choices": choices}}] if choices else []}


def annotate(studio, task, *choices, **fields):
    path = f"/api/tasks/{task['id']}/annotations/"
    return studio.post(path, json=answer(*choices) | fields).raise_for_status().json()


def current(name):
    labels = command_json("labels", "list", name)["labels"]
    return {each["path"].rpartition("/")[2]: each for each in labels if each["state"] == "current"}


def test_two_nights_of_review_go_there_and_back_with_the_inbox_wiped(studio, name, tmp_path):
    make_champion(name, classes=("blue", "red", ODD))
    tiff = encode(Image.new("RGB", (20, 10), "red"), "TIFF")
    files = photos(0, 1, 2) | {"scan.tif": tiff, "sure.png": picture(3), "gone.png": picture(4)}
    rows = scored(tmp_path, files, accepted=["sure.png"])
    (tmp_path / "inbox/gone.png").write_bytes(picture(5))
    first = push(name, rows, "--max-open", 3)
    assert (first["pushed"], first["deferred"]) == (3, 2)
    assert push(name, rows, "--max-open", 3)["pushed"] == 0
    rest = push(name, rows)
    assert (rest["pushed"], rest["present"], rest["gone"]) == (1, 3, 1)
    shutil.rmtree(tmp_path / "inbox")

    tasks = tasks_in(studio, first)
    shown = [studio.get(task["data"]["image"]).content for task in tasks]
    assert shown[:3] == [picture(0), picture(1), picture(2)]
    assert Image.open(io.BytesIO(shown[3])).format == "JPEG"
    began = datetime.now(UTC).isoformat(timespec="seconds")
    changing = annotate(studio, tasks[0], "blue")
    annotate(studio, tasks[1], "red", was_cancelled=True)
    annotate(studio, tasks[3], ODD)
    assert pull(name) == {"added": 2, "waiting": 2}
    assert pull(name) == {"unchanged": 2, "waiting": 2}
    label = current(name)["scan.tif"]
    assert (label["label"], label["by"]) == (ODD, USER) and label["time"] >= began
    (copy,) = LabelStore(name).files({digest_of(label["sha256"])}).values()
    assert read_file(copy) == tiff

    make_champion(name, classes=("blue", "green", "red", ODD))
    second = push(name, scored(tmp_path, photos(10, 0), ["green"], version="2"))
    assert (second["project"], second["pushed"]) == (first["project"], 1)
    studio.patch(f"/api/annotations/{changing['id']}/", json=answer("green")).raise_for_status()
    assert pull(name) == {"changed": 1, "unchanged": 1, "waiting": 3}
    assert current(name)["0.png"]["label"] == "green"

    annotate(studio, tasks[2], "red")
    upcoming = studio.get(f"/api/projects/{number_of(first)}/next/").json()
    assert upcoming["predictions"][0]["result"][0]["value"]["choices"] == ["green"]


def test_a_later_correction_or_a_withdrawal_outlasts_every_pull(studio, name, tmp_path):
    make_champion(name)
    tasks = tasks_in(studio, push(name, scored(tmp_path, photos(0, 1))))
    annotate(studio, tasks[0], "blue")
    (batch,) = command_json("labels", "pull", name)["batches"]
    run_command("labels", "undo", name, batch)
    annotate(studio, tasks[1], "blue")
    time.sleep(1)  # The store's times are in seconds.
    add(name, write_table(tmp_path / "fix.csv", [(tmp_path / "inbox/1.png", "red")]))
    assert pull(name) == {"unchanged": 2}
    assert {file: each["label"] for file, each in current(name).items()} == {"1.png": "red"}


def test_several_annotators_vote_on_each_of_several_labels(studio, name, tmp_path, run_log):
    make_champion(name, multi_label=True)
    tasks = tasks_in(studio, push(name, scored(tmp_path, photos(0, 1, 2), ["blue", "red"])))
    assert tasks[0]["predictions"][0]["result"][0]["value"]["choices"] == ["blue", "red"]
    other = {"email": "second@example.org", "username": "second", "first_name": "A, B"}
    second = studio.post("/api/users/", json=other).raise_for_status().json()["id"]
    annotate(studio, tasks[0], "blue", "red")
    annotate(studio, tasks[0], "blue", "red", completed_by=second)
    annotate(studio, tasks[1])
    annotate(studio, tasks[2], "blue")
    annotate(studio, tasks[2], "red", completed_by=second)
    assert pull(name) == {"added": 2, "skipped": 1}
    assert f"task(s) {tasks[2]['id']} in" in run_log[-1]
    annotate(studio, tasks[2], "red", ground_truth=True)
    assert pull(name) == {"added": 1, "unchanged": 2}
    assert [(each["label"], each["by"]) for each in current(name).values()] == [
        (["blue", "red"], f"{USER}, second@example.org"),
        ([], USER),
        (["red"], USER),
    ]


def test_an_audit_is_pushed_without_predictions_and_its_answers_count(studio, name, tmp_path):
    champion = make_champion(name)
    rows = scored(tmp_path, photos(0, 1, 2, 3), accepted=["0.png", "1.png"])
    sample = command_json("labels", "sample", name, rows, "--output", tmp_path / "audit.csv")
    assert push(name, rows)["pushed"] == 0  # That would show the predictions.
    shutil.rmtree(tmp_path / "inbox")
    table = tmp_path / "audit.csv"
    table.write_text(table.read_text().replace(",", ";"), "utf-16")  # As a spreadsheet may save it.
    pushed = push(name, table)
    assert (pushed["pushed"], push(name, sample["audit"])["pushed"]) == (4, 0)
    for task, label in zip(tasks_in(studio, pushed), ["red", "red", "red", "blue"], strict=True):
        assert not task["predictions"] and "red" not in task["data"].values()
        annotate(studio, task, label)
    assert "75.0%" in run_command("labels", "pull", name).stdout
    assert latest_audit(champion).overall.count == 4


def test_a_project_of_ones_own_keeps_its_names_and_gives_its_own_images(studio, name, tmp_path):
    make_champion(name)
    choices = '<Choices name="kind" toName="shot"><Choice value="pink"/></Choices>'
    interface = f'<View><Header value="Look"/><Image name="shot" value="$url"/>{choices}</View>'
    project = studio.post("/api/projects/", json={"title": "Own", "label_config": interface}).json()
    upload = {"file": (f"my photo (1) {'x' * 99}.png", picture(7))}
    studio.post(f"/api/projects/{project['id']}/import", files=upload).raise_for_status()
    guess = {"label": "", "guess": "red", "confidence": 0.6}
    hashed = {"sha256": hashlib.sha256(picture(0)).hexdigest(), "copy": tmp_path / "0.png"}
    table = write_table(tmp_path / "to-label.csv", [{"path": "/wiped/0.png"} | guess | hashed])
    write(tmp_path, photos(0))
    own, pushed = tasks_in(studio, push(name, table, "--project", project["id"]))
    assert pushed["predictions"][0]["result"][0]["from_name"] == "kind"
    annotate(studio, own, **answer("pink", control="kind", image="shot"))
    annotate(studio, pushed, **answer("blue", control="kind", image="shot"))
    refused = run_command("labels", "pull", name, "--project", project["id"], status=2)
    assert "--new-class" in refused.stderr
    assert pull(name, "--project", project["id"], "--new-class", "pink") == {"added": 2}

    write(tmp_path / "export", {upload["file"][0]: picture(7)})
    export = studio.get(f"/api/projects/{project['id']}/export", params={"exportType": "JSON"})
    write(tmp_path / "export", {"tasks.json": json.dumps(export.json()[:1]).encode()})
    assert command_json("inspect", tmp_path / "export")["used"] == 1


def test_a_personal_token_is_renewed_and_no_token_is_ever_shown(
    studio, name, tmp_path, monkeypatch, caplog
):
    make_champion(name)
    caplog.set_level(logging.DEBUG)
    rows = scored(tmp_path, photos(0))
    token = studio.post("/api/token/").raise_for_status().json()["token"]
    send = httpx.Client.send
    uploads = []

    def expire_once(client, request, **options):
        if request.url.path.endswith("/import") and not uploads:
            uploads.append(request)
            request.headers["Authorization"] += "expired"
        return send(client, request, **options)

    monkeypatch.setattr(httpx.Client, "send", expire_once)
    pushed = run_command("labels", "push", name, rows, LABEL_STUDIO_API_KEY=f"{token}\n")
    assert uploads and "1 pushed" in pushed.stdout
    texts = [pushed.stdout, pushed.stderr]
    for wrong in (token[:-4], LEGACY_TOKEN[:-1]):
        texts += [run_command("labels", "pull", name, status=2, LABEL_STUDIO_API_KEY=wrong).stderr]
        assert "does not accept the token" in texts[-1]
    for url, status in ((DEAD_ADDRESS, 1), (f"{studio.base_url}/projects/1/data", 1), ("", 2)):
        settings = f'[label_studio]\nurl = "{url}"\ntoken = "{token}"'
        config = write(tmp_path, {"other.toml": settings.encode()}) / "other.toml"
        failed = run_command("labels", "pull", name, status=status, PIXKILN_CONFIG=str(config))
        assert failed.stderr.count("\n") == 1
        texts.append(failed.stderr)
    shown = "".join([*texts, caplog.text])
    assert token[-30:-4] not in shown and LEGACY_TOKEN[:-1] not in shown
