import json
import os

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from materialize import CorruptCacheError, MaterializeWarning, UsageError, build, for_each
from materialize.maintenance.tfrecord import export_tfrecord
from tests.support.helpers import flip, plain

LISTS = {"int64_list": tf.int64, "float_list": tf.float32, "bytes_list": tf.string}


def sample(i):
    return {
        "image": np.full((2, 2, 3), 250 + i, np.uint8),
        "boxes": np.full((i, 4), 0.1, np.float32),
        "exact": np.full(i, 0.1),
        "huge": np.uint64(2**64 - 1),
        "half": np.array(0.1, ml_dtypes.bfloat16),
        "wave": np.complex64(1 + 2j),
        "flag": i > 0,
        "name": b"caf\xc3\xa9\0",
        "words": np.array([b"", b"a\0"], object),
    }


def parsed(record, features):
    """Reads a record with plain TensorFlow, going by features.json alone."""
    values = {}
    for name, feature in features.items():
        spec = {
            name: tf.io.VarLenFeature(LISTS.get(feature["encoding"], tf.string)),
            f"{name}/shape": tf.io.VarLenFeature(tf.int64),
        }
        found = tf.io.parse_single_example(record, spec)
        flat, dtype = found[name].values, tf.as_dtype(feature["dtype"])
        raw = feature["encoding"] == "raw"
        flat = np.frombuffer(flat[0].numpy(), dtype.name) if raw else tf.cast(flat, dtype).numpy()
        shape = found[f"{name}/shape"].values if None in feature["shape"] else feature["shape"]
        values[name] = flat.reshape(shape)[()]
    return values


def test_plain_tensorflow_reads_every_value_back(tmp_path):
    with pytest.warns(MaterializeWarning, match="varies"):
        cache = build([*map(sample, range(5))], None, tmp_path / "a")
    files = export_tfrecord(cache.path, tmp_path / "out", shard_bytes=250)
    described = json.loads((tmp_path / "out/features.json").read_text())
    assert [file.name for file in files] == described["files"] and len(files) == 3
    records = tf.data.TFRecordDataset([*map(str, files)])
    assert plain([parsed(record, described["features"]) for record in records]) == plain([*cache])


def test_a_failed_export_leaves_nothing(tmp_path, make):
    make(tmp_path / "a")
    flip(max((tmp_path / "a").glob("*.data-00000-*")))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CorruptCacheError, match="at row"):
        patch.setattr("materialize.storage.verify._SMALL_CACHE_BYTES", 0)
        export_tfrecord(tmp_path / "a", tmp_path / "out", shard_bytes=500)
    assert os.listdir(tmp_path) == ["a"]


def test_a_rerun_clears_up_after_a_kill_and_keeps_a_whole_export(tmp_path, make):
    make(tmp_path / "a")
    (tmp_path / "out").mkdir()
    (tmp_path / ".out.materialize-partial").mkdir()
    (tmp_path / ".out.materialize-partial/part-00000-of-00009.tfrecord").touch()
    files = export_tfrecord(tmp_path / "a", tmp_path / "out")
    assert export_tfrecord(tmp_path / "a", tmp_path / "out") == files
    assert sorted(os.listdir(tmp_path)) == ["a", "out"]
    assert sorted(os.listdir(tmp_path / "out")) == ["features.json", files[0].name]


def test_other_destinations_are_refused(tmp_path, make):
    make(tmp_path / "a")
    export_tfrecord(make(tmp_path / "b", seed=1).path, tmp_path / "out")
    for place in ("out", "a"):
        with pytest.raises(UsageError, match="not empty"):
            export_tfrecord(tmp_path / "a", tmp_path / place)
    with pytest.raises(UsageError, match="local folder"):
        export_tfrecord(tmp_path / "a", "ram://records")


def test_an_export_from_before_an_update_does_not_pass_for_a_new_one(path, tmp_path):
    def update(values):
        source = for_each(values, lambda value: [value])
        build(source, None, path, workers=1, on_stale="rebuild")

    update([1, 2])
    export_tfrecord(path, tmp_path / "out")
    update([1, 3])
    with pytest.raises(UsageError, match="not empty"):
        export_tfrecord(path, tmp_path / "out")
