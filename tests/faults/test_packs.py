"""Any object in a bucket may be damaged or forged. Reading gives an error or the right samples."""

import collections
import contextlib
import itertools
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from materialize import CorruptCacheError, MaterializeError, UsageError, build, indexed, load
from materialize.limits import MAX_PACKS_OF_SHARD, MAX_SHARD_ROWS
from materialize.maintenance.copy import copy
from materialize.storage import packs
from materialize.storage.manifest import MANIFEST
from materialize.storage.packs import PACKS
from tests.faults.forging import fields_in, forge, mutated
from tests.faults.test_damage import DAMAGE
from tests.support.helpers import plain
from tests.support.packs import cut_as_released, new_mirror, objects, shrink_packs

pytestmark = pytest.mark.filterwarnings("ignore::materialize.MaterializeWarning")


def sample(i):
    return np.random.rand(30), np.random.rand(25), "x" * (i % 2)


def make(path, n=12, **options):
    return build(indexed(sample), n, path, workers=1, shard_size=2500, progress=False, **options)


@pytest.fixture(params=["bundles", "released"])
def layout(request):
    return request.param


@pytest.fixture
def format(layout):
    return "tf" if layout == "bundles" else "hdf5"


only_released = pytest.mark.parametrize("layout", ["released"])


@pytest.fixture
def whole(path, format):
    return plain(list(make(path, format=format)))


@pytest.fixture
def mirror(whole, layout, path, tmp_path, monkeypatch):
    """Two shards, of three packs or two bundles each. Two of the three fields are cut out."""
    shrink_packs(monkeypatch.setattr, 600)
    if layout == "released":
        cut_as_released(monkeypatch.setattr, 1200)
    copy(path, new_mirror(tmp_path / "mirror"))
    assert len(objects(tmp_path / "mirror" / PACKS)) == (6 if layout == "released" else 4)
    return tmp_path / "mirror"


def grow(file):
    file.write_bytes(file.read_bytes() * 2)


def test_every_object_and_every_damage(path, mirror, whole, tmp_path):
    saved, dataset = objects(mirror), load(mirror).dataset()
    packs_saved = [name for name in saved if name.startswith(PACKS)]
    of_first_shard = [name for name in saved if "shard-00000" in name]
    for name, damage in itertools.product(of_first_shard, [*DAMAGE.values(), grow]):
        file = mirror / name
        damage(file)
        if file.exists() and file.read_bytes() == saved[name]:
            continue
        with pytest.raises(CorruptCacheError, match=name):
            load(mirror).verify()
        with pytest.raises(CorruptCacheError, match=name):
            copy(mirror, tmp_path / "back")
        assert not (tmp_path / "back" / MANIFEST).exists()
        shutil.rmtree(tmp_path / "back")
        with contextlib.suppress(CorruptCacheError):
            assert plain(list(load(mirror))) == whole
        if name == min(packs_saved):
            with contextlib.suppress(tf.errors.OpError):
                assert plain(list(dataset.as_numpy_iterator())) == whole
        assert copy(path, mirror) == len(saved[name])
        assert objects(mirror) == saved


@only_released
def test_two_packs_of_one_size_that_change_places_are_named(mirror):
    one, other = sorted((mirror / PACKS).iterdir())[:2]
    assert one.stat().st_size == other.stat().st_size
    one.write_bytes(other.read_bytes())
    with pytest.raises(CorruptCacheError, match=f"{one.name} holds other samples"):
        load(mirror)[0]
    with pytest.raises(tf.errors.OpError, match=one.name):
        next(iter(load(mirror).dataset()))


@only_released
@pytest.mark.parametrize("shift", [1, -(2**62), 2**62])
def test_a_forged_pack_with_a_valid_checksum_gives_no_sample(mirror, tmp_path, shift):
    pack = min((mirror / PACKS).iterdir())
    body = pack.read_bytes()[:-4]
    body = (np.frombuffer(body, np.int64, 1) + shift).tobytes() + body[8:]
    pack.write_bytes(body + packs._crc(body))
    cache = load(mirror)
    for read in (lambda: cache[0], cache.verify, lambda: copy(mirror, tmp_path / "back")):
        with pytest.raises(CorruptCacheError):
            read()
    with pytest.raises(tf.errors.OpError):
        next(iter(cache.dataset()))


