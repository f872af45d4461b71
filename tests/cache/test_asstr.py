"""`Cache.asstr`."""

import pickle

import pytest

from materialize import StaleCacheError, UsageError, build, concat, derive, for_each, indexed

NAMES = ["Sé", "", "a\0", "not UTF-8: \udcff"]


def samples_of(number):
    name = NAMES[number]
    yield {"name": name, "pair": [name, "x"], "words": [name] * (number + 1), "number": number}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with pytest.warns(match="varies"):
        return build(for_each(range(4), samples_of), None, tmp_path_factory.mktemp("c"), workers=1)


def as_lists(sample):
    return {key: one if key == "name" else one.tolist() for key, one in sample.items()}


def test_every_way_to_read_gives_what_the_source_gave(cache):
    text, expected = cache.asstr(), [next(samples_of(number)) for number in range(4)]
    for samples in (text, text[:], [text[i] for i in range(4)], text.__getitems__(range(4))):
        assert [*map(as_lists, samples)] == expected
    batch = text.gather([[3], [0]])
    assert batch["pair"].tolist() == [[[NAMES[3], "x"]], [[NAMES[0], "x"]]]
    assert batch["words"][0, 0].tolist() == [NAMES[3]] * 4
    assert text.column("name").tolist() == NAMES
    assert "Sé" in text._repr_html_()


def test_the_samples_and_the_graph_stay_as_they_are(cache):
    text = cache.asstr()
    assert text.snapshot == cache.snapshot
    assert cache[0]["name"] == next(iter(text.dataset(fields="name"))).numpy() == "Sé".encode()


def test_views_of_it_give_str_too(cache):
    text = cache.asstr()
    joined = text.join({"id": range(4), "site": NAMES}, on="id").with_fields(note=NAMES, old=cache)
    view = pickle.loads(pickle.dumps(concat([joined, joined]).select([4, 1, 6, 3])))
    for field in ("name", "site", "note", "old.name"):
        assert view.column(field).tolist() == NAMES
    for (ours, _), (theirs, _) in zip(*(c.folds(2, by="name") for c in (text, cache)), strict=True):
        assert ours.column("name").tolist() == [NAMES[i] for i in theirs.column("number")]
    with pytest.raises(UsageError, match="Only some views"):
        concat([text, cache])


def kinds_in_batch(names):
    return [type(name).__name__ for name in names]


def kinds_in_view(names):
    yield from kinds_in_batch(names.select([0]))


def test_derive_may_ask_for_it(cache, path):
    source = derive(cache, lambda names: kinds_in_view(names.asstr()), fields="name")
    assert list(build(source, None, path, workers=1)) == [b"str"] * 4


@pytest.mark.parametrize(
    "source",
    [
        lambda cache: derive(cache, kinds_in_batch, fields="name", batch_size=2),
        lambda cache: derive(cache, kinds_in_view, fields="name"),
        lambda cache: indexed(lambda i: type(cache[i]["name"]).__name__, 4),
    ],
)
@pytest.mark.filterwarnings("ignore::materialize.MaterializeWarning")
def test_what_was_made_from_bytes_is_stale(cache, path, source):
    assert list(build(source(cache), None, path, workers=1)) == [b"bytes"] * 4
    with pytest.raises(StaleCacheError):
        build(source(cache.asstr()), None, path, workers=1)
    again = build(source(cache.asstr()), None, path, workers=1, on_stale="rebuild")
    assert list(again) == [b"str"] * 4
