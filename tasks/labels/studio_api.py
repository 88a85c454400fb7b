"""The part of Label Studio's API that `labels push` and `labels pull` use."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any
from urllib.parse import urlsplit

import httpx

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.config.settings import load_settings, settings_path
from pixkiln.tasks.data.formats.label_studio import Task

TOKEN_VARIABLE = "LABEL_STUDIO_API_KEY"
_TIMEOUT_SECONDS = 120
_IMPORT_SECONDS = 600
_PAGE_SIZE = 100
_MAX_TITLE_LENGTH = 50
_MAX_DETAIL_LENGTH = 300


@dataclass(frozen=True, kw_only=True)
class Project:
    """A project that asks for the choices of an image."""

    id: int
    url: str
    interface: str
    """The XML of its labelling interface."""
    control: str
    """The name of the question."""
    image: str
    """The name of the element that shows the image."""
    image_key: str
    """The key of the image's address in a task's data."""
    model_version: str
    """Only predictions of this version are filled in. Empty if it has none yet."""


class Studio:
    def __init__(self, client: httpx.Client, token: str) -> None:
        self.url = str(client.base_url).rstrip("/")
        self._client = client
        self._token = token
        self._is_personal = token.count(".") == 2  # A JWT, which must be exchanged for another.
        self._authorization = "" if self._is_personal else f"Token {token}"

    def project(self, number: int) -> Project:
        return self._as_project(self._call("GET", f"/api/projects/{number}/"))

    def own_project(self, model: str, *, is_audit: bool) -> Project | None:
        """It is known by its description, so people may rename it."""
        projects = self._pages("/api/projects/", "results", "count", ordering="id")
        mark = _description(model, is_audit)
        found = next((each for each in projects if mark in (each["description"] or "")), None)
        return self.project(found["id"]) if found else None

    def create_project(self, model: str, interface: str, *, is_audit: bool) -> Project:
        ending = ": audit" if is_audit else ": review"
        fields = {
            "title": model[: _MAX_TITLE_LENGTH - len(ending)] + ending,
            "description": _description(model, is_audit),
            "label_config": interface,
            "show_collab_predictions": not is_audit,
        }
        return self._as_project(self._call("POST", "/api/projects/", json=fields))

    def update_project(self, project: Project, **fields: object) -> None:
        self._call("PATCH", f"/api/projects/{project.id}/", json=fields)

    def tasks(self, project: Project) -> Iterator[Task]:
        """Unlike an export, this leaves no file on the server."""
        query = {"fields": "all", "resolve_uri": "false"}
        order = json.dumps({"ordering": ["tasks:id"]})
        records = self._pages(
            "/api/tasks/", "tasks", "total", project=project.id, query=order, **query
        )
        return map(Task.model_validate, records)

    def upload(self, project: Project, name: str, content: bytes) -> str:
        """Store an image without making a task of it. Returns its address for a task."""
        answer = self._import(
            project, {"commit_to_project": "false"}, files={name: (name, content)}
        )
        stored = self._call("GET", f"/api/import/file-upload/{answer['file_upload_ids'][0]}")
        return f"{urlsplit(self.url).path}/data/{stored['file']}"

    def add_tasks(self, project: Project, tasks: Sequence[dict[str, Any]]) -> None:
        self._import(project, {}, json=tasks)

    def download(self, address: str) -> bytes | None:
        """None unless the image is on this server, which alone may be sent the token."""
        path = address.removeprefix(self.url).removeprefix(urlsplit(self.url).path)
        response = self._send("GET", path) if path.startswith("/data/") else None
        return response.content if response and response.is_success else None

    def _import(self, project: Project, query: dict[str, str], **body: Any) -> Any:
        """The community edition answers when it is done. The others answer with an id at once."""
        answer = self._call("POST", f"/api/projects/{project.id}/import", params=query, **body)
        path = f"/api/projects/{project.id}/imports/{answer.get('import')}/"
        deadline = time.monotonic() + _IMPORT_SECONDS
        while "import" in answer or answer.get("status", "completed") != "completed":
            if answer.get("status") == "failed" or time.monotonic() > deadline:
                raise PixkilnError(f"An import into {project.url} failed. Push again.")
            time.sleep(0.5)
            answer = self._call("GET", path)
        return answer

    def _as_project(self, record: dict[str, Any]) -> Project:
        url = f"{self.url}/projects/{record['id']}"
        questions = [
            (name, control["inputs"][0], control["to_name"][0])
            for name, control in (record["parsed_label_config"] or {}).items()
            if control["type"] == "Choices" and control["inputs"][0]["type"] == "Image"
        ]
        questions = [each for each in questions if each[0] == "choice"] or questions
        if len(questions) != 1:
            raise InputError(
                f"The labeling interface of {url} needs one <Choices> for its <Image>, or one "
                'named "choice". Change it, or give another project.'
            )
        ((control, shown, image),) = questions
        return Project(
            id=record["id"],
            url=url,
            interface=record["label_config"],
            control=control,
            image=image,
            image_key=shown["value"],
            model_version=record["model_version"] or "",
        )

    def _pages(self, path: str, items: str, total: str, **query: object) -> Iterator[Any]:
        seen = 0
        for page in count(1):
            answer = self._call(
                "GET", path, params={**query, "page": page, "page_size": _PAGE_SIZE}
            )
            yield from answer[items]
            seen += len(answer[items])
            if seen >= answer[total] or not answer[items]:
                return

    def _call(self, method: str, path: str, **request: Any) -> Any:
        return self._read(self._send(method, path, **request))

    def _send(self, method: str, path: str, **request: Any) -> httpx.Response:
        if self._authorization:
            headers = {"Authorization": self._authorization}
            response = self._client.request(method, path, headers=headers, **request)
            # An access token lasts only minutes.
            if response.status_code != httpx.codes.UNAUTHORIZED or not self._is_personal:
                return response
        access = self._read(self._client.post("/api/token/refresh/", json={"refresh": self._token}))
        self._authorization = f"Bearer {access['access']}"
        headers = {"Authorization": self._authorization}
        return self._client.request(method, path, headers=headers, **request)

    def _read(self, response: httpx.Response) -> Any:
        status = response.status_code
        if status == httpx.codes.UNAUTHORIZED:
            legacy = "" if self._is_personal else " Legacy tokens are off unless they are enabled."
            raise InputError(
                f"Label Studio at {self.url} does not accept the token.{legacy} Make a personal "
                f"access token under Account & Settings, and put it in {TOKEN_VARIABLE}."
            )
        try:
            answer = response.json()
        except ValueError:
            advice = "Try again later." if response.is_server_error else "Check label_studio.url."
            raise PixkilnError(
                f"{self.url} answered {status} {response.reason_phrase}, and not as Label Studio "
                f"does. {advice}"
            ) from None
        if response.is_success:
            return answer
        detail = answer.get("validation_errors") or answer.get("detail") or response.reason_phrase
        text = str(detail).replace(self._token, "***")[:_MAX_DETAIL_LENGTH]
        kind = InputError if response.is_client_error else PixkilnError
        raise kind(f"Label Studio refused {response.url.path} with {status}: {text}")


def _description(model: str, is_audit: bool) -> str:
    what = "Audits" if is_audit else "Images to review"
    return f'{what} for the pixkiln model "{model}".'


@contextmanager
def connect() -> Iterator[Studio]:
    settings = load_settings().label_studio
    token = (os.environ.get(TOKEN_VARIABLE) or settings.token.get_secret_value()).strip()
    if not settings.url:
        raise InputError(f"Set url in the table [label_studio] of {settings_path()}.")
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(
            f"Put a Label Studio access token in {TOKEN_VARIABLE}, or as token in the table "
            f"[label_studio] of {settings_path()}."
        )
    with httpx.Client(base_url=settings.url, timeout=_TIMEOUT_SECONDS) as client:
        yield Studio(client, token)