def test_an_extension_makes_again_what_is_damaged_in_the_bucket(path, mirror):
    min((mirror / PACKS).iterdir()).unlink()
    extended = make(mirror, 14)
    extended.verify()
    assert plain(list(extended)) == plain(list(make(path, 14)))


def test_a_lost_pack_is_mended_by_a_copy_of_a_new_build(mirror, format, tmp_path):
    saved, lost = objects(mirror), min((mirror / PACKS).iterdir())
    size = lost.stat().st_size
    lost.unlink()
    make(mirror)
    assert not lost.exists()
    assert copy(make(tmp_path / "new", format=format).path, mirror, overwrite=True) == size
    assert objects(mirror) == saved


def test_a_damaged_manifest_is_replaced_only_when_asked(path, mirror):
    saved = objects(mirror)
    DAMAGE["flip"](mirror / MANIFEST)
    with pytest.raises(CorruptCacheError, match=MANIFEST):
        load(mirror)
    with pytest.raises(UsageError, match="damaged manifest"):
        copy(path, mirror)
    assert copy(path, mirror, overwrite=True) == 0
    assert objects(mirror) == saved


def claim(cache, rows, pack_count, file_size=2**42, pack_size=8):
    """Makes the first shard, its files and its packs all agree on these numbers."""
    shard, packing = cache["shards"][0], cache["packs"][0]
    shard["rows"] = packing["rows"] = rows
    packing["rows_per_pack"] = rows // pack_count
    for file in shard["files"].values():
        file["size"] = file_size
    for field, strip in enumerate(packing["strips"]):
        strip.update(start=field * pack_size * pack_count, sizes=[[pack_size, pack_count]])


def repeat(cache, times):
    cache["shards"] = cache["shards"][:1] * times
    cache["packs"] = cache["packs"][:1]


def packing(cache):
    return cache["packs"][0]


def strip(cache, field=0):
    return packing(cache)["strips"][field]


def overlap(cache):
    cache["shards"][0]["fields"][1] = strip(cache)["file"]
    strip(cache, 1).update(file=strip(cache)["file"], start=strip(cache)["start"])


def share_a_file(cache):
    cache["shards"][1]["files"][strip(cache)["file"]] = {"size": 1}


MOST = MAX_PACKS_OF_SHARD
FORGERIES = [
    ("matching regex", lambda cache: strip(cache).update(file="../outside")),
    ("matching regex", lambda cache: packing(cache).update(table="/outside")),
    ("no shard", lambda cache: packing(cache).update(table="shard-00009-000000000000.rows")),
    ("another shard", lambda cache: packing(cache).update(rows=2**60)),
    ("another shard", lambda cache: packing(cache).update(table_row_bytes=2**60)),
    ("another shard", lambda cache: packing(cache).update(strips=[])),
    ("another shard has a file", share_a_file),
    ("contradict", lambda cache: packing(cache).update(rows_per_pack=2**60)),
    ("contradict", lambda cache: strip(cache).update(sizes=[[0, 2**60]])),
    ("point outside", lambda cache: strip(cache).update(sizes=[[2**60, 3]])),
    ("point outside", lambda cache: strip(cache).update(start=2**60)),
    ("overlap", overlap),
    ("too small for its samples", lambda cache: cache["shards"][0].update(bytes=2**60)),
    ("larger than 8 TiB", lambda cache: claim(cache, 6, 3, file_size=2**60)),
    ("more than 8,388,608 samples", lambda cache: claim(cache, 2**30, 1)),
    ("more than 65,536 packs", lambda cache: claim(cache, 2**20, 2**20)),
    ("more than 10,000,000 packs", lambda cache: (claim(cache, MOST, MOST), repeat(cache, 153))),
    (
        "more than 100,000,000,000 samples",
        lambda cache: (claim(cache, MAX_SHARD_ROWS, 1), repeat(cache, 12_000)),
    ),
]


