"""A server that answers Prefect's client as a busy or refusing Prefect Cloud would."""

import json
from contextlib import contextmanager

from prefect.settings import (
    PREFECT_API_URL,
    PREFECT_CLIENT_CSRF_SUPPORT_ENABLED,
    PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED,
    temporary_settings,
)

from tests.support.servers import QuietHandler, serving

CLOUD_PATH = "/api/accounts/a/workspaces/w"


@contextmanager
def prefect_stub(*statuses, path=CLOUD_PATH):
    """Answer with these statuses, and then with empty lists. Yields the paths that were asked."""
    remaining = list(statuses)
    requests = []

    class Handler(QuietHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(self.path.removeprefix(path))
            status = remaining.pop(0) if remaining else 200
            body = json.dumps([] if status == 200 else {"detail": "No."}).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Retry-After", "7")
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST

    with serving(Handler) as address:
        settings = {
            PREFECT_API_URL: address + path,
            PREFECT_CLIENT_CSRF_SUPPORT_ENABLED: False,
            PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED: False,
        }
        with temporary_settings(settings):
            yield requests
