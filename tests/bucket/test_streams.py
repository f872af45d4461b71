"""What a graph serves from bundles, against the same view of the folder that was uploaded."""

import collections
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from materialize import MaterializeWarning, UsageError, build, concat, for_each, load
from materialize.maintenance.copy import copy
from materialize.reading import streams
from materialize.sampling import stream_order
from materialize.storage import packs
from tests.support.packs import cut_as_released, new_mirror, shrink_packs

SLIDES, TILES, PACK_BYTES = 24, 10, 1500
COUNT = SLIDES * TILES


def tiles_of(slide):
    for number in range(slide * TILES, (slide + 1) * TILES):
        yield {"id": number, "tile": np.full(50, number), "note": b"x" * (number % 7)}


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """An updated cache, whose runs lie in several shards, in each layout."""
    root = tmp_path_factory.mktemp("streams")
    options = {"workers": 1, "progress": False, "on_stale": "rebuild", "shard_size": 70_000}
    for slides in ([slide for slide in range(SLIDES) if slide != 9] + [99], range(SLIDES)):
        local = build(for_each(slides, tiles_of, id=int), None, root / "local", **options)
    with pytest.MonkeyPatch.context() as patch:
        shrink_packs(patch.setattr, PACK_BYTES)
        patch.setattr(packs, "SET_BYTES", 40_000)
        copy(local.path, new_mirror(root / "bundles"))
        cut_as_released(patch.setattr, PACK_BYTES)
        copy(local.path, new_mirror(root / "released"))
    return {name: load(root / name) for name in ("local", "bundles", "released")}


@pytest.fixture(autouse=True)
def small_rounds(monkeypatch):
    monkeypatch.setattr(streams, "_LEAST_MIXED_BYTES", 0)
    monkeypatch.setattr(streams, "_LEAST_MIXED_PACKS", 20)
    monkeypatch.setattr(stream_order, "_SHUFFLED_ROUND_BYTES", 40_000)
    monkeypatch.setattr(stream_order, "HELD_BYTES", 60_000)


def ids_in(dataset):
    """Of each batch, less its padding. Every field must be that of its sample."""
    found = []
    for batch in dataset.as_numpy_iterator():
        batch, weight = batch if isinstance(batch, tuple) else (batch, None)
        assert (batch["tile"] == batch["id"][:, None]).all()
        assert [*map(len, batch["note"])] == [*(batch["id"] % 7)]
        assert (batch.get("added", batch["id"]) == batch["id"]).all()
        found.append(batch["id"][... if weight is None else weight > 0].tolist())
    return found


@pytest.mark.filterwarnings("ignore:Each epoch would read")
@pytest.mark.slow
def test_any_view_on_any_hosts_gives_each_sample_once_and_resumes(caches):
    @settings(max_examples=300 if os.environ.get("SOAK") else 4)
    @given(
        picks=st.none() | st.lists(st.integers(0, COUNT - 1), min_size=1, max_size=300),
        other=st.sampled_from([None, "local", "released", "bundles"]),
        shuffle=st.booleans(),
        hosts=st.integers(1, 3),
        size=st.integers(1, 40),
        start=st.integers(0, 40),
    )
    def check(picks, other, shuffle, hosts, size, start):
        view = caches["bundles"] if picks is None else caches["bundles"].select([*picks, 7])
        view = concat([view, caches[other].select(range(85, 120))]) if other else view
        ids = view.column("id")
        view = view.with_fields(added=ids)
        options = {"batch_size": size, "shuffle": shuffle, "shuffle_seed": 1, "pad_batches": True}
        served = []
        for host in range(hosts):
            own = ids_in(view.dataset(shard=(host, hosts), epochs=2, **options))
            served += own[: len(own) // 2]
        flat = [number for batch in served for number in batch]
        assert sorted(flat) == sorted(ids) if shuffle else flat == ids.tolist()
        resumed = view.dataset(shard=(hosts - 1, hosts), epochs=2, start=start, **options)
        assert ids_in(resumed) == own[start:]

    check()


def test_hosts_that_drop_a_remainder_never_share_a_sample(caches):
    options = {"batch_size": 9, "shuffle": True, "drop_remainder": True}
    of_hosts = [ids_in(caches["bundles"].dataset(shard=(at, 7), **options)) for at in range(7)]
    assert np.shape(of_hosts) == (7, 3, 9)
    assert len(np.unique(of_hosts)) == np.size(of_hosts)


@pytest.mark.parametrize("layout", ["bundles", "released"])
def test_balance_draws_each_class_as_often_and_keeps_them_apart(caches, layout):
    table = [{"slide": slide, "rare": slide in (3, 20)} for slide in range(SLIDES)]
    view = caches[layout].join(table, on="slide")
    options = {"batch_size": 40, "balance": "rare", "epochs": 10, "shuffle_seed": 0}
    batches = ids_in(view.dataset(**options))
    are_rare = np.isin(np.array(batches) // TILES, (3, 20))
    assert are_rare.mean() == pytest.approx(0.5, abs=0.04)
    assert are_rare.mean(1).std() < 0.2
    assert len(np.unique(batches)) > 0.95 * COUNT
    assert ids_in(view.dataset(start=9, **options)) == batches[9:]


def test_weights_follow_a_view_in_any_order_on_each_host(caches):
    view = caches["bundles"].select(range(COUNT - 1, -1, -2))
    weights = view.column("id") // 2 % 3
    options = {"batch_size": 30, "weights": weights, "epochs": 10}
    drawn = np.ravel([ids_in(view.dataset(shard=(host, 2), **options)) for host in range(2)])
    counts = collections.Counter(drawn // 2 % 3)
    assert (len(drawn), counts[0], set(drawn % 2)) == (1200, 0, {1})
    assert counts[2] / counts[1] == pytest.approx(2, abs=0.35)


def test_weights_that_would_read_it_many_times_over_warn_or_are_refused(caches):
    weights = np.arange(COUNT) < 10
    with pytest.warns(MaterializeWarning, match="6 times over.*local="):
        caches["bundles"].dataset(weights=weights)
    twice = concat([caches["bundles"]] * 2)
    with pytest.raises(UsageError, match=r"120 times over.*local="):
        twice.dataset(weights=np.arange(2 * COUNT) == 0)


def test_an_order_that_would_read_it_many_times_over_warns(caches, monkeypatch):
    monkeypatch.setattr(stream_order, "HELD_BYTES", 10_000)
    view = caches["bundles"].select(np.random.default_rng(0).permutation(COUNT))
    with pytest.warns(MaterializeWarning, match="times over.*shuffle=True"):
        assert np.ravel(ids_in(view.dataset(batch_size=8))).tolist() == view.column("id").tolist()
