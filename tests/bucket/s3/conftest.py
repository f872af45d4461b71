"""These tests open s3:// paths, on MinIO. `make test-s3` runs them."""

import datetime
import uuid

import pytest

from materialize.storage import clouds
from tests.bucket import minio, proxy


@pytest.fixture(scope="package", autouse=True)
def root():
    with minio.serving() as url:
        yield url


@pytest.fixture
def url(root):
    return f"{root}/{uuid.uuid4().hex}"


@pytest.fixture
def between(root, monkeypatch):
    """A server between this process and MinIO, with short waits before each repeat."""
    wait = datetime.timedelta(milliseconds=2)
    monkeypatch.setitem(clouds.RETRIES, "backoff", {"init_backoff": wait, "max_backoff": 2 * wait})
    with proxy.serving() as server:
        yield server


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Moves to a machine of that name, which has its own staging folders."""
    return lambda name: monkeypatch.setenv("MATERIALIZE_CACHE_DIR", str(tmp_path / "on" / name))
