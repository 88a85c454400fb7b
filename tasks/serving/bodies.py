"""Finding the images in a request: uploaded files, a raw body, or MLflow's JSON and CSV."""

import asyncio
import csv
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from itertools import islice
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

from pixkiln.model_zoo.errors import ImageError
from pixkiln.model_zoo.images.encoded import WHAT_TO_SEND, file_content
from pixkiln.tasks.serving.decoding import Failure
from pixkiln.tasks.serving.service import Service

FIELD = "image"
_UPLOAD_SECONDS = 120
_JSON_FORMATS = ("dataframe_records", "dataframe_split", "inputs", "instances")
_EXAMPLE = 'For example: {"dataframe_records": [{"image": "BASE64"}]}'
_VALUES_PER_IMAGE = 32
"""A row may have other columns, which are ignored."""


def bad_request(reason: str) -> HTTPException:
    return HTTPException(HTTPStatus.BAD_REQUEST, reason)


@contextmanager
def limited(request: Request, service: Service) -> Iterator[Request]:
    """The request, with limits on its body. Its bytes count towards the queue inside the block."""
    limit_mb = service.limits.request_mb
    deadline = asyncio.get_running_loop().time() + _UPLOAD_SECONDS
    received = 0

    def check_size(size: int) -> None:
        if size > limit_mb * 2**20:
            raise HTTPException(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The request is over {limit_mb:g} MB (serve.request_mb). Send less at a time.",
            )

    async def receive() -> Message:
        nonlocal received
        try:
            async with asyncio.timeout_at(deadline):
                message = await request.receive()
        except TimeoutError:
            reason = f"The request took over {_UPLOAD_SECONDS} s to arrive."
            raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, reason) from None
        size = len(message.get("body", b""))
        check_size(received + size)  # A chunked body states no length.
        service.reserve_bytes(size)
        received += size
        return message

    check_size(int(request.headers.get("content-length", 0)))
    service.check_room(1)
    try:
        yield Request(request.scope, receive)
    finally:
        service.reserve_bytes(-received)


async def uploaded_images(request: Request, max_images: int) -> list[bytes | Failure]:
    if _media_type(request) != "multipart/form-data":
        return [await request.body()]
    # With some room above the limit, a request that is over it gets the queue's own answer.
    async with request.form(max_files=8 * max_images) as form:
        parts = form.getlist(FIELD)
        if not parts:
            raise bad_request(f'The form has no field "{FIELD}". With curl: -F {FIELD}=@photo.jpg')
        text = Failure(f"this is text, and not a file. With curl: -F {FIELD}=@photo.jpg")
        return [text if isinstance(part, str) else await part.read() for part in parts]


async def invocation_images(request: Request, max_images: int) -> list[bytes | Failure]:
    media_type = _media_type(request)
    if media_type not in ("application/json", "text/csv"):
        raise HTTPException(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            f"Send the header Content-Type: application/json, or text/csv. {_EXAMPLE}",
        )
    body = await request.body()
    # Parsing millions of small values would take gigabytes, and hold up all other requests.
    if sum(map(body.count, (b",", b"[", b"{"))) > _VALUES_PER_IMAGE * max_images:
        raise bad_request(f"The request has too many values. {WHAT_TO_SEND} {_EXAMPLE}")
    try:
        is_csv = media_type == "text/csv"
        values = _csv_column(body, max_images + 1) if is_csv else _json_column(json.loads(body))
    except (ValueError, RecursionError, csv.Error) as error:
        raise bad_request(f"The body is not valid {media_type}: {error}") from None
    except (LookupError, TypeError, AttributeError):
        raise bad_request(f'Each row needs the column "{FIELD}". {_EXAMPLE}') from None
    if not values:
        raise bad_request(f"The request has no image. {_EXAMPLE}")
    return [_content_or_failure(value) for value in values]


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _json_column(document: Any) -> list[Any]:
    formats = [name for name in _JSON_FORMATS if isinstance(document, dict) and name in document]
    if len(formats) != 1:
        raise bad_request(f"The JSON needs one of the keys {', '.join(_JSON_FORMATS)}. {_EXAMPLE}")
    data = document[formats[0]]
    if formats[0] == "dataframe_split":
        column = _position_in(data["columns"])
        return [row[column] if isinstance(row, list) else row for row in data["data"]]
    if isinstance(data, dict):
        data = data[FIELD]
    rows = data if isinstance(data, list) else [data]
    return [row[FIELD] if isinstance(row, dict) else row for row in rows]


def _csv_column(body: bytes, max_rows: int) -> list[Any]:
    csv.field_size_limit(max(csv.field_size_limit(), len(body)))
    rows = filter(None, csv.reader(io.StringIO(body.decode("utf-8-sig"), newline="")))
    column = _position_in(next(rows, []))
    return [row[column] for row in islice(rows, max_rows)]


def _position_in(columns: list[str]) -> int:
    return {name: position for position, name in enumerate(columns)}[FIELD]


def _content_or_failure(value: Any) -> bytes | Failure:
    try:
        return file_content(value)
    except ImageError as error:
        return Failure(str(error))
