"""Stands between a client and MinIO, and makes chosen requests go wrong."""

import contextlib
import http.client
import http.server
import os
import threading
from typing import NamedTuple
from unittest import mock
from urllib.parse import unquote, urlsplit

from tests.bucket import minio
from tests.bucket.namespace import require_isolation
from tests.bucket.server import Server


class Request(NamedTuple):
    # GET, PUT, POST, DELETE, HEAD, or LIST.
    method: str
    # The last part of the object's name.
    name: str
    headers: object


@contextlib.contextmanager
def serving():
    """Sends this process's S3 requests through a server, whose `meddle(request)` may return:

    None                 to pass it on
    (status, code)       to refuse it
    "drop"               to hang up halfway through the answer
    "lose"               to pass it on, and hang up without an answer
    "hang up"            not to pass it on
    """
    require_isolation()
    with Server(("127.0.0.1", 0), _Handler) as server:
        server.meddle, server.requests = lambda _: None, []
        # The region in which it says that the bucket lies.
        server.region = "us-east-1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.endpoint = f"http://127.0.0.1:{server.socket.getsockname()[1]}"
        try:
            with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=server.endpoint):
                yield server
        finally:
            server.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def answer(self):
        parts = urlsplit(self.path)
        method = "LIST" if "list-type" in parts.query else self.command
        request = Request(method, unquote(parts.path).rpartition("/")[2], self.headers)
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.requests.append(request)
        fault = self.server.meddle(request)
        if isinstance(fault, tuple):
            status, code = fault
            data = f"<Error><Code>{code}</Code><Message>A test.</Message></Error>".encode()
            headers = [("Content-Length", len(data))]
        elif fault != "hang up":
            status, headers, data = self.passed_on(body)
        self.close_connection = self.close_connection or isinstance(fault, str)
        if fault in ("lose", "hang up"):
            return
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.send_header("x-amz-bucket-region", self.server.region)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "drop" else data)

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = answer

    def passed_on(self, body):
        """The signature covers the host, so that stays as the client wrote it."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", minio.PORT)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            reply = connection.getresponse()
            data = reply.read()
        left_out = ("transfer-encoding", "content-length", "connection")
        headers = [one for one in reply.getheaders() if one[0].lower() not in left_out]
        return reply.status, [*headers, ("Content-Length", len(data))], data
