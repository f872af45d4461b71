"""The stock ways to store and read the same samples, each set up as its guide advises."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

BATCH, BUFFER = 64, 1024
AUTOTUNE = tf.data.AUTOTUNE
# Takes whether to shuffle, and gives batches.
Reader = Callable[[bool], Any]


def _batches(samples: Any, shuffle: bool) -> Any:
    samples = samples.shuffle(BUFFER) if shuffle else samples
    ragged = not all(spec.shape.is_fully_defined() for spec in samples.element_spec)
    return (samples.ragged_batch(BATCH) if ragged else samples.batch(BATCH)).prefetch(AUTOTUNE)


def stock_cache(samples: Any, folder: Path) -> Reader:
    cached = samples.cache(str(folder / "stock"))
    cached.reduce(0, lambda count, _: count + 1)
    # From here on the input is never run. A bare one keeps its graph out of the timing.
    empty = tf.data.Dataset.from_generator(lambda: iter(()), output_signature=samples.element_spec)
    return lambda shuffle: _batches(empty.cache(str(folder / "stock")), shuffle)


def saved(samples: Any, folder: Path) -> Reader:
    samples.enumerate().save(str(folder / "saved"), shard_func=lambda i, _: i % 2)

    def both_shards(shards: Any) -> Any:
        return shards.interleave(lambda shard: shard, 2, num_parallel_calls=AUTOTUNE)

    loaded = tf.data.Dataset.load(str(folder / "saved"), reader_func=both_shards)
    return lambda shuffle: _batches(loaded.map(lambda _, sample: sample), shuffle)


def tfrecord(samples: Any, folder: Path) -> Reader:
    image, label = samples.element_spec
    files = [str(folder / f"{i}.tfrecord") for i in range(2)]
    with tf.io.TFRecordWriter(files[0]) as even, tf.io.TFRecordWriter(files[1]) as odd:
        for i, (x, y) in enumerate(samples.as_numpy_iterator()):
            example = tf.train.Example()
            feature = example.features.feature
            feature["x"].bytes_list.value.append(x if isinstance(x, bytes) else x.tobytes())
            (feature["y"].float_list if y.ndim else feature["y"].int64_list).value.extend(y.flat)
            (odd if i % 2 else even).write(example.SerializeToString())
    boxes = tf.io.RaggedFeature(tf.float32, partitions=[tf.io.RaggedFeature.UniformRowLength(4)])
    features = {
        "x": tf.io.FixedLenFeature((), tf.string),
        "y": boxes if label.shape.rank else tf.io.FixedLenFeature((), tf.int64),
    }

    def parse(records: Any) -> Any:
        parsed = tf.io.parse_example(records, features)
        if image.dtype == tf.string:
            return parsed["x"], parsed["y"]
        pixels = tf.io.decode_raw(parsed["x"], image.dtype)
        return tf.reshape(pixels, (-1, *image.shape)), parsed["y"]

    def read(shuffle: bool) -> Any:
        records = tf.data.TFRecordDataset(files, num_parallel_reads=AUTOTUNE)
        records = records.shuffle(BUFFER) if shuffle else records
        return records.batch(BATCH).map(parse, AUTOTUNE).prefetch(AUTOTUNE)

    return read


def h5py_generator(samples: Any, folder: Path) -> Reader:
    count, specs = len(samples), samples.element_spec
    with h5py.File(folder / "plain.h5", "w") as file:
        columns = [
            file.create_dataset(name, (count, *spec.shape), spec.dtype.name)
            for name, spec in zip("xy", specs, strict=True)
        ]
        for number, batch in enumerate(samples.batch(BATCH).as_numpy_iterator()):
            for column, values in zip(columns, batch, strict=True):
                column[number * BATCH : (number + 1) * BATCH] = values

    def slabs() -> Any:
        with h5py.File(folder / "plain.h5") as file:
            x, y = file["x"], file["y"]
            for start in range(0, count, BATCH):
                yield x[start : start + BATCH], y[start : start + BATCH]

    signature = tuple(tf.TensorSpec((None, *spec.shape), spec.dtype) for spec in specs)
    batches = tf.data.Dataset.from_generator(slabs, output_signature=signature).prefetch(AUTOTUNE)
    return lambda shuffle: _batches(batches.unbatch(), True) if shuffle else batches


class MemmapGather:
    """A limit: one copy of each sample, on one core, with no checksum and no TensorFlow."""

    def __init__(self, file: Path, count: int, row_bytes: int) -> None:
        self._rows = np.memmap(file, np.uint8, "r", shape=(count, row_bytes)).view(np.ndarray)

    def __iter__(self) -> Any:
        order = np.random.permutation(len(self._rows))
        # One buffer for all batches: a new one each time would measure page faults.
        out = np.empty((BATCH, self._rows.shape[1]), np.uint8)
        for at in range(0, len(order), BATCH):
            rows = order[at : at + BATCH]
            yield self._rows.take(rows, 0, out[: len(rows)], "clip")
