"""Every reader gives encoded fields back with their own dtype and shape, and the same values."""

import itertools
import json

import h5py
import numpy as np
import pytest
import tensorflow as tf

from materialize import MaterializeError, build, concat, follow, indexed, stream
from materialize.maintenance.tfrecord import export_tfrecord
from materialize.reading import codecs as graph_codecs
from materialize.storage.manifest import read_manifest
from materialize.storage.places import open_store
from materialize.storage.sizes import decoded_sample_bytes, field_sizes
from tests.codecs.samples import crop, photo
from tests.codecs.support import HAS_ZSTD, ZSTD
from tests.support.caches import READERS, graph_ops, served, unbatched
from tests.support.helpers import plain

pytestmark = pytest.mark.filterwarnings("ignore:The shape of field")
N = 7
EXACT = {"label": ZSTD, "mask": "zlib", "tile": "png", "words": "zlib", "name": ZSTD}
LOSSY = {"image": "jpeg:90", "flow": "uint8@0..1", "boxes": "float16"}


def sample(i):
    return {
        **crop(i),
        "flow": photo(i, 4, 4) / np.float32(255),
        "tile": photo(i, 3 + i % 2, 5).astype(np.uint16) * 200,
        "boxes": np.full((i % 3, 4), i / 7, np.float32),
        "words": np.array([b"w" * i] * (1 + i % 2), object),
        "name": f"slide {i}",
        "raw": i,
    }


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("codecs")
    options = {"workers": 1, "progress": False, "shard_size": 4000}
    return {
        name: build(indexed(sample), N, folder / name, **options, **more)
        for name, more in {
            "raw": {},
            "tf": {"codecs": EXACT | LOSSY},
            "hdf5": {"codecs": EXACT | LOSSY, "format": "hdf5"},
        }.items()
    }


@pytest.fixture
def cache(caches):
    return caches["tf"]


def test_numpy_gives_exact_fields_exactly_and_lossy_ones_closely(caches, format):
    assert caches[format].element_spec == caches["raw"].element_spec
    for got, wanted in zip(caches[format], caches["raw"], strict=True):
        for name in EXACT:
            assert plain(got[name]) == plain(wanted[name])
        for name, tolerance in {"image": 16, "flow": 1e-6, "boxes": 1e-3}.items():
            assert got[name].dtype == wanted[name].dtype
            np.testing.assert_allclose(got[name], wanted[name], 0, tolerance)


@pytest.mark.parametrize("reader", READERS)
def test_the_graph_gives_what_numpy_does(caches, reader):
    cache = caches["hdf5" if reader == "ram" else "tf"]
    batches = served(cache, reader, batch_size=3, shuffle=True)
    assert batches.element_spec == caches["raw"].dataset(batch_size=3).element_spec
    got = sorted(unbatched(batches), key=lambda sample: sample["raw"])
    assert plain(got) == plain(list(cache))
    assert not {op for op in graph_ops(batches) if "PyFunc" in op}


def test_without_batches(cache):
    samples = cache.dataset()
    assert samples.element_spec == cache.element_spec
    assert plain(list(samples.as_numpy_iterator())) == plain(list(cache))


def test_a_live_reader(cache):
    for got in unbatched(itertools.islice(follow(cache.path, batch_size=2), 4)):
        assert plain(got) == plain(cache[got["raw"]])


def test_padding_and_full_batches_have_static_shapes(cache):
    options = {"fields": ("image", "tile"), "pad_to": {"tile": (5, 5, 3)}}
    images, tiles = next(
        iter(dataset := cache.dataset(batch_size=2, drop_remainder=True, **options))
    )
    assert [spec.shape for spec in dataset.element_spec] == [(2, 24, 32, 3), (2, 5, 5, 3)]
    assert (images[1].numpy() == cache[1]["image"]).all()
    assert (tiles[1, :4].numpy() == cache[1]["tile"]).all() and not tiles[1, 4:].numpy().any()


def test_an_iterator_can_be_checkpointed(cache, tmp_path):
    iterator = iter(cache.dataset(batch_size=2, fields=("image", "mask", "label")))
    next(iterator)
    checkpoint = tf.train.Checkpoint(iterator=iterator)
    saved = checkpoint.save(tmp_path / "state")
    next(iterator)
    checkpoint.restore(saved)
    assert next(iterator)[2].numpy().tolist() == [2, 3]


