"""These tests open s3:// paths, on MinIO. `make test-s3` runs them."""

import uuid

import pytest

from tests.bucket import minio


@pytest.fixture(scope="package", autouse=True)
def root():
    with minio.serving() as url:
        yield url


@pytest.fixture
def url(root):
    return f"{root}/{uuid.uuid4().hex}"
