import pytest

from tests.support.bare_worker import bare_worker


@pytest.fixture(scope="package")
def worker():
    with bare_worker() as running:
        yield running
