"""Lists as detection and chat data have them: empty ones, and lists of records."""

import numpy as np
import pytest

from materialize import SampleError, build, for_each, indexed, load, merge, stream
from tests.support.helpers import plain

pytestmark = pytest.mark.filterwarnings("ignore:The shape of field")

EMPTY_FORMS = {
    "list": lambda: [],
    "array": lambda: np.array([]),
    "typed array": lambda: np.array([], np.float32),
}


def typed(index, counts):
    count = counts[index]
    return {
        "id": index,
        "boxes": np.full((count, 4), index, np.float32),
        "labels": np.arange(count),
        "names": np.array([b"cat"] * count, object),
        "masks": np.full((count, 8, 8), index, np.uint8),
    }


def annotated(index, counts, form="list"):
    sample = typed(index, counts)
    return sample if counts[index] else {**dict.fromkeys(sample, EMPTY_FORMS[form]()), "id": index}


def expected(counts):
    return plain([typed(index, counts) for index in range(len(counts))])


def built(counts, path, n=None, form="list", **options):
    source = indexed(annotated, len(counts))
    return build(source, n, path, args=(counts, form), **{"workers": 1, **options})


@pytest.mark.parametrize("form", EMPTY_FORMS)
@pytest.mark.parametrize("counts", [(0, 0, 2, 0, 1), (2, 0, 1, 0)], ids=["first", "later"])
def test_an_empty_list_takes_its_fields_dtype_and_rank(path, counts, form):
    assert plain(list(built(counts, path, form=form))) == expected(counts)


@pytest.mark.parametrize(
    "options",
    [
        {"shard_size": 1},
        {"workers": 2},
        {"codecs": {"masks": "png", "names": "zlib", "boxes": "float16", "labels": "zstd"}},
    ],
    ids=["in shards of its own", "in workers", "with codecs"],
)
def test_however_it_is_stored(path, format, options):
    counts = (0, 0, 0, 2, *[0] * 8, 1, 0)
    cache = built(counts, path, format=format, **options)
    assert plain(list(cache)) == expected(counts)
    cache.verify()
    (boxes,) = cache.dataset(batch_size=len(counts), fields="boxes")
    assert boxes.shape == (len(counts), None, 4)
    assert tuple(boxes.row_lengths()) == counts
    assert not (path / "materialize.journal").exists()
    assert built(counts, path, spot_check=len(counts), **options).snapshot == cache.snapshot


@pytest.mark.parametrize("codecs", [None, {"masks": "png"}])
def test_a_cache_of_nothing_but_empty_lists_is_extended(tmp_path, format, codecs):
    counts, options = (0, 0, 0, 2, 0), {"format": format, "shard_size": 1, "codecs": codecs}
    short = built(counts, tmp_path / "a", n=3, **options)
    assert plain(short[0]["masks"]) == plain(np.array([]))
    assert [masks.shape for masks in short.dataset(fields="masks")] == [(0,)] * 3
    extended = built(counts, tmp_path / "a", **options)
    assert plain(list(load(tmp_path / "a"))) == expected(counts)
    assert extended.snapshot == built(counts, tmp_path / "b", **options).snapshot


def boxes_of(count):
    yield {"boxes": [[1.5] * 4] * max(count, 0)}


def test_an_update_brings_the_first_value_between_empty_lists(path):
    build(for_each([0, -1], boxes_of), None, path, shard_size=1)
    cache = build(for_each([0, 2, -1], boxes_of), None, path, on_stale="rebuild")
    assert [sample["boxes"].shape for sample in cache] == [(0, 4), (2, 4), (0, 4)]


def test_a_stream_serves_them_before_they_are_sealed(path):
    counts = (0, 0, 2, 0, 1, 0)
    source = indexed(annotated, len(counts))
    with stream(source, len(counts), path, args=(counts,), min_samples=len(counts)) as live:
        batch = next(iter(live.dataset(batch_size=len(counts))))
    found = zip(batch["id"].numpy(), batch["boxes"].row_lengths().numpy(), strict=True)
    assert dict(found) == dict(enumerate(counts))


def test_a_part_with_nothing_but_empty_lists_is_told_to_declare_them(tmp_path):
    for index in range(2):
        built((0, 0, 1, 2), tmp_path / f"{index}", part=(index, 2))
    with pytest.raises(SampleError, match=r"only empty values.*signature="):
        merge([tmp_path / "0", tmp_path / "1"], tmp_path / "merged")


@pytest.mark.parametrize("order", [1, -1])
def test_an_empty_list_is_no_number(path, order):
    with pytest.raises(SampleError, match=r"sample 1: field 'x' was expected to be"):
        build([{"x": []}, {"x": 1.5}][::order], None, path)


@pytest.mark.parametrize("order", [1, -1])
def test_an_empty_list_is_no_image(path, order):
    samples = [{"x": []}, {"x": np.zeros((4, 4), np.uint8)}][::order]
    with pytest.raises(SampleError, match=r"'x' has shape \(0, 4\), and png holds images"):
        build(samples, None, path, codecs={"x": "png"})


RECORD = {"area": 2.5, "label": 1}


@pytest.mark.parametrize("counts", [(1, 2), (2, 1), (0, 2), (2, 0), (200,)])
def test_a_list_of_records_is_told_how_to_be_stacked(tmp_path, counts):
    lists = [[RECORD] * count for count in counts]
    with pytest.raises(SampleError, match=r"\{key: \[record\[key\] for record in records\] for "):
        build([(7, records) for records in lists], None, tmp_path / "a")
    stacked = [{key: [record[key] for record in records] for key in RECORD} for records in lists]
    cache = build([(7, columns) for columns in stacked], None, tmp_path / "b")
    wanted = [{"area": np.full(count, 2.5), "label": np.ones(count, int)} for count in counts]
    assert plain([columns for _, columns in cache]) == plain(wanted)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([[RECORD], [RECORD] * 2], r"it is a list whose length varies.*\('area', 'label'\)"),
        ([{"a": [np.ones(2)] * count} for count in (1, 2)], "'a' is a list whose.*np.stack"),
        ([(1, 2), (1, 2, 3)], "field '2' is new"),
    ],
)
def test_other_lists_whose_length_varies(path, samples, message):
    with pytest.raises(SampleError, match=message):
        build(samples, None, path)
