"""Enough of Google Cloud Storage for TensorFlow's client, as an HTTPS proxy on loopback.

To run a command beside an empty bucket, whose URL it gets as $BUCKET:

    python -m tests.bucket.namespace python -m tests.bucket.server COMMAND ...
"""

import contextlib
import http.server
import itertools
import json
import os
import re
import socket
import ssl
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.bucket.namespace import PORT, SETTINGS, require_isolation

BUCKET = "test-bucket"
_PACED_BYTES = 512 << 10


class Request(NamedTuple):
    # read, stat, list, begin (an upload), upload, rewrite, delete, or bucket (its own metadata).
    kind: str
    name: str
    status: int
    # Of objects' contents, in either direction.
    bytes: int


@dataclass
class Fault:
    """Answers requests of one kind with a status, or with "drop": half of the body and no more."""

    kind: str
    reply: int | str
    times: int = 1
    # How many such requests pass first, and the pattern that their object's name must hold.
    after: int = 0
    name: str = ""


class Bucket:
    """The server's state. A test calls these methods through a proxy, from another process."""

    def __init__(self):
        require_isolation()
        self.lock, self.generations = threading.Lock(), itertools.count(1)
        self.reset()
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(os.environ["CURL_CA_BUNDLE"])
        server = _Server(("127.0.0.1", PORT), _Handler)
        server.bucket = self
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def reset(self):
        self.objects, self.generation_of, self.uploads, self.log = {}, {}, {}, []
        self.configure()

    def configure(self, *faults, latency=0.0, page_size=1000, bandwidth=None):
        """`bandwidth` is the most bytes a second that each connection downloads."""
        self.faults, self.latency, self.page_size = faults, latency, page_size
        self.bandwidth = bandwidth

    def url(self, name):
        return f"gs://{BUCKET}/{name}"

    def take_requests(self):
        """The requests since the last call."""
        with self.lock:
            log, self.log = self.log, []
        return log

    def sizes(self, prefix=""):
        objects = self.objects.copy().items()
        return {name: len(data) for name, data in objects if name.startswith(prefix)}

    def get(self, name):
        return bytes(self.objects[name])

    def put(self, name, data):
        self.generation_of[name], self.objects[name] = next(self.generations), data

    def put_folder(self, prefix, folder):
        for path in Path(folder).iterdir():
            self.put(f"{prefix}/{path.name}", path.read_bytes())

    def delete(self, name):
        del self.objects[name]

    def fault_for(self, kind, name):
        with self.lock:
            for fault in self.faults:
                if fault.kind == kind and fault.times and re.search(fault.name, name):
                    if not fault.after:
                        fault.times -= 1
                        return fault.reply
                    fault.after -= 1
        return None


class _Manager(BaseManager):
    pass


_Manager.register("Bucket", Bucket)


