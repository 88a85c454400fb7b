"""The routes, their OpenAPI description, and who may call them."""

import asyncio
import ipaddress
import secrets
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from http import HTTPStatus
from importlib.metadata import version
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, Path, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pixkiln.model_zoo.card import Decision
from pixkiln.model_zoo.errors import suggest
from pixkiln.model_zoo.model.classifier import Prediction
from pixkiln.tasks.serving import bodies
from pixkiln.tasks.serving.decoding import Failure
from pixkiln.tasks.serving.following import ServedModel
from pixkiln.tasks.serving.service import Service, busy

T = TypeVar("T")
ReadImages = Callable[[Request, int], Awaitable[list[bytes | Failure]]]

TOKEN_VARIABLE = "PIXKILN_SERVE_TOKEN"
_TOP_K = 3
_CLIENT_CLOSED_REQUEST = 499  # As nginx logs it.
_bearer = HTTPBearer(auto_error=False, description=f"The server's {TOKEN_VARIABLE}, if it has one.")


class Ranked(BaseModel):
    label: str
    confidence: float


class Scored(BaseModel):
    label: str
    confidence: float
    top_k: list[Ranked]
    decision: Decision | None
    labels: list[str]


class Unscored(BaseModel):
    error: str


class Answer(BaseModel):
    """One item for each image, in the order of the request."""

    model_version: str
    predictions: list[Scored | Unscored]


class Refusal(BaseModel):
    error_code: str
    message: str


class ModelHealth(BaseModel):
    version: str | None
    device: str | None
    problem: str | None


class Health(BaseModel):
    status: Literal["ok", "degraded", "unavailable"]
    models: dict[str, ModelHealth] = {}


_FILE = {"type": "string", "format": "binary"}
_UPLOADS = {
    "multipart/form-data": {
        "schema": {
            "type": "object",
            "properties": {bodies.FIELD: {"type": "array", "items": _FILE}},
            "required": [bodies.FIELD],
        }
    },
    "application/octet-stream": {"schema": _FILE},
}
_INVOCATIONS = {
    "application/json": {"example": {"dataframe_records": [{bodies.FIELD: "BASE64"}]}},
    "text/csv": {"example": f"{bodies.FIELD}\nBASE64\n"},
}
_ANSWERS: dict[int | str, dict[str, Any]] = {
    200: {"model": Answer, "description": "At least one image has a prediction."},
    400: {"model": Refusal, "description": "The request is malformed, or no image is readable."},
    413: {"model": Refusal, "description": "It is over the limit on bytes, images or pixels."},
    503: {"model": Refusal, "description": "The queue is full, or the model has no version yet."},
    "default": {"model": Refusal, "description": "Any other refusal."},
}


