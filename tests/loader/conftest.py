import pytest

from materialize import load
from materialize.storage import pieces
from tests.loader.samples import COUNT, records


@pytest.fixture(scope="package")
def stored(tmp_path_factory):
    """Five shards."""
    path = tmp_path_factory.mktemp("loader") / "cache"
    return records(COUNT, path, shard_size=13_000)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4000)


@pytest.fixture(params=["mapped", "in pieces", "partly kept"])
def cache(request, stored, tmp_path, small_pieces):
    """The same samples, by each way of reading them."""
    limit = {"mapped": None, "in pieces": 0, "partly kept": 130_000}[request.param]
    return load(stored.path, local=None if limit is None else tmp_path / "kept", local_limit=limit)
