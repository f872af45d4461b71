"""`load(local=, local_limit=)`. A folder stands for the bucket: tests/bucket has the real ones."""

import contextlib
import errno
import os
import shutil

import numpy as np
import pytest

from materialize import MaterializeWarning, UsageError, build, for_each, load
from materialize.maintenance.copy import copy
from materialize.storage import pieces, transfer
from materialize.storage.stores import LocalStore
from tests.loader.samples import COUNT, checked, records
from tests.support.helpers import flip, running_python
from tests.support.packs import cut_as_released, new_mirror, shrink_packs

INPUTS, EACH, SAMPLE_BYTES = 128, 16, 8192
SIZE = INPUTS * EACH * SAMPLE_BYTES


def tiles(slide):
    for number in range(slide * EACH, (slide + 1) * EACH):
        yield {"id": number, "tile": np.full(SAMPLE_BYTES // 8, number)}


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("origin") / "cache", for_each(range(INPUTS), tiles)
    return build(source, None, path, shard_size=SIZE // 3, workers=1, progress=False).path


@pytest.fixture
def fetched(monkeypatch):
    """The size of each request."""
    sizes, read_range = [], LocalStore.read_range

    def counting(store, name, start, stop):
        sizes.append(len(data := read_range(store, name, start, stop)))
        return data

    monkeypatch.setattr(LocalStore, "read_range", counting)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 9 * SAMPLE_BYTES)
    return sizes


def epoch(loader):
    batches = list(loader)
    assert all((batch["tile"] == batch["id"][:, None]).all() for batch in batches)
    return np.concatenate([batch["id"] for batch in batches])


def taken(folder):
    stats = [path.stat() for path in folder.rglob("*")]
    return sum(max(stat.st_size, stat.st_blocks * 512) for stat in stats)


def test_each_epoch_fetches_only_what_is_not_kept(origin, path, fetched):
    cache = load(origin, local=path, local_limit=SIZE // 4)
    assert not fetched
    loader = cache.loader(16, shuffle=True, shuffle_seed=0)
    for share in (1, 0.77, 0.77):
        fetched.clear()
        assert sorted(epoch(loader)) == list(range(INPUTS * EACH))
        assert 0.97 * share < sum(fetched) / SIZE < 1.05 * share
        assert taken(path) <= SIZE // 4


def test_what_fits_is_fetched_once_for_all_hosts_and_later_runs(origin, path, fetched):
    def hosts():
        caches = [load(origin, local=path, local_limit="1GB") for _ in range(2)]
        return [one.loader(8, shuffle=True, shard=(i, 2)) for i, one in enumerate(caches)]

    loaders = hosts()
    assert len({number for loader in loaders for number in epoch(loader)}) == INPUTS * EACH
    assert sum(fetched) < 1.05 * SIZE
    fetched.clear()
    assert all(len(epoch(loader)) == INPUTS * EACH // 2 for loader in loaders + hosts())
    assert not fetched


def test_only_the_served_fields_are_fetched(origin, path, fetched):
    cache = load(origin, local=path, local_limit="1GB")
    assert len(np.concatenate(list(cache.loader(64, fields="id")))) == INPUTS * EACH
    assert sum(fetched) < SIZE / 10
    epoch(cache.loader(64))


def test_a_batch_has_about_as_many_inputs_as_an_exact_shuffle(origin, path, fetched):
    def inputs(cache):
        batches = cache.loader(32, shuffle=True, shuffle_seed=0, fields="id", epochs=3)
        return np.mean([len(set(batch // EACH)) for batch in batches])

    assert inputs(load(origin, local=path, local_limit=0)) > 0.9 * inputs(load(origin))


def test_ranks_that_share_the_folder_never_pass_the_limit(origin, path):
    script = """
import sys, materialize
cache = materialize.load(sys.argv[1], local=sys.argv[2], local_limit="4MB")
for batch in cache.loader(8, shuffle=True, epochs=3, shard=(int(sys.argv[3]), 3)):
    assert (batch["tile"] == batch["id"][:, None]).all()
"""
    largest = 0
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(running_python("-c", script, origin, path, i)) for i in "012"]
        while any(rank.poll() is None for rank in ranks):
            with contextlib.suppress(FileNotFoundError):
                largest = max(largest, taken(path))
    assert [rank.returncode for rank in ranks] == [0] * 3
    assert 3_000_000 < largest <= 4_000_000


@pytest.mark.parametrize("how", ["flipped", "emptied", "deleted", "a lower limit"])
def test_a_loader_outlives_what_happens_to_the_folder(origin, path, fetched, how):
    loader = load(origin, local=path, local_limit="1GB").loader(16, shuffle=True)
    epoch(loader)
    largest = max(path.rglob("shard-*"), key=lambda file: file.stat().st_size)
    if how == "flipped":
        flip(largest)
    elif how == "emptied":
        largest.write_bytes(b"")
    elif how == "deleted":
        shutil.rmtree(path)
    else:
        load(origin, local=path, local_limit="1MB")
    assert sorted(epoch(loader)) == list(range(INPUTS * EACH))
    assert how != "a lower limit" or taken(path) <= 1_000_000
    fetched.clear()
    epoch(loader)
    assert bool(fetched) == (how != "flipped")


def test_a_full_disk_only_warns(origin, path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache = load(origin, local=path, local_limit="1GB")
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.warns(MaterializeWarning, match="No space left"):
        assert len(epoch(cache.loader(64))) == INPUTS * EACH


def test_a_loader_follows_its_samples_into_new_files(path, tmp_path):
    records(50, path).tag("first")
    loader = load(path, local=tmp_path / "kept", local_limit=0).loader(8)
    records(COUNT, path, format="hdf5")
    assert checked(loader) == list(range(50))
    for at, count in (("first", 50), (None, COUNT)):
        cache = load(path, at=at, local=tmp_path / "kept", local_limit="1MB")
        assert checked(cache.loader(8)) == list(range(count))
    assert not list((tmp_path / "kept").rglob("*.data-*"))


def test_mistakes_are_refused_and_delete_nothing(stored, path):
    with pytest.raises(UsageError, match="Pass that too"):
        load(stored.path, local_limit="1GB")
    with pytest.raises(UsageError, match="local_limit must be a size"):
        load(stored.path, local=path, local_limit="much")
    load(stored.path, local=path)
    with pytest.raises(UsageError, match="folder of its own"):
        load(stored.path, local=path, local_limit="1GB")
    load(path).verify()


@pytest.mark.parametrize("cut", [shrink_packs, cut_as_released])
@pytest.mark.parametrize("count", [1, 7, 61, 101])
def test_packs_of_any_number_of_rows_are_read_and_kept(count, cut, path, tmp_path, monkeypatch):
    cut(monkeypatch.setattr, 3000)
    monkeypatch.setattr(transfer, "_UNPACKED_BYTES", 0)
    copy(records(count, tmp_path / "made").path, new_mirror(path))
    cache = load(path, local=tmp_path / "kept", local_limit="1MB")
    for _ in ("fetched", "kept"):
        assert sorted(checked(cache.loader(5, shuffle=True))) == [*range(count)]