def test_columns_and_views(caches, cache):
    assert cache.column("label").tolist() == [*range(N)]
    for name in ("image", "flow", "mask"):
        assert plain(cache.column(name)) == plain(np.stack([sample[name] for sample in cache]))
    assert plain(cache.gather([4, 2])["image"][0]) == plain(cache[4]["image"])
    view = concat([cache, caches["hdf5"]]).select([N + 5, 1])
    images = view.dataset(fields="image").as_numpy_iterator()
    assert plain(list(images)) == plain([cache[5]["image"], cache[1]["image"]])


def test_a_preview_shows_decoded_pictures(tmp_path):
    raw = build(indexed(crop), 2, tmp_path / "a", workers=1)
    exact = build(indexed(crop), 2, tmp_path / "b", workers=1, codecs={"image": "zlib"})
    pictures = [cache._repr_html_().split("<img")[1:] for cache in (raw, exact)]
    assert pictures[0] and pictures[0] == pictures[1]


def test_a_tfrecord_export_is_decoded_and_says_what_was_lossy(cache, tmp_path):
    (file,) = export_tfrecord(cache.path, tmp_path / "records")
    first = tf.train.Example.FromString(next(iter(tf.data.TFRecordDataset(file))).numpy())
    for name in ("image", "mask"):
        assert first.features.feature[name].int64_list.value == cache[0][name].ravel().tolist()
    features = json.loads((tmp_path / "records" / "features.json").read_text())["features"]
    assert {n: f["decoded_from"] for n, f in features.items() if "decoded_from" in f} == LOSSY


def test_stock_tensorflow_and_plain_h5py_read_the_same_bytes(caches):
    fields = read_manifest(open_store(caches["tf"].path)).schema.fields
    specs = tuple(
        tf.TensorSpec((), tf.string) if f.is_compressed else tf.TensorSpec(f.shape, f.stored.dtype)
        for f in fields
    )
    prefix = min(caches["tf"].path.glob("*.index")).with_suffix("")
    nothing = tf.data.Dataset.from_generator(lambda: iter(()), output_signature=specs)
    second = list(nothing.cache(str(prefix)).as_numpy_iterator())[1]
    stock = dict(zip(sorted(sample(0)), second, strict=True))
    assert (tf.io.decode_png(stock["tile"], dtype=tf.uint16).numpy() == sample(1)["tile"]).all()
    assert (stock["flow"] == photo(1, 4, 4)).all()
    with h5py.File(min(caches["hdf5"].path.glob("*.h5"))) as file:
        for name in (*EXACT, "image"):
            start, stop = file[f"{name}.%offsets"][1:3]
            assert file[name][start:stop].tobytes() == stock[name]
            assert tuple(file[f"{name}.%shapes"][1]) == np.shape(sample(1)[name])
        assert (file["flow"][1] == stock["flow"]).all()
        assert dict(file["flow"].attrs) == {"dtype": b"float32", "codec": b"uint8@0..1"}


def test_raw_sizes_are_those_of_a_cache_without_codecs(caches):
    def sizes(cache):
        store = open_store(cache.path)
        manifest = read_manifest(store)
        by_field = field_sizes(manifest.schema, manifest.spans(store))
        assert sum(size.stored for size in by_field) == sum(s.bytes for s in manifest.shards)
        return by_field, decoded_sample_bytes(manifest.schema, manifest.spans(store))

    (encoded, estimate), (raw, actual) = sizes(caches["tf"]), sizes(caches["raw"])
    assert [size.raw for size in encoded] == [size.stored for size in raw]
    assert estimate == pytest.approx(actual, rel=0.05)


def test_zstd_on_a_tensorflow_that_lacks_it(path, monkeypatch):
    if HAS_ZSTD:
        # On TensorFlow 2.16 this test runs as it is.
        monkeypatch.setattr(graph_codecs, "_has_zstd", lambda: False)
    cache = build(indexed(crop), 2, path, workers=1, codecs={"mask": "zstd"})
    for read in (cache.dataset, lambda: follow(path)):
        with pytest.raises(MaterializeError, match=r"cannot decode. Upgrade .* --codec FIELD=zlib"):
            read()
    assert (cache[1]["mask"] == crop(1)["mask"]).all()
    assert len(list(cache.dataset(fields="label"))) == 2


def test_a_stream_decodes_the_journal(path):
    with stream(indexed(crop), 10**9, path, workers=1, codecs={"mask": "zlib"}) as live:
        masks, labels = next(iter(live.dataset(batch_size=2, fields=("mask", "label"))))
        assert list(path.rglob("*.chunk")) and not list(path.glob("*.rows"))
    assert (masks[0].numpy() == crop(int(labels[0]))["mask"]).all()
