"""Web and S3 servers on loopback."""

import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
from botocore.config import Config

from tests.support.site import SCRIPTS, free_port, wait_for


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving(handler):
    """Answer requests with this class, in threads. Yields the address."""

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def web_server(files, script=(), validators=None):
    """Serve `files` by path. Yields the address, and a list of the requests received.

    Each item of `script` injects a fault into one response: a status code, "cut" to stop halfway
    through the file, or "no range" to ignore the Range header. `validators` are headers to send in
    place of an ETag that follows the content. A key of `files` may include the query.
    """
    faults = list(script)
    requests = []

    class Handler(QuietHandler):
        def do_GET(self):
            byte_range = self.headers["Range"]
            requests.append((self.path, byte_range))
            content = files.get(self.path, files.get(self.path.partition("?")[0]))
            if content is None:
                self.send_error(404)
                return
            fault = faults.pop(0) if faults and content else None
            if isinstance(fault, int):
                self.send_error(fault)
                return
            start = 0
            if byte_range and fault != "no range":
                start = int(byte_range.removeprefix("bytes=").removesuffix("-"))
            end = len(content) // 2 if fault == "cut" else len(content)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(content) - start))
            for name, value in (validators or {"ETag": str(hash(content))}).items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(content[start:end])

        def do_POST(self):
            requests.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with serving(Handler) as address:
        yield address, requests


@contextmanager
def s3_server(folder, minio=None):
    """An S3 server with the bucket "photos": MinIO if its path is given, and otherwise moto.

    Yields the address and a boto3 client.
    """
    port = free_port()
    environment = {"MINIO_ROOT_USER": "testing", "MINIO_ROOT_PASSWORD": "testing-secret"}
    if minio:
        command = [minio, "server", str(folder / "minio"), "--address", f"127.0.0.1:{port}"]
        environment |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(folder)}
    else:
        command = [SCRIPTS / "moto_server", "-H", "127.0.0.1", "-p", str(port)]
    address = f"http://127.0.0.1:{port}"
    config = Config(retries={"max_attempts": 0}, max_pool_connections=16)
    client = boto3.client("s3", endpoint_url=address, config=config)

    def create_bucket():
        with suppress(Exception):
            return client.create_bucket(Bucket="photos")

    with (folder / "s3.log").open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        wait_for(create_bucket, 60, "S3 server")
        yield address, client
    finally:
        process.kill()
        process.wait()


def upload(client, files, prefix=""):
    for name, content in files.items():
        client.put_object(Bucket="photos", Key=prefix + name, Body=content)
