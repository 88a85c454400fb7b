"""A server that answers Prefect's client as a busy or refusing Prefect Cloud would."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prefect.settings import (
    PREFECT_API_URL,
    PREFECT_CLIENT_CSRF_SUPPORT_ENABLED,
    PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED,
    temporary_settings,
)

CLOUD_PATH = "/api/accounts/a/workspaces/w"


@contextmanager
def prefect_stub(*statuses, path=CLOUD_PATH):
    """Answer with these statuses, and then with empty lists. Yields the paths that were asked."""
    remaining = list(statuses)
    requests = []

    class Handler(BaseHTTPRequestHandler):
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

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        settings = {
            PREFECT_API_URL: f"http://127.0.0.1:{server.server_port}{path}",
            PREFECT_CLIENT_CSRF_SUPPORT_ENABLED: False,
            PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED: False,
        }
        try:
            with temporary_settings(settings):
                yield requests
        finally:
            server.shutdown()
