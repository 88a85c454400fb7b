"""Runs Prefect's server on SQLite, in a process of its own.

With the arguments HOST PORT, it is the stack's server. With the file descriptor of a listening
socket, it is a temporary server.
"""

import asyncio
import os
import random
import socket
import sys
import threading
import time
from http import HTTPStatus
from typing import Any

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pixkiln.tasks.orchestration.servers.prefect_internals import server_app
from pixkiln.tasks.runtime.machine import collect_garbage_rarely

_MAX_ATTEMPTS = 12
_BACKOFF_SECONDS = 0.05
_FLUSH_SECONDS = 0.3
_SHUTDOWN_TIMEOUT_SECONDS = 10
_SLOWER_SERVICES = ("LATE_RUNS", "PAUSE_EXPIRATIONS", "CLEANUP_RECONCILER")
"""No run waits for these. At Prefect's five seconds, they are much of an idle server's work."""
_SLOWER_LOOP_SECONDS = 60


class RetryWhenBusy:
    """ASGI middleware that retries a request when the database is busy.

    SQLite refuses a transaction if another one has written since it began, and polling workers
    write all the time. Prefect then responds with 503. Its Python client retries, but its UI
    does not, so the server retries the request itself.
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
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            can_retry = attempt < _MAX_ATTEMPTS
            responded = await self._attempt(dict(scope), body, receive, send, can_retry=can_retry)
            if responded:
                return
            await asyncio.sleep(random.uniform(0, _BACKOFF_SECONDS * attempt))

    async def _attempt(
        self, scope: Scope, body: bytes, receive: Receive, send: Send, *, can_retry: bool
    ) -> bool:
        """Handle the request once. Returns False if the response was a 503 and was discarded."""
        body_was_read = False
        discard_response = False

        async def replay_body() -> Message:
            nonlocal body_was_read
            if body_was_read:
                return await receive()
            body_was_read = True
            return {"type": "http.request", "body": body}

        async def send_unless_busy(message: Message) -> None:
            nonlocal discard_response
            if can_retry and message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE:
                discard_response = True
            if not discard_response:
                await send(message)

        try:
            await self._app(scope, replay_body, send_unless_busy)
        except Exception:
            # After it has sent the 503, the app raises the error again for the server's log.
            if not discard_response:
                raise
        return not discard_response


def _create_server(*, temporary: bool, **address: Any) -> uvicorn.Server:
    app = RetryWhenBusy(server_app(temporary=temporary))
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=3, **address)
    return uvicorn.Server(config)


def serve(host: str, port: int) -> None:
    """Serve the API and the UI until a signal stops the process."""
    os.environ["PREFECT_SERVER_API_HOST"] = host
    os.environ["PREFECT_SERVER_API_PORT"] = str(port)
    os.environ["PREFECT_SERVER_UI_API_URL"] = "/api"
    for service in _SLOWER_SERVICES:
        variable = f"PREFECT_SERVER_SERVICES_{service}_LOOP_SECONDS"
        os.environ.setdefault(variable, str(_SLOWER_LOOP_SECONDS))
    _create_server(temporary=False, host=host, port=port).run()


def serve_temporarily(socket_descriptor: int) -> None:
    """Serve the API until the parent process closes this one's stdin, or dies."""
    # By default, task runs and events are written in batches that are seconds apart. This server
    # would exit before it had written the last batch.
    for service in ("TASK_RUN_RECORDER", "EVENT_PERSISTER"):
        os.environ[f"PREFECT_SERVER_SERVICES_{service}_FLUSH_INTERVAL"] = "1"
        os.environ[f"PREFECT_SERVER_SERVICES_{service}_BATCH_SIZE"] = "1"
    os.environ["PREFECT_SERVER_UI_ENABLED"] = "false"
    server = _create_server(temporary=True)
    threading.Thread(target=_exit_when_stdin_closes, args=(server,), daemon=True).start()
    server.run([socket.socket(fileno=socket_descriptor)])


def _exit_when_stdin_closes(server: uvicorn.Server) -> None:
    os.read(sys.stdin.fileno(), 1)
    time.sleep(_FLUSH_SECONDS)
    server.should_exit = True
    time.sleep(_SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    collect_garbage_rarely()
    arguments = sys.argv[1:]
    if len(arguments) == 2:
        serve(host=arguments[0], port=int(arguments[1]))
    else:
        serve_temporarily(socket_descriptor=int(arguments[0]))
    # A normal exit tears down Prefect's modules, which would keep the command waiting for seconds.
    os._exit(0)
