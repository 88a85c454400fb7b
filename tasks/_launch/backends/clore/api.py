"""Clore's HTTP API, within its rate limits. Failures may arrive inside an HTTP 200."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.model_zoo._events import strip_control_characters
from pixkiln.tasks._system.home import home, lock

KEY_VARIABLE = "CLORE_API_KEY"
Order = dict[str, Any]
_GAP_SECONDS = {"request": 1.1, "create": 5.5}
_ANSWER_SECONDS, _TRIES = 20, 5
_DATABASE_FAULT, _BAD_KEY, _RATE_LIMIT = 1, 3, 5


class NoAnswerError(PixkilnError):
    """The request may or may not have been carried out."""


class RefusalError(PixkilnError):
    """The request was not carried out."""


class RateLimitError(RefusalError):
    """It came too soon after another."""


def api_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(f"Set {KEY_VARIABLE} on the worker to your Clore API key.")
    return key


class Clore:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")

    def servers(self) -> list[Any]:
        return self._list("marketplace", "servers")

    def orders(self, *, completed_too: bool = False) -> list[Order]:
        path = "my_orders?return_completed=true" if completed_too else "my_orders"
        orders = (o for o in self._list(path, "orders") if isinstance(o, dict) and "id" in o)
        return [order for order in orders if completed_too or not order.get("expired")]

    def create(self, order: Order, before_sending: Callable[[], object]) -> None:
        """Sent once. The reply does not name the order."""
        self._call("create_order", order, ("create", "request"), before_sending)

    def cancel(self, order_id: int) -> None:
        """Returns only once the order is no longer listed."""
        for _ in range(_TRIES):
            with suppress(NoAnswerError, RefusalError):  # It may have ended already.
                self._call("cancel_order", {"id": order_id})
            if all(order["id"] != order_id for order in self.orders()):
                return
        raise NoAnswerError(f"Clore still lists order {order_id} after {_TRIES} cancellations.")

    def _list(self, path: str, key: str) -> list[Any]:
        for tried in range(1, _TRIES + 1):
            try:
                if isinstance(found := self._call(path).get(key), list):
                    return found
                raise NoAnswerError(f"Clore's reply has no {key}.")
            except (NoAnswerError, RateLimitError) as error:
                fault = str(error)
                time.sleep(tried - 1)
        raise NoAnswerError(fault)

    def _call(
        self,
        path: str,
        body: Order | None = None,
        limits: tuple[str, ...] = ("request",),
        before_sending: Callable[[], object] = lambda: None,
    ) -> dict[str, Any]:
        headers = {} if path == "marketplace" else {"auth": api_key()}
        method, what = "POST" if body else "GET", path.partition("?")[0]
        with lock("clore"):  # The limits hold for all processes of this home together.
            marks = {home() / "locks" / f"clore-{n}.last": _GAP_SECONDS[n] for n in limits}
            for mark, gap in marks.items():
                if mark.exists():
                    time.sleep(min(gap, max(0, mark.stat().st_mtime + gap - time.time())))
            before_sending()
            try:
                reply = httpx.request(
                    method,
                    f"{self._url}/{path}",
                    json=body,
                    headers=headers,
                    timeout=_ANSWER_SECONDS,
                )
            except httpx.HTTPError as error:
                raise NoAnswerError(f"Clore did not answer {what} ({error!r}).") from None
            finally:
                for mark in marks:
                    mark.touch()
        return _checked(reply, what)


def _checked(reply: httpx.Response, what: str) -> dict[str, Any]:
    try:
        answer = dict(reply.json())
    except (ValueError, TypeError):
        answer = {}
    code = answer.get("code")
    if code == 0:
        return answer
    if code == _RATE_LIMIT or reply.status_code == httpx.codes.TOO_MANY_REQUESTS:
        raise RateLimitError(f"Clore limits the rate of {what}.")
    if code == _BAD_KEY:
        raise PixkilnError(f"Clore does not accept the key in {KEY_VARIABLE}.")
    if code in (None, _DATABASE_FAULT) or reply.is_server_error:
        raise NoAnswerError(f"Clore answered {what} with HTTP {reply.status_code}, code {code}.")
    reason = strip_control_characters(str(answer.get("error") or f"code {code}"))
    raise RefusalError(f"Clore refused {what}: {reason:.200}.")