@only_released
def test_a_list_of_packs_that_cannot_be_true_is_refused_on_opening(mirror):
    file = mirror / MANIFEST
    saved = file.read_bytes()
    for reason, forgery in FORGERIES:
        cache = fields_in(file)
        forgery(cache)
        forge(file, cache)
        with pytest.raises(CorruptCacheError, match=f"{MANIFEST} is damaged: .*{reason}"):
            load(mirror)
        file.write_bytes(saved)


@pytest.mark.parametrize("layout", ["bundles"])
def test_bundles_that_cannot_be_true_are_refused_on_opening(mirror):
    file = mirror / MANIFEST
    saved = file.read_bytes()
    for forgery in ({"bundles": 3}, {"bundles": 2**60}, {"packs": 0}, {"rows_per_pack": 1}):
        cache = fields_in(file)
        packing(cache).update(forgery)
        forge(file, cache)
        with pytest.raises(CorruptCacheError, match=f"{MANIFEST} is damaged: .*contradict"):
            load(mirror)
        file.write_bytes(saved)


@pytest.mark.parametrize("layout", ["bundles"])
def test_a_bundle_that_ends_after_a_whole_pack_or_is_another_fails_the_epoch(mirror):
    one, other = sorted((mirror / PACKS).iterdir())[:2]
    content = one.read_bytes()
    first_record = content[: 16 + int.from_bytes(content[:8], "little")]
    for wrong in (first_record, b"", other.read_bytes()):
        one.write_bytes(wrong)
        with pytest.raises(tf.errors.OpError, match=one.name):
            list(load(mirror).dataset(shuffle=True))
        with pytest.raises(CorruptCacheError, match=one.name):
            list(load(mirror))


@only_released
def test_the_largest_claims_that_open_fail_at_the_first_read(mirror, tmp_path):
    cache = fields_in(mirror / MANIFEST)
    claim(cache, MAX_SHARD_ROWS, MOST, pack_size=2**24)
    forge(mirror / MANIFEST, cache)
    cache = load(mirror)
    reads = lambda: cache[5], lambda: list(cache), cache.verify, lambda: cache.column(2)
    for read in (*reads, lambda: copy(mirror, tmp_path / "back")):
        with pytest.raises(CorruptCacheError):
            read()
    with pytest.raises(tf.errors.OpError):
        next(iter(cache.dataset(shuffle=True)))


def test_an_upload_keeps_to_the_limits(path, whole, tmp_path, monkeypatch):
    shrink_packs(monkeypatch.setattr, 100)
    monkeypatch.setattr(packs, "MAX_PACKS_OF_SHARD", 2)
    monkeypatch.setattr(packs, "MAX_PACKS", 3)
    mirror = new_mirror(tmp_path / "mirror")
    with pytest.raises(UsageError, match="limit of 3 packs"):
        copy(path, mirror)
    assert not (mirror / MANIFEST).exists()
    monkeypatch.setattr(packs, "MAX_PACKS", 4)
    copy(path, mirror)
    assert plain(list(load(mirror))) == whole


def test_a_forged_list_of_packs(path, mirror, whole, tmp_path):
    file, outcomes = mirror / MANIFEST, collections.Counter()
    saved = objects(mirror)

    @settings(max_examples=1000 if os.environ.get("SOAK") else 60)
    @given(data=st.data())
    def forged(data):
        cache = fields_in(file)
        cache["packs"] = mutated(data, cache["packs"])
        forge(file, cache)
        try:
            assert plain(list(load(mirror))) == whole
            assert plain(list(load(mirror, local=tmp_path / "copy"))) == whole
            outcomes["read"] += 1
        except MaterializeError:
            outcomes["refused"] += 1
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        copy(path, mirror, overwrite=True)
        load(mirror).verify()
        assert plain(list(load(mirror))) == whole
        # The forgery may have said that a shard is whole, and a shard keeps its form.
        shutil.rmtree(mirror)
        new_mirror(mirror)
        for name, content in saved.items():
            (mirror / name).write_bytes(content)

    forged()
    assert outcomes["refused"] > 30, outcomes
