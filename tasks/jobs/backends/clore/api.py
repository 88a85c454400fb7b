"""A client for Clore's HTTP API that keeps within its rate limits.

Clore can report a failure inside an HTTP 200, so the `code` of each reply is checked.
"""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.model_zoo.events import strip_control_characters
from pixkiln.tasks.runtime.home import home, lock
from pixkiln.tasks.runtime.retries import retry

KEY_VARIABLE = "CLORE_API_KEY"
Order = dict[str, Any]

_RATE_LIMIT_SECONDS = {"request": 1.1, "create": 5.5}
"""The rate limits: the minimum time between any two requests, and between two new orders."""
_TIMEOUT_SECONDS = 20
_MAX_TRIES = 5

# Values of `code` in a reply.
_SUCCESS = 0
_DATABASE_ERROR = 1
_BAD_KEY = 3
_RATE_LIMITED = 5


class NoAnswerError(PixkilnError):
    """No usable reply came, so the request may or may not have been carried out."""


class RefusalError(PixkilnError):
    """Clore refused the request, so it was certainly not carried out."""


class RateLimitError(RefusalError):
    """Clore refused the request because it came too soon after another."""


def api_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(f"Set {KEY_VARIABLE} on the worker to your Clore API key.")
    return key


def read_field(record: Any, *keys: str) -> Any:
    """A nested field of a reply, or None. Every field of a reply is treated as optional."""
    for key in keys:
        if not isinstance(record, dict):
            return None
        record = record.get(key)
    return record


def read_number(record: Any, *keys: str) -> float:
    """A nested field of a reply, or 0 if that is not a positive, finite number."""
    try:
        value = float(read_field(record, *keys))
    except (TypeError, ValueError, OverflowError):
        return 0
    return value if 0 < value < math.inf else 0


class CloreClient:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")

    def servers(self) -> list[Any]:
        """Every server on the marketplace. This needs no API key."""
        return self._get_list("marketplace", "servers")

    def balance(self, currency: str) -> float:
        """The coins in one of the account's wallets."""
        for wallet in self._get_list("wallets", "wallets"):
            if read_field(wallet, "name") == currency:
                return read_number(wallet, "balance")
        return 0

    def spot_market(self, server: int) -> Any:
        """The bids on one server, or None if Clore does not tell."""
        try:
            return self._request(f"spot_marketplace?market={server}").get("market")
        except (NoAnswerError, RefusalError):
            return None

    def open_orders(self) -> list[Order]:
        return [order for order in self._get_orders("my_orders") if not order.get("expired")]

    def all_orders(self) -> list[Order]:
        """The account's orders, including those that have ended."""
        return self._get_orders("my_orders?return_completed=true")

    def create(self, order: Order, before_sending: Callable[[], object]) -> None:
        """Send the order once, with no retry. The reply does not contain the new order's id."""
        self._request("create_order", order, ("create", "request"), before_sending)

    def cancel(self, order_id: int) -> None:
        """Cancel the order, and return only once Clore no longer lists it as open."""
        for _ in range(_MAX_TRIES):
            with suppress(NoAnswerError, RefusalError):  # It may have ended already.
                self._request("cancel_order", {"id": order_id})
            if all(order["id"] != order_id for order in self.open_orders()):
                return
        raise NoAnswerError(f"Clore still lists order {order_id} after {_MAX_TRIES} cancellations.")

    def _get_orders(self, path: str) -> list[Order]:
        orders = self._get_list(path, "orders")
        return [order for order in orders if isinstance(order, dict) and "id" in order]

    def _get_list(self, path: str, key: str) -> list[Any]:
        """The list under `key` in the reply. The request changes nothing, so it can be retried."""

        def get_once() -> list[Any]:
            items = self._request(path).get(key)
            if not isinstance(items, list):
                raise NoAnswerError(f"Clore's reply has no {key}.")
            return items

        try:
            return retry(
                get_once,
                lambda error: isinstance(error, NoAnswerError | RefusalError),
                attempts=_MAX_TRIES,
                pause=lambda failures, error: failures - 1,
            )
        except RefusalError as error:
            # A caller would take a RefusalError to mean that its order was refused.
            raise NoAnswerError(str(error)) from None

    def _request(
        self,
        path: str,
        body: Order | None = None,
        rate_limits: tuple[str, ...] = ("request",),
        before_sending: Callable[[], object] = lambda: None,
    ) -> dict[str, Any]:
        """Wait for the `rate_limits`, call `before_sending`, and then send one request."""
        headers = {} if path == "marketplace" else {"auth": api_key()}
        method = "POST" if body else "GET"
        url = f"{self._url}/{path}"
        endpoint = path.partition("?")[0]
        with lock("clore"):  # The limits hold for all processes of this home together.
            for limit in rate_limits:
                _wait_for_rate_limit(limit)
            before_sending()
            try:
                response = httpx.request(
                    method, url, json=body, headers=headers, timeout=_TIMEOUT_SECONDS
                )
            except httpx.HTTPError as error:
                raise NoAnswerError(f"Clore did not answer {endpoint} ({error!r}).") from None
            finally:
                for limit in rate_limits:
                    _last_request_file(limit).touch()
        return _parse_reply(response, endpoint)


def _last_request_file(limit: str) -> Path:
    """A file whose modification time is that of the last request under this rate limit."""
    return home() / "locks" / f"clore-{limit}.last"


def _wait_for_rate_limit(limit: str) -> None:
    last_request = _last_request_file(limit)
    if last_request.exists():
        gap = _RATE_LIMIT_SECONDS[limit]
        remaining = last_request.stat().st_mtime + gap - time.time()
        time.sleep(min(gap, max(0, remaining)))


def _parse_reply(response: httpx.Response, endpoint: str) -> dict[str, Any]:
    """Return a successful reply's body, or raise the error that says what kind of failure it is."""
    try:
        reply = dict(response.json())
    except (ValueError, TypeError):
        reply = {}
    code = reply.get("code")
    status = response.status_code
    if code == _SUCCESS:
        return reply
    if code == _RATE_LIMITED or status == httpx.codes.TOO_MANY_REQUESTS:
        raise RateLimitError(f"Clore's rate limit for {endpoint} was reached.")
    if code == _BAD_KEY:
        raise PixkilnError(f"Clore does not accept the key in {KEY_VARIABLE}.")
    if code in (None, _DATABASE_ERROR) or response.is_server_error:
        raise NoAnswerError(f"Clore answered {endpoint} with HTTP {status}, code {code}.")
    reason = strip_control_characters(str(reply.get("error") or f"code {code}"))
    raise RefusalError(f"Clore refused {endpoint}: {reason:.200}.")
