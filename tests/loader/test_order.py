"""Which samples each host gets, and where a resumed run goes on."""

import collections
import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from materialize import StaleCacheError, UsageError, load
from materialize.sampling.numpy_order import permuted
from tests.loader.samples import COUNT, flat, ids, records

SHUFFLES = st.sampled_from([False, True, "blocks"])


def on_hosts(cache, hosts, global_batch, **options):
    options = {"fields": ["id"], "threads": 0, "shuffle_seed": 3, **options}
    return [cache.loader(global_batch // hosts, shard=(i, hosts), **options) for i in range(hosts)]


def steps(loaders, limit=None):
    """The samples of each step, over all the hosts."""
    each = [ids(itertools.islice(loader, limit)) for loader in loaders]
    return [sorted(itertools.chain(*step)) for step in zip(*each, strict=True)]


@settings(max_examples=40)
@given(st.integers(1, COUNT), st.integers(1, 5), st.integers(1, 9), SHUFFLES)
def test_padded_batches_serve_each_sample_once(stored, small_pieces, count, hosts, size, shuffle):
    view = stored.select(range(COUNT - count, COUNT))
    loaders = on_hosts(view, hosts, hosts * size, shuffle=shuffle, pad_batches=True)
    batches = [list(loader) for loader in loaders]
    assert {len(own) for own in batches} == {len(loaders[0])}
    real = [i for own in batches for batch, weight in own for i in batch["id"][weight == 1]]
    assert sorted(real) == list(range(COUNT - count, COUNT))


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_hosts_without_a_seed_get_equal_and_disjoint_shares(cache, shuffle):
    loaders = on_hosts(cache, 3, 12, shuffle=shuffle, shuffle_seed=None)
    for _ in range(2):
        shares = [flat(loader) for loader in loaders]
        assert [len(share) for share in shares] == [33] * 3
        assert len(set(itertools.chain(*shares))) == 99


@settings(max_examples=15)
@given(
    hosts=st.tuples(*[st.sampled_from([1, 2, 3, 6])] * 2),
    stop=st.integers(0, 15),
    how=st.sampled_from([{}, {"shuffle": True}, {"shuffle": "blocks"}, {"balance": "name"}]),
)
def test_a_run_resumes_exactly_on_other_hosts(cache, hosts, stop, how):
    view, options = cache.select(slice(None, 2, -1)), {"epochs": 2, "drop_remainder": True, **how}
    unbroken = on_hosts(view, 1, 12, **options)
    expected = steps(unbroken) + steps(unbroken)
    before = on_hosts(view, hosts[0], 12, **options)
    served = steps(before, stop)
    (state,) = {json.dumps(loader.state_dict()) for loader in before}
    after = on_hosts(view, hosts[1], 12, **options, shuffle_seed=None)
    for loader in after:
        loader.load_state_dict(json.loads(state))
    assert served + steps(after) + steps(after) == expected


@pytest.mark.parametrize("epochs", [1, None])
@pytest.mark.parametrize("stop", [5, 13])
def test_a_state_resumes_at_the_next_batch(stored, epochs, stop):
    np.random.seed(0)
    expected = ids(stored.loader(8, shuffle=True, epochs=3))
    np.random.seed(0)
    stopped, resumed = (stored.loader(8, shuffle=True, epochs=epochs) for _ in range(2))
    assert ids(itertools.islice(stopped, stop)) == expected[:stop]
    resumed.load_state_dict(stopped.state_dict())
    assert resumed.state_dict() == stopped.state_dict()
    assert ids(itertools.islice(itertools.chain(resumed, resumed), 20)) == expected[stop:][:20]
    # Without a state, a loop that was left goes on to a new epoch.
    assert ids(itertools.islice(stopped, 13)) == expected[13:26]


@pytest.mark.parametrize("start", [0, 5, 13, 20, 26, 40])
def test_start_skips_batches_once(cache, start):
    options = {"shuffle": True, "shuffle_seed": 0}
    loader = cache.loader(8, start=start, epochs=2, **options)
    stop = (start // 26 + 2) * 26
    assert ids(loader) + ids(loader) == ids(cache.loader(8, epochs=6, **options))[start:stop]
    assert len(loader) == 26


@pytest.mark.parametrize("step", [0, 5, 12, 13])
@pytest.mark.parametrize("by_state", [False, True])
def test_a_peek_before_training_loses_nothing(stored, step, by_state):
    options = {"shuffle": True, "shuffle_seed": 0}
    expected = ids(stored.loader(8, epochs=3, **options))
    loader = stored.loader(8, start=step, **options)
    if by_state:
        state, loader = loader.state_dict(), stored.loader(8, shuffle=True)
        loader.load_state_dict(state)
    for _ in range(2):
        assert ids([next(iter(loader))]) == [expected[step]]
    assert ids(loader) + ids(loader) == expected[step : (step // 13 + 2) * 13]


def test_a_loop_of_nothing_but_peeks_moves_on(stored):
    loader = stored.loader(8, shuffle=True)
    assert len({tuple(next(iter(loader))["id"]) for _ in range(10)}) == 7


def test_set_epoch_picks_an_order_and_keeps_a_resume_within_it(stored):
    options = {"shuffle": True, "shuffle_seed": 0}
    expected = ids(stored.loader(8, epochs=3, **options))
    loader = stored.loader(8, start=18, **options)
    for epoch, first in [(1, 18), (1, 13), (0, 0), (2, 26)]:
        loader.sampler.set_epoch(epoch)
        assert ids(loader) == expected[first : 13 * (epoch + 1)]


def test_a_state_that_would_lose_samples_is_refused(stored, path):
    loader = stored.loader(8, shuffle=True)
    next(iter(loader))
    state = loader.state_dict()
    with pytest.raises(StaleCacheError, match=stored.snapshot):
        stored.select(slice(None, None, -1)).loader(8, shuffle=True).load_state_dict(state)
    with pytest.raises(UsageError, match=r"global batch of 8, .* now 16"):
        stored.loader(8, shuffle=True, shard=(0, 2)).load_state_dict(state)
    with pytest.raises(UsageError, match="order 'shuffled'"):
        stored.loader(8, shuffle="blocks").load_state_dict(state)
    with pytest.raises(UsageError, match="not what a loader"):
        loader.load_state_dict({**state, "batch": -1})

    # The same samples in other files, and any batch size between two epochs.
    records(COUNT, path, format="hdf5")
    moved = load(path).loader(8, shuffle=True)
    moved.load_state_dict(state)
    assert len(flat(moved)) == COUNT - 8
    larger = stored.loader(16, shuffle="blocks")
    larger.load_state_dict(moved.state_dict())
    assert sorted(flat(larger)) == list(range(COUNT))


def test_weights_and_balance(cache):
    view = cache.with_fields(rare=np.arange(COUNT) % 10 == 0)
    drawn = np.array(flat(view.loader(16, balance="rare", epochs=20, shuffle_seed=0)))
    assert len(drawn) == 20 * COUNT and 0.45 < np.mean(drawn % 10 == 0) < 0.55
    weights = np.isin(np.arange(COUNT), [0, 100]) * np.linspace(1, 3, COUNT)
    drawn = np.array(flat(cache.loader(16, weights=weights, epochs=20, shuffle_seed=0)))
    assert set(drawn) == {0, 100} and 0.7 < np.mean(drawn == 100) < 0.8


def test_an_endless_loader_has_no_length(stored):
    with pytest.raises(TypeError, match="endless"):
        len(stored.loader(8, epochs=None))


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_every_permutation_of_a_few_is_about_as_likely(count):
    trials = 24_000
    keys = np.repeat(np.arange(trials, dtype=np.uint64), count)
    orders = permuted(np.tile(np.arange(count), trials), np.full(len(keys), count), keys)
    seen = collections.Counter(map(tuple, orders.reshape(trials, count).tolist()))
    assert seen.keys() == set(itertools.permutations(range(count)))
    assert max(seen.values()) < 1.6 * min(seen.values())


@pytest.mark.parametrize("count", [1, 16, 17, 4096, 100_001])
def test_a_permutation_parts_neighbours(count):
    order = permuted(np.arange(count), np.array([count]), np.array([7], np.uint64))
    assert np.array_equal(np.sort(order), np.arange(count))
    assert count < 1000 or abs(np.abs(np.diff(order)).mean() / count - 1 / 3) < 0.02