def create_app(service: Service, token: str | None = None) -> FastAPI:
    """Without a token, it answers only requests that are addressed to this machine."""
    app: FastAPI = FastAPIOffline(
        title="pixkiln",
        version=version("pixkiln"),
        summary=f"Serves {', '.join(service.models)}.",
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse_parameter},
    )

    async def is_trusted(
        request: Request, sent: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
    ) -> bool:
        if token is None:
            _check_is_local(request)
            return True
        sent_token = sent.credentials.encode("latin-1") if sent else b""
        return secrets.compare_digest(sent_token, token.encode())

    async def require_trust(trusted: Annotated[bool, Depends(is_trusted)]) -> None:
        if not trusted:
            reason = "Send the server's token, in the header Authorization: Bearer TOKEN"
            raise HTTPException(HTTPStatus.UNAUTHORIZED, reason, {"WWW-Authenticate": "Bearer"})

    def post(path: str, content: dict[str, Any]) -> Callable[[Any], Any]:
        return app.post(
            path,
            dependencies=[Depends(require_trust)],
            responses=_ANSWERS,
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )

    @post("/models/{name:path}/predict", _UPLOADS)
    async def predict(
        request: Request,
        name: Annotated[str, Path(json_schema_extra={"enum": list(service.models)})],
        top_k: Annotated[int, Query(ge=1, description="How many labels to list.")] = _TOP_K,
    ) -> Response:
        """Classify the files in the form's field `image`, or one file that is the whole body."""
        if name not in service.models:
            hint = suggest(name, service.models)
            raise HTTPException(HTTPStatus.NOT_FOUND, f'"{name}" is not served here.{hint}')
        return await _answer(service, service.models[name], request, bodies.uploaded_images, top_k)

    @post("/invocations", _INVOCATIONS)
    async def invocations(request: Request) -> Response:
        """MLflow's protocol, if one model is served. An image is base64 text, or a data URI."""
        if len(service.models) != 1:
            count = "Several" if service.models else "No"
            raise bodies.bad_request(f"{count} models are served, so use /models/NAME/predict.")
        (model,) = service.models.values()
        return await _answer(service, model, request, bodies.invocation_images, _TOP_K)

    @app.get("/ping", include_in_schema=False)  # MLflow's clients ask this.
    @app.get("/health", responses={503: {"model": Health, "description": "No model is loaded."}})
    async def health(response: Response, trusted: Annotated[bool, Depends(is_trusted)]) -> Health:
        """Readiness, and each model's version. A caller without the token gets only `status`."""
        models = {name: _health_of(model) for name, model in service.models.items()}
        report = Health(status="ok", models=models if trusted else {})
        if not any(model.version for model in models.values()):
            report.status = "unavailable"
            response.status_code = HTTPStatus.SERVICE_UNAVAILABLE
        elif any(model.problem for model in models.values()):
            report.status = "degraded"
        return report

    @app.get("/metrics", dependencies=[Depends(require_trust)], response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Metrics for Prometheus."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def start_page() -> Response:
        return RedirectResponse("docs")

    return app


def _is_loopback(host: str) -> bool:
    """`request.url` would not do: it takes the server's own address for a Host that looks odd."""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    return False


def _check_is_local(request: Request) -> None:
    """Any web page can make its visitor's browser call a port on loopback.

    The browser then names the page in Origin, or, after DNS rebinding, in Host.
    """
    origin = request.headers.get("origin")
    host = request.headers.get("host", "localhost")  # A browser always sends it.
    is_own_page = origin is None or origin.partition("://")[2] == host
    if not (is_own_page and _is_loopback(host)):
        raise HTTPException(
            HTTPStatus.FORBIDDEN,
            f"Without {TOKEN_VARIABLE}, this server answers only requests to localhost, and none "
            "from another site's page.",
        )


def _health_of(model: ServedModel) -> ModelHealth:
    current = model.current
    version, device = (current.version, current.device) if current else (None, None)
    return ModelHealth(version=version, device=device, problem=model.problem)


async def _answer(
    service: Service, model: ServedModel, request: Request, read_images: ReadImages, top_k: int
) -> Response:
    start = time.perf_counter()
    status: int = HTTPStatus.INTERNAL_SERVER_ERROR
    try:
        response = await _predict(service, model, request, read_images, top_k)
        status = response.status_code
        return response
    except HTTPException as refusal:
        status = refusal.status_code
        raise
    except ClientDisconnect:
        status = _CLIENT_CLOSED_REQUEST
        return Response(status_code=status)
    finally:
        service.metrics.requests.labels(model.name, int(status)).inc()
        service.metrics.seconds.labels(model.name).observe(time.perf_counter() - start)


async def _predict(
    service: Service, model: ServedModel, request: Request, read_images: ReadImages, top_k: int
) -> Response:
    with bodies.limited(request, service) as limited_request:
        images = await read_images(limited_request, service.limits.queue_images)
        current = model.current
        if current is None:
            raise busy(f'"{model.name}" has no version to serve yet. {model.problem}')
        results = await _while_connected(request, service.predict(current, images, top_k))

    for result in results:
        outcome = "error" if isinstance(result, Failure) else result.decision or "scored"
        service.metrics.images.labels(model.name, outcome).inc()
    answer = {"model_version": current.version, "predictions": list(map(_record, results))}
    failures = [result for result in results if isinstance(result, Failure)]
    if len(failures) < len(results):
        return JSONResponse(answer)
    status = failures[0].status
    return JSONResponse(_refusal(status, failures[0].error) | answer, status)


async def _while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """The images of a client that hangs up leave the queue."""
    working = asyncio.create_task(work)
    hanging_up = asyncio.ensure_future(request.receive())  # The body has been read.
    try:
        await asyncio.wait((working, hanging_up), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        hanging_up.cancel()


def _record(result: Prediction | Failure) -> dict[str, Any]:
    """As `pixkiln predict --json` has it."""
    if isinstance(result, Failure):
        return {"error": result.error}
    top_k = [{"label": label, "confidence": round(value, 6)} for label, value in result.top_k]
    return vars(result) | {"confidence": round(result.confidence, 6), "top_k": top_k}


def _refusal(status: int, message: str) -> dict[str, Any]:
    """The form of MLflow's errors."""
    return {"error_code": HTTPStatus(status).name, "message": message}


async def _refuse(_request: Request, error: HTTPException) -> Response:
    return JSONResponse(_refusal(error.status_code, error.detail), error.status_code, error.headers)


async def _refuse_parameter(request: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    return await _refuse(request, bodies.bad_request(f"{first['loc'][-1]}: {first['msg']}."))
