import pytest

from materialize.storage.objects import ObjectStore
from tests.bucket.contract import *  # noqa: F403
from tests.bucket.writers import *  # noqa: F403


@pytest.fixture
def store(url):
    return ObjectStore(url)
