"""What a loader's batches hold, on every view, and what happens when one cannot be made."""

import itertools
import pickle
import shutil
import threading

import jax
import ml_dtypes
import numpy as np
import pytest

from materialize import (
    CorruptCacheError,
    MaterializeWarning,
    SampleError,
    SourceError,
    UsageError,
    build,
    concat,
    derive,
    load,
)
from tests.loader.samples import COUNT, checked, flat, ids, records
from tests.support.helpers import flip, run_python


@pytest.fixture
def our_threads():
    """Lists those that this test has started. Another's may wait for a garbage collection."""
    earlier = set(threading.enumerate())
    return lambda: [one for one in {*threading.enumerate()} - earlier if "materialize-" in one.name]


@pytest.mark.parametrize("threads", [0, 1, 3])
@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_each_sample_comes_once_and_kept_batches_stay_as_they_were(cache, shuffle, threads):
    loader = cache.loader(8, shuffle=shuffle, threads=threads)
    first, second = list(loader), list(loader)
    assert len(loader) == len(first) == 13
    assert sorted(checked(first)) == sorted(checked(second)) == list(range(COUNT))
    assert (flat(first) != flat(second)) == bool(shuffle)


@pytest.mark.parametrize("shuffle", [False, True])
def test_views_and_added_fields(cache, shuffle):
    picked = [90, 3, 3, 50, 7, 100]
    view = concat([cache.select(picked), cache.select(range(20, 40))])
    view = view.with_fields(score=view.column("id") / 2, again=view)
    batches = list(view.loader(4, shuffle=shuffle))
    expected = [*picked, *range(20, 40)]
    assert (sorted(checked(batches)) == sorted(expected)) if shuffle else flat(batches) == expected
    assert checked(batch["again"] for batch in batches) == flat(batches)
    assert all((batch["score"] * 2 == batch["id"]).all() for batch in batches)


@pytest.mark.parametrize("limit", [None, 0, "1MB"])
@pytest.mark.parametrize("codec", ["jpeg", "png", "zstd"])
def test_codecs_and_formats_give_what_gather_does(path, tmp_path, format, codec, limit):
    records(20, path, format=format, codecs={"image": codec})
    cache = load(path, local=None if limit is None else tmp_path / "kept", local_limit=limit)
    loader = cache.loader(20, fields="image")
    for (images,) in (loader, loader):
        assert np.array_equal(images, cache.column("image"))


def test_fields_padding_masks_and_single_samples(cache):
    options = {"fields": ["boxes", "name"], "pad_to": {"boxes": (None, 2)}, "pad_value": -1}
    batch = next(iter(cache.loader(3, masks=True, **options)))
    assert batch["name"].tolist() == ["é0", "é1", "é2"]
    assert batch["boxes"][:, :, 0].tolist() == [[-1, -1], [1, -1], [2, 2]]
    assert batch["boxes_mask"].sum(1).tolist() == [0, 1, 2]
    samples = list(cache.loader(None, fields=("name", "boxes")))
    assert (len(samples), samples[7][0], samples[7][1].shape) == (COUNT, "é7", (3, 2))


def first_ids(samples):
    yield next(iter(samples.loader(4)))


@pytest.mark.parametrize("transform", [None, lambda sample, _: sample])
def test_a_mask_that_misses_the_padding_warns(stored, transform):
    pad_to = {"image": (14, None, 3) if transform else (14, 20, 3)}
    with pytest.warns(MaterializeWarning, match="mask of 'image' covers its first"):
        list(stored.loader(8, pad_to=pad_to, masks=True, transform=transform))


def test_the_samples_that_derive_gives_have_a_loader(stored, path):
    derived = build(derive(stored, first_ids, fields="id"), 1, path, workers=1, progress=False)
    assert derived[0].tolist() == [0, 1, 2, 3]


def noisy(sample, rng):
    sample["image"] += 1
    return {**sample, "noise": rng.random(), "tail": [sample["id"]] * int(sample["id"] % 3)}


def noise_by_id(*loaders):
    batches = itertools.chain(*loaders)
    return {i: x for one in batches for i, x in zip(one["id"], one["noise"], strict=True)}


def test_a_transform_is_seeded_by_the_seed_the_epoch_and_the_sample(cache):
    loader = cache.loader(8, transform=noisy, shuffle_seed=1)
    first, second = noise_by_id(loader), noise_by_id(loader)
    other_seed = noise_by_id(cache.loader(8, transform=noisy, shuffle_seed=2))
    assert len({*first.values(), *second.values(), *other_seed.values()}) == 3 * COUNT
    options = {"transform": noisy, "shuffle_seed": 1, "shuffle": True, "threads": 3}
    hosts = noise_by_id(*(cache.loader(5, shard=(i, 2), **options) for i in range(2)))
    assert len(hosts) == COUNT - 1 and hosts.items() <= first.items()
    assert checked(cache.loader(8)) == list(range(COUNT))


