"""Prefect's server on SQLite. HOST PORT starts the stack's, and a socket a temporary one."""

import asyncio
import os
import random
import socket
import sys
import threading
import time
from typing import Any

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_FLUSH_SECONDS, _TRIES, _BUSY = 0.3, 12, 503


class Patient:
    """SQLite refuses a transaction if another has written since it began, as polling workers do.

    Prefect's Python client then asks again, but its UI gives up, so the server asks again itself.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] == "GET":
            await self._app(scope, receive, send)
            return
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        for tried in range(1, _TRIES + 1):
            if await self._answered(dict(scope), body, receive, send, is_last=tried == _TRIES):
                return
            await asyncio.sleep(random.uniform(0, 0.05 * tried))

    async def _answered(
        self, scope: Scope, body: bytes, receive: Receive, send: Send, *, is_last: bool
    ) -> bool:
        unread, is_busy = [{"type": "http.request", "body": body}], False

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def unless_busy(message: Message) -> None:
            nonlocal is_busy
            is_busy |= message.get("status") == _BUSY and not is_last
            if not is_busy:
                await send(message)

        try:
            await self._app(scope, replay, unless_busy)
        except Exception:  # Raised again after its answer, for the server's log.
            if not is_busy:
                raise
        return not is_busy


def _server(*, temporary: bool, **address: Any) -> uvicorn.Server:
    from prefect.server.api.server import create_app

    app = Patient(create_app(ephemeral=temporary, final=True))
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=3, **address)
    return uvicorn.Server(config)


def serve(host: str, port: str) -> None:
    os.environ.update(
        PREFECT_SERVER_API_HOST=host, PREFECT_SERVER_API_PORT=port, PREFECT_SERVER_UI_API_URL="/api"
    )
    _server(temporary=False, host=host, port=int(port)).run()


def serve_temporarily(descriptor: str) -> None:
    """Until standard input closes."""
    # Task runs and events are written in batches, by default seconds apart.
    for service in ("TASK_RUN_RECORDER", "EVENT_PERSISTER"):
        os.environ[f"PREFECT_SERVER_SERVICES_{service}_FLUSH_INTERVAL"] = "1"
        os.environ[f"PREFECT_SERVER_SERVICES_{service}_BATCH_SIZE"] = "1"
    os.environ["PREFECT_SERVER_UI_ENABLED"] = "false"
    server = _server(temporary=True)

    def end_with_parent() -> None:
        os.read(0, 1)
        time.sleep(_FLUSH_SECONDS)
        server.should_exit = True
        time.sleep(10)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    server.run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    if sys.argv[2:]:
        serve(*sys.argv[1:])
    else:
        serve_temporarily(sys.argv[1])
    os._exit(0)  # Tearing Prefect's modules down would keep the command waiting for seconds.
