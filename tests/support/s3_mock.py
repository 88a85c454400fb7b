"""A scripted S3 server on loopback, for what Amazon's S3 does and MinIO does not."""

from contextlib import contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

from tests.support.servers import QuietHandler, serving

_PAGE_KEYS = 8


def error(status, code, message="no", **headers):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return status, body.encode(), headers


@contextmanager
def s3_mock(objects, intercept=lambda request: None):
    """Serve `objects` from any bucket, listed in the dict's order. Yields the address and requests.

    `intercept(request)` may return a status, a body and headers to answer with instead.
    """
    requests = []

    class Handler(QuietHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            url = urlsplit(self.path)
            request = SimpleNamespace(
                method=self.command,
                key=url.path[1:].partition("/")[2],
                query=dict(parse_qsl(url.query, keep_blank_values=True)),
                headers=self.headers,
                body=self.rfile.read(int(self.headers.get("Content-Length", 0))),
            )
            requests.append(request)
            status, body, headers = intercept(request) or _usual_answer(objects, request)
            self.send_response(status)
            usual = {"Content-Length": len(body), "ETag": '"1"', "Connection": "close"}
            for name, value in (usual | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                with suppress(ConnectionError):
                    self.wfile.write(body)

        do_GET = do_HEAD = do_PUT = answer

    with serving(Handler) as address:
        yield address, requests


def _usual_answer(objects, request):
    if request.method == "PUT":
        return 200, b"", {}
    if "list-type" in request.query:
        return 200, _listing(objects, request.query).encode(), {}
    if request.key in objects:
        return 200, objects[request.key], {}
    return error(404, "NoSuchKey")


def _listing(objects, query):
    keys = [key for key in objects if key.startswith(query.get("prefix", ""))]
    start = int(query.get("continuation-token", 0))
    end = start + _PAGE_KEYS
    items = "".join(
        f'<Contents><Key>{key}</Key><Size>{len(objects[key])}</Size><ETag>"1"</ETag></Contents>'
        for key in keys[start:end]
    )
    if end < len(keys):
        items += "<IsTruncated>true</IsTruncated>"
        items += f"<NextContinuationToken>{end}</NextContinuationToken>"
    return f"<ListBucketResult>{items}</ListBucketResult>"