def test_a_sample_that_is_drawn_twice_is_transformed_anew(cache):
    (batch,) = cache.loader(COUNT, transform=noisy, weights=np.arange(COUNT) == 5)
    assert set(batch["id"]) == {5} and len(set(batch["noise"])) == COUNT


def test_padding_follows_the_transform(stored):
    batch = next(iter(stored.loader(3, transform=noisy, pad_to={"tail": (None,)}, masks=True)))
    assert batch["tail"].tolist() == [[0, 0], [1, 0], [2, 2]] and batch["tail"].dtype == np.int64
    assert batch["tail_mask"].sum(1).tolist() == [0, 1, 2]
    options = {"fields": ("boxes", "name"), "pad_to": {"boxes": (4,)}}
    loader = stored.loader(3, transform=lambda pair, _: (pair[0].ravel(), pair[1] * 2), **options)
    boxes, names = next(iter(loader))
    assert (boxes.shape, names.tolist()) == ((3, 4), ["é0é0", "é1é1", "é2é2"])


@pytest.mark.parametrize(
    ("result", "error", "text"),
    [
        (lambda: 1 / 0, SourceError, "sample 42: ZeroDivisionError"),
        (lambda: next(iter(())), SourceError, "sample 42: StopIteration"),
        (lambda: None, SampleError, "sample 42 .* None"),
        (lambda: {"other": 1}, SampleError, "sample 42 .*other"),
        (lambda: {"id": [1]}, SampleError, "sample 42 .* for sample 40"),
    ],
)
def test_a_failing_transform_names_the_sample(stored, result, error, text, our_threads):
    def transform(sample, rng):
        return result() if sample["id"] == 42 else {"id": sample["id"]}

    seen = []
    with pytest.raises(error, match=text):
        seen.extend(stored.loader(8, transform=transform))
    assert flat(seen) == list(range(40)) and not our_threads()


@pytest.mark.parametrize("limit", [None, 0, "1MB"])
def test_damage_names_the_sample_and_the_file_after_the_batches_before_it(
    stored, path, tmp_path, limit, our_threads
):
    shutil.copytree(stored.path, path)
    cache = load(path, local=None if limit is None else tmp_path / "kept", local_limit=limit)
    loader, seen = cache.loader(4), []
    (file,) = path.glob("shard-00000-*.data-00002-*")
    flip(file, 14 * 14 * 3 * 9 + 5)
    with pytest.raises(CorruptCacheError, match=f"Sample 9 .*{file}"):
        seen.extend(loader)
    assert checked(seen) == list(range(8)) and not our_threads()


def test_leaving_early_leaves_no_thread(cache, our_threads):
    for _ in cache.loader(2, epochs=None, threads=3):
        assert our_threads()
        break
    assert not our_threads()


def test_a_loader_can_be_pickled(cache):
    loader = cache.loader(8, shuffle=True)
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader)


def test_jax_arrays(stored):
    device = jax.devices()[0]
    view = stored.with_fields(half=np.ones(COUNT, ml_dtypes.bfloat16))
    for place in (None, device, jax.sharding.SingleDeviceSharding(device)):
        batches = list(view.loader(64, to="jax", device=place))
        assert checked(batches) == list(range(COUNT))
        assert batches[0]["half"].devices() == batches[0]["boxes"][1].devices() == {device}
    with pytest.raises(UsageError, match="1099511627776, which JAX would silently cut"):
        list(stored.with_fields(key=np.full(COUNT, 2**40)).loader(8, to="jax"))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"to": "tensorflow"}, "to must be one of"),
        ({"device": "cpu"}, "NumPy has no devices"),
        ({"device": "cpu", "to": "jax"}, "jax.devices"),
        ({"transform": 3}, "function of"),
        ({"transform": lambda sample: sample}, r"function of \(sample, rng\)"),
        ({"threads": -1}, "threads must be"),
        ({"in_memory": True}, "no option 'in_memory'"),
        ({"num_workers": 2}, "threads="),
        ({"fields": "label"}, "no field 'label'"),
        ({"weights": [1, 2]}, "one for each sample"),
        ({"shard": (0, 20), "drop_remainder": True}, "one full batch"),
    ],
)
def test_a_mistake_is_refused_at_once(stored, options, text):
    with pytest.raises(UsageError, match=text):
        stored.loader(8, **options)


def test_it_never_imports_tensorflow(stored, tmp_path):
    script = """
import sys, materialize
for options in {}, {"local": sys.argv[2], "local_limit": "1MB"}:
    cache = materialize.load(sys.argv[1], **options)
    loader = cache.loader(8, balance="name", pad_to={"boxes": (None, 2)}, transform=lambda s, _: s)
    assert len(list(loader)) == 13 and loader.state_dict()
assert not {"tensorflow", "keras", "jax", "torch"} & sys.modules.keys()
left_open = iter(loader)
next(left_open)
"""
    run_python("-c", script, stored.path, tmp_path / "kept")
