"""A real Label Studio server on loopback, which calls nobody."""

import subprocess
from contextlib import contextmanager, suppress

import httpx

from tests.support.site import free_port, wait_for

USER = "lead@localhost"
PASSWORD = "testing-secret"
LEGACY_TOKEN = "0123456789abcdef-legacy"


@contextmanager
def label_studio(python, folder):
    """Yields a client that is logged in. Legacy tokens are enabled."""
    port = free_port()
    command = [python, "-m", "label_studio.server", "start", "--no-browser", "--data-dir", folder]
    command += ["--internal-host", "127.0.0.1", "--port", str(port), "--enable-legacy-api-token"]
    command += ["--username", USER, "--password", PASSWORD, "--user-token", LEGACY_TOKEN]
    environment = {
        "HOME": str(folder),
        "COLLECT_ANALYTICS": "false",
        "LATEST_VERSION_CHECK": "false",
        "FEATURE_FLAGS_OFFLINE": "true",
        "SENTRY_DSN": "",
        "FRONTEND_SENTRY_DSN": "",
    }
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    headers = {"Authorization": f"Token {LEGACY_TOKEN}"}
    url = f"http://127.0.0.1:{port}"
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:

            def is_up():
                assert process.poll() is None, (folder / "server.log").read_text()
                with suppress(httpx.TransportError):
                    return client.get("/api/projects/").is_success

            wait_for(is_up, 900, "Label Studio")
            yield client
    finally:
        process.kill()
        process.wait()
