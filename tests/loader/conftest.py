import pytest

from materialize import load
from materialize.maintenance.copy import copy
from materialize.storage import pieces
from tests.loader.samples import COUNT, records
from tests.support.packs import new_mirror, shrink_packs


@pytest.fixture(scope="package")
def stored(tmp_path_factory):
    """Five shards."""
    path = tmp_path_factory.mktemp("loader") / "cache"
    return records(COUNT, path, shard_size=13_000)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4000)


@pytest.fixture(scope="package")
def uploaded(stored, tmp_path_factory):
    """Its packs differ in their numbers of rows."""
    bucket = new_mirror(tmp_path_factory.mktemp("bucket"))
    with pytest.MonkeyPatch.context() as patch:
        shrink_packs(patch.setattr, 2000)
        copy(stored.path, bucket)
    return bucket


@pytest.fixture(params=["mapped", "in pieces", "partly kept", "in bundles"])
def cache(request, stored, tmp_path, small_pieces):
    """The same samples, by each way of reading them."""
    if request.param == "in bundles":
        return load(request.getfixturevalue("uploaded"))
    limit = {"mapped": None, "in pieces": 0, "partly kept": 130_000}[request.param]
    return load(stored.path, local=None if limit is None else tmp_path / "kept", local_limit=limit)
