"""Enough of Google Cloud Storage, as an HTTPS proxy on loopback.

TensorFlow's client uses the JSON API, except to read. obstore uses the XML API.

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
from xml.sax.saxutils import escape

from tests.bucket.namespace import PORT, SETTINGS, require_isolation

BUCKET = "test-bucket"
_PACED_BYTES = 512 << 10


class Request(NamedTuple):
    # read, stat, list, upload, begin, finish or abort (an upload in parts), rewrite, delete, or
    # bucket (its own metadata).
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
        server = Server(("127.0.0.1", PORT), _Handler)
        server.bucket = self
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def reset(self):
        self.objects, self.generation_of, self.uploads, self.log = {}, {}, {}, []
        self.time_of, self.cache_control = {}, {}
        self.configure()

    def configure(self, *faults, latency=0.0, page_size=1000, bandwidth=None, is_public=False):
        """`bandwidth` is the most bytes a second that each connection downloads."""
        self.faults, self.latency, self.page_size = faults, latency, page_size
        self.bandwidth, self.is_public = bandwidth, is_public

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

    def cache_control_of(self, name):
        return self.cache_control[name]

    def put(self, name, data):
        self.time_of[name] = time.time()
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


class Server(http.server.ThreadingHTTPServer):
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
        self.query = dict(parse_qsl(parts.query, keep_blank_values=True))
        self.is_xml = self.headers["Host"].startswith("storage.")
        bucket, self.kind, self.name = (self.xml_route if self.is_xml else self.route)(parts.path)
        time.sleep(self.bucket.latency)
        fault = self.bucket.fault_for(self.kind, self.name)
        self.drops, self.body = fault == "drop", self.read_body()
        token = SETTINGS["GOOGLE_AUTH_TOKEN_FOR_TESTING"]
        is_public = self.bucket.is_public and self.kind in ("read", "stat", "list")
        if self.headers["Authorization"] is None and not is_public:
            self.refuse(403 if self.is_xml else 401, "AccessDenied")
        elif self.headers["Authorization"] not in (None, f"Bearer {token}"):
            self.refuse(401, "AuthenticationRequired")
        elif isinstance(fault, int):
            self.refuse(fault, http.HTTPStatus(fault).phrase.replace(" ", ""))
        elif bucket != BUCKET:
            self.refuse(404, "NoSuchBucket")
        elif self.kind in ("read", "stat", "delete", "rewrite") and not self.exists():
            self.refuse(404, "NoSuchKey")
        else:
            api = "xml" if self.is_xml else "json"
            (getattr(self, f"on_{self.kind}", None) or getattr(self, f"on_{api}_{self.kind}"))()

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def exists(self):
        return self.name in self.bucket.objects

    def xml_route(self, path):
        bucket, _, name = unquote(path[1:]).partition("/")
        if not name:
            return bucket, "list", self.query.get("prefix", "")
        if "uploadId" in self.query:
            return (
                bucket,
                {"PUT": "upload", "POST": "finish", "DELETE": "abort"}[self.command],
                name,
            )
        kinds = {"GET": "read", "PUT": "upload", "POST": "begin", "DELETE": "delete"}
        return bucket, kinds[self.command], name

    def route(self, path):
        bucket, rest = re.fullmatch(r"(?:/upload)?/storage/v1/b/([^/]*)(.*)", path).groups()
        if path.startswith("/upload/"):
            return bucket, "begin" if self.command == "POST" else "upload", self.query["name"]
        if rest == "/o":
            return bucket, "list", self.query.get("prefix", "")
        if not rest.startswith("/o/"):
            return bucket, "bucket", rest
        name = unquote(rest.split("/")[2])
        return bucket, {"GET": "stat", "DELETE": "delete", "POST": "rewrite"}[self.command], name

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def note(self, status, moved):
        with self.bucket.lock:
            self.bucket.log.append(Request(self.kind, self.name, status, moved))

    def refuse(self, status, code):
        if self.is_xml:
            self.reply(status, _xml("Error", Code=code, Message=code).encode())
        else:
            self.reply(status, {"error": {"code": status, "message": code}})

    def reply(self, status, content=b"", **headers):
        is_data = isinstance(content, memoryview)
        data = json.dumps(content).encode() if isinstance(content, dict) else content
        sent = data[: len(data) // 2] if self.drops else data
        self.note(status, len(sent) if is_data else len(self.body))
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

    def version(self):
        generation = self.bucket.generation_of[self.name]
        return {"ETag": f'"{generation}"', "x-goog-generation": generation}

    def on_read(self):
        with self.bucket.lock:
            data, headers = memoryview(self.bucket.objects[self.name]), self.version()
        headers["Last-Modified"] = self.date_time_string(self.bucket.time_of[self.name])
        if not self.headers["Range"]:
            return self.reply(200, data, **headers)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        if first >= len(data):
            return self.refuse(416, "InvalidRange")
        headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        return self.reply(206, data[first : last + 1], **headers)

    def updated(self, name):
        return time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(self.bucket.time_of[name]))

    def on_stat(self):
        size, generation = len(self.bucket.objects[self.name]), self.bucket.generation_of[self.name]
        updated = self.updated(self.name)
        self.reply(200, {"size": str(size), "generation": str(generation), "updated": updated})

    def page(self, after, most):
        """The sizes of its objects, its folders, and the token of the next page if there is one."""
        names = sizes = self.bucket.sizes(self.name)
        if "delimiter" in self.query:
            names = {self.name + re.match(r"[^/]*/?", name[len(self.name) :])[0] for name in names}
        names = sorted(name for name in names if name > self.query.get(after, ""))
        page = names[: min(self.bucket.page_size, int(self.query.get(most, 1000)))]
        folders = [name for name in page if name.endswith("/") and name != self.name]
        folders = folders if "delimiter" in self.query else []
        objects = {name: sizes[name] for name in page if name not in folders}
        return objects, folders, page[-1] if len(page) < len(names) else None

    def on_json_list(self):
        objects, folders, token = self.page("pageToken", "maxResults")
        items = [{"name": name} for name in objects]
        content = {"items": items, "prefixes": folders, "nextPageToken": token}
        self.reply(200, {key: value for key, value in content.items() if value})

    def on_xml_list(self):
        objects, folders, token = self.page("continuation-token", "max-keys")
        parts = [
            _xml("Contents", Key=name, Size=size, LastModified=self.updated(name))
            for name, size in objects.items()
        ]
        parts += [_xml("CommonPrefixes", Prefix=name) for name in folders]
        more = {"NextContinuationToken": token} if token else {}
        self.reply(200, _xml("ListBucketResult", *parts, **more).encode())

    def on_xml_begin(self):
        upload = str(next(self.bucket.generations))
        self.bucket.uploads[upload] = {}
        self.reply(200, _xml("InitiateMultipartUploadResult", UploadId=upload).encode())

    def on_xml_upload(self):
        if self.drops:
            self.close_connection = True
            return self.note(0, len(self.body))
        if "uploadId" in self.query:
            number = int(self.query["partNumber"])
            self.bucket.uploads[self.query["uploadId"]][number] = self.body
            return self.reply(200, ETag=f'"{number}"')
        with self.bucket.lock:
            generation = self.bucket.generation_of[self.name] if self.exists() else 0
            is_met = self.headers["x-goog-if-generation-match"] in (None, str(generation))
            if is_met:
                self.bucket.put(self.name, self.body)
                self.bucket.cache_control[self.name] = self.headers["Cache-Control"]
                version = self.version()
        return self.reply(200, **version) if is_met else self.refuse(412, "PreconditionFailed")

    def on_finish(self):
        parts = self.bucket.uploads.pop(self.query["uploadId"])
        self.bucket.put(self.name, b"".join(parts[number] for number in sorted(parts)))
        content = _xml("CompleteMultipartUploadResult", ETag=self.version()["ETag"])
        self.reply(200, content.encode(), **self.version())

    def on_abort(self):
        del self.bucket.uploads[self.query["uploadId"]]
        self.reply(204)

    def on_json_begin(self):
        path = f"{self.path}&upload_id={next(self.bucket.generations)}"
        self.bucket.uploads[path] = b""
        self.reply(200, Location=f"https://www.googleapis.com{path}")

    def on_json_upload(self):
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
        self.reply(204)

    def on_bucket(self):
        self.reply(200, {"name": BUCKET})


def _xml(tag, *parts, **texts):
    parts = [*parts, *(f"<{name}>{escape(str(text))}</{name}>" for name, text in texts.items())]
    return f"<{tag}>{''.join(parts)}</{tag}>"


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