@contextlib.contextmanager
def serving():
    """Gives a `Bucket`, which is the only source of gs:// URLs. Refuses outside the namespace."""
    require_isolation()
    with _Manager(ctx=get_context("spawn")) as manager:
        yield manager.Bucket()


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def server_bind(self):
        # The base class would look up this host's name.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        # A client may hang up at any point.
        with contextlib.suppress(OSError):
            super().handle()
        self.connection.close()

    def do_CONNECT(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        self.rfile.close()
        self.request = self.server.bucket.tls.wrap_socket(self.connection, server_side=True)
        self.setup()
        self.close_connection = False

    def answer(self):
        self.bucket, parts = self.server.bucket, urlsplit(self.path)
        self.query = dict(parse_qsl(parts.query))
        self.kind, self.name = self.route(parts.path)
        time.sleep(self.bucket.latency)
        fault = self.bucket.fault_for(self.kind, self.name)
        self.drops, self.body = fault == "drop", self.read_body()
        token = SETTINGS["GOOGLE_AUTH_TOKEN_FOR_TESTING"]
        if self.headers["Authorization"] != f"Bearer {token}":
            self.reply(401)
        elif isinstance(fault, int):
            self.reply(fault)
        elif self.kind in ("read", "stat", "delete", "rewrite") and not self.exists():
            self.reply(404)
        else:
            getattr(self, f"on_{self.kind}")()

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def exists(self):
        return self.name in self.bucket.objects

    def route(self, path):
        if self.headers["Host"].startswith("storage."):
            return "read", unquote(path.removeprefix(f"/{BUCKET}/"))
        if path.startswith("/upload/"):
            return "begin" if self.command == "POST" else "upload", self.query["name"]
        rest = path.removeprefix(f"/storage/v1/b/{BUCKET}")
        if rest == "/o":
            return "list", self.query.get("prefix", "")
        if not rest.startswith("/o/"):
            return "bucket", rest
        name = unquote(rest.split("/")[2])
        return {"GET": "stat", "DELETE": "delete", "POST": "rewrite"}[self.command], name

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def reply(self, status, content=None, **headers):
        is_data = isinstance(content, memoryview)
        data = content if is_data else json.dumps(content or {}).encode()
        sent = data[: len(data) // 2] if self.drops else data
        moved = len(sent) if is_data else len(self.body)
        with self.bucket.lock:
            self.bucket.log.append(Request(self.kind, self.name, status, moved))
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.write_paced(sent)
        self.close_connection = self.close_connection or self.drops

    def write_paced(self, data):
        """A client that stops reading for a while cannot make up for it afterwards."""
        if not self.bucket.bandwidth:
            self.wfile.write(data)
            return
        due = time.monotonic()
        for start in range(0, len(data), _PACED_BYTES):
            piece = data[start : start + _PACED_BYTES]
            due = max(due + len(piece) / self.bucket.bandwidth, time.monotonic())
            time.sleep(max(0, due - time.monotonic()))
            self.wfile.write(piece)

    def on_read(self):
        data = memoryview(self.bucket.objects[self.name])
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        if first >= len(data):
            self.reply(416)
        else:
            self.reply(206, data[first : last + 1])

    def on_stat(self):
        size, generation = len(self.bucket.objects[self.name]), self.bucket.generation_of[self.name]
        updated = "2026-01-01T00:00:00.000Z"
        self.reply(200, {"size": str(size), "generation": str(generation), "updated": updated})

    def on_list(self):
        names = set(self.bucket.sizes(self.name))
        if "delimiter" in self.query:
            names = {self.name + re.match(r"[^/]*/?", name[len(self.name) :])[0] for name in names}
        names = sorted(name for name in names if name > self.query.get("pageToken", ""))
        page = names[: min(self.bucket.page_size, int(self.query.get("maxResults", 1000)))]
        folders = [name for name in page if name.endswith("/") and name != self.name]
        content = {"items": [{"name": name} for name in page if name not in folders]}
        content["prefixes"] = folders
        if len(page) < len(names):
            content["nextPageToken"] = page[-1]
        self.reply(200, content)

    def on_begin(self):
        path = f"{self.path}&upload_id={next(self.bucket.generations)}"
        self.bucket.uploads[path] = b""
        self.reply(200, Location=f"https://www.googleapis.com{path}")

    def on_upload(self):
        uploads = self.bucket.uploads
        if self.path not in uploads:
            return self.reply(200)
        first, total = re.match(r"bytes (\d+|\*).*/(\d+)", self.range_sent()).groups()
        if self.drops:
            self.body = self.body[: len(self.body) // 2]
        if first != "*":
            uploads[self.path] = uploads[self.path][: int(first)] + self.body
        held = len(uploads[self.path])
        if held == int(total):
            self.bucket.put(self.name, uploads.pop(self.path))
            return self.reply(200)
        return self.reply(308, **({"Range": f"bytes=0-{held - 1}"} if held else {}))

    def range_sent(self):
        return self.headers["Content-Range"] or "bytes 0-0/0"

    def on_rewrite(self):
        target = unquote(urlsplit(self.path).path.rsplit("/", 1)[1])
        self.bucket.put(target, self.bucket.objects[self.name])
        self.reply(200, {"done": True})

    def on_delete(self):
        self.bucket.delete(self.name)
        self.reply(200)

    def on_bucket(self):
        self.reply(200, {"name": BUCKET})


def _run_beside_a_bucket(command):
    with serving() as bucket:
        done = subprocess.run(command, env={**os.environ, "BUCKET": f"gs://{BUCKET}"})
        requests = bucket.take_requests()
    received = sum(request.bytes for request in requests if request.kind == "upload")
    served = sum(request.bytes for request in requests if request.kind == "read")
    print(f"gs://{BUCKET} received {received:,} bytes and served {served:,}.")
    return done.returncode


if __name__ == "__main__":
    sys.exit(_run_beside_a_bucket(sys.argv[1:]))
