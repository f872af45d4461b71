"""A real S3 server, MinIO, inside the loopback-only namespace. `make programs` installs it.

To run a command beside an empty bucket, whose URL it gets as $BUCKET:

    python -m tests.bucket.namespace python -m tests.bucket.minio COMMAND ...
"""

import contextlib
import http.client
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from tests.bucket.namespace import ROOT, require_isolation
from tests.bucket.server import BUCKET

PROGRAMS = ROOT / ".programs/bin"
PORT = 9000
ENDPOINT, KEY, SECRET = f"http://127.0.0.1:{PORT}", "test-key", "test-secret"
SETTINGS = {
    "AWS_ENDPOINT_URL": ENDPOINT,
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    # For rclone, the bucket is minio:test-bucket.
    "RCLONE_CONFIG": os.devnull,
    "RCLONE_CONFIG_MINIO_TYPE": "s3",
    "RCLONE_CONFIG_MINIO_PROVIDER": "Minio",
    "RCLONE_CONFIG_MINIO_ENDPOINT": ENDPOINT,
    "RCLONE_CONFIG_MINIO_ACCESS_KEY_ID": KEY,
    "RCLONE_CONFIG_MINIO_SECRET_ACCESS_KEY": SECRET,
}
_SERVER_SETTINGS = {
    "MINIO_ROOT_USER": KEY,
    "MINIO_ROOT_PASSWORD": SECRET,
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
}


def program(name):
    if not (PROGRAMS / name).exists():
        raise FileNotFoundError(f"There is no {PROGRAMS / name}. Run `make programs`.")
    return str(PROGRAMS / name)


@contextlib.contextmanager
def serving():
    """Gives the URL of an empty bucket, and sets the variables that lead any client to it."""
    require_isolation()
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, SETTINGS):
        folder = Path(name)
        (folder / "data" / BUCKET).mkdir(parents=True)
        options = ["--quiet", f"--address=127.0.0.1:{PORT}", f"--certs-dir={folder / 'certs'}"]
        command = [program("minio"), "server", *options, folder / "data"]
        with subprocess.Popen(command, env=os.environ | _SERVER_SETTINGS) as server:
            try:
                while not _is_ready():
                    if server.poll() is not None:
                        raise RuntimeError(f"MinIO ended with status {server.returncode}.")
                    time.sleep(0.05)
                yield f"s3://{BUCKET}"
            finally:
                server.kill()


def _is_ready():
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", PORT)) as connection:
        with contextlib.suppress(ConnectionError):
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False


if __name__ == "__main__":
    with serving() as url:
        status = subprocess.run(sys.argv[1:], env={**os.environ, "BUCKET": url}).returncode
    sys.exit(status)
