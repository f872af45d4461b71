import pytest

from materialize import CorruptCacheError, build, load
from materialize.storage.folder import DAMAGE_NOTE
from materialize.storage.manifest import read_manifest
from materialize.storage.places import open_store
from materialize.storage.transfer import transfer
from tests.support.helpers import counting, flip


@pytest.fixture
def send(tmp_path):
    origin = open_store(build(counting, 3, tmp_path / "a").path)
    manifest = read_manifest(origin)
    return lambda **options: transfer(manifest, origin, open_store(tmp_path / "b"), **options)


def test_listed_files_are_trusted_only_when_asked_and_until_damage_is_noted(tmp_path, send):
    send()
    table = next((tmp_path / "b").glob("*.rows"))
    flip(table)
    assert send(trust_listed=True) == 0
    assert send() == table.stat().st_size
    flip(table)
    (tmp_path / "b" / DAMAGE_NOTE).touch()
    assert send(trust_listed=True) == table.stat().st_size
    assert not (tmp_path / "b" / DAMAGE_NOTE).exists()
    load(tmp_path / "b").verify()


def test_a_missing_file_is_named(tmp_path, send):
    next((tmp_path / "a").glob("*.rows")).unlink()
    with pytest.raises(CorruptCacheError, match=r"/a/shard.*rows is missing"):
        send()
