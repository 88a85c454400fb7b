"""`pixkiln serve`."""

import os
import signal
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from cyclopts import Parameter, validators

from pixkiln.deployments.cli.options import Json, show
from pixkiln.model_zoo.errors import InputError

_MAX_PIXELS = 100_000_000
"""Decoding that many takes about a gigabyte, and each core may be doing so."""
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and load balancers keep a connection, so none is closed as they use it."""
_STOP_SECONDS = 25


def serve(
    *models: str,
    file: Annotated[
        Path | None,
        Parameter(
            name="--models",
            help="A models.toml. Serves each of its models, as soon as that has a champion.",
        ),
    ] = None,
    host: Annotated[
        str,
        Parameter(help="The address to listen on. Any but loopback needs PIXKILN_SERVE_TOKEN."),
    ] = "127.0.0.1",
    port: Annotated[
        int, Parameter(help="0 takes a free one.", validator=validators.Number(gte=0, lte=65535))
    ] = 8000,
    json: Json = False,
) -> None:
    """Serve models over HTTP, and follow their promotions and rollbacks.

    Each of MODELS is NAME (its champion), NAME@alias, NAME/3 or a folder.

    Examples:
      pixkiln serve tiles
      pixkiln serve tiles leaves@challenger --port 9000
    """
    from pixkiln.tasks.config.settings import load_settings  # Slow to import.

    if not models and not file:
        raise InputError("Give a model to serve, as in: pixkiln serve tiles")
    awaited = _names_in(file) if file else []
    limits = load_settings().serve
    token = os.environ.get("PIXKILN_SERVE_TOKEN", "").strip() or None
    if not os.environ.get("PIXKILN_MAX_PIXELS", "").strip():
        os.environ["PIXKILN_MAX_PIXELS"] = str(_MAX_PIXELS)
    _choose_registry()

    with _bind(host, port, has_token=token is not None) as listener, suppress(KeyboardInterrupt):
        # uvicorn first answers the requests that it has, and then raises the signal again.
        signal.signal(signal.SIGTERM, signal.default_int_handler)

        import uvicorn

        from pixkiln.model_zoo.images.decoder import max_pixels
        from pixkiln.tasks.serving.app import create_app  # These import torch.
        from pixkiln.tasks.serving.service import Service

        max_pixels()
        with Service(limits).running(models, awaited) as service:
            served = service.models
            config = uvicorn.Config(
                create_app(service, token),
                ws="none",
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=_STOP_SECONDS,
            )
            url = _listen(listener)
            versions = {
                name: model.current and model.current.version for name, model in served.items()
            }
            lines = (f"{url}/models/{quote(name, '/@')}/predict" for name in served)
            show(json, {"url": url, "models": versions}, *lines, f"Try it at {url}/docs")
            uvicorn.Server(config).run([listener])


def _names_in(file: Path) -> list[str]:
    """Only the names are read, so that a mistake in how a model is trained stops no server."""
    from pixkiln.tasks.config.documents import read_document  # Imports pydantic.

    tables = read_document(file, ".toml").get("models")
    if not isinstance(tables, dict):
        raise InputError(f"{file} has no table [models.NAME].")
    return list(tables)


def _choose_registry() -> None:
    """The stack's MLflow serves the home's store. Reading that directly outlasts `pixkiln down`."""
    from pixkiln.deployments.stack.connect import use_servers  # These import psutil.
    from pixkiln.tasks.orchestration.servers.state import MLFLOW_VARIABLE, Stack

    use_servers()
    if Stack.read().is_local_address("mlflow", os.environ.get(MLFLOW_VARIABLE)):
        del os.environ[MLFLOW_VARIABLE]


def _bind(host: str, port: int, *, has_token: bool) -> socket.socket:
    """This comes before the models load, so that a mistake shows at once."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found)  # For localhost, that is IPv4.
        if not has_token and not ip_address(address[0]).is_loopback:
            raise InputError(
                f"Other machines can reach {host}, so set PIXKILN_SERVE_TOKEN to a secret that "
                "clients must send."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    return listener


def _listen(listener: socket.socket) -> str:
    """Returns the URL."""
    host, port, *_ = listener.getsockname()
    try:
        listener.listen()
    except OSError as error:  # Another server has taken the port meanwhile.
        raise _cannot_listen(host, port, error) from None
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _cannot_listen(host: str, port: int, error: Exception) -> InputError:
    reason = getattr(error, "strerror", None) or error
    return InputError(f"Cannot listen on {host}, port {port}: {reason}. Change --host or --port.")
