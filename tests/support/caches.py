"""Small caches, and ways to read them, for the tests of the reading side."""

import itertools
import uuid

import numpy as np
import tensorflow as tf

from materialize import build, indexed, load
from materialize.reading.dataset import serve
from materialize.sampling.options import read_options
from materialize.storage.manifest import Manifest, read_manifest
from materialize.storage.places import open_store
from tests.support.helpers import image_and_label

READERS = ["mapped", "ram", "in_memory"]
SAMPLE_BYTES = 8 * 8 * 3 + 8


def store(samples, path, **options):
    """A cache of exactly these samples."""
    return build(iter(samples), len(samples), path, version="1", progress=False, **options)


def counted(n, path, rows_per_shard=None, **options):
    """A cache of (image, number)."""
    size = rows_per_shard and rows_per_shard * SAMPLE_BYTES
    return build(
        indexed(image_and_label), n, path, shard_size=size, workers=1, progress=False, **options
    )


def ram_url():
    return f"ram://{uuid.uuid4().hex}/cache"


def in_ram(cache):
    """A copy in a file system that cannot be mapped."""
    return load(_copied_to_ram(cache))


def _copied_to_ram(cache):
    url = ram_url()
    tf.io.gfile.makedirs(url)
    for file in cache.path.iterdir():
        if file.is_file():
            tf.io.gfile.copy(str(file), f"{url}/{file.name}")
    return url


def served(cache, reader, **options):
    if reader == "ram":
        return in_ram(cache).dataset(**options)
    return cache.dataset(in_memory=reader == "in_memory", **options)


def viewed(cache, reader, selected=None, **options):
    """Serves positions of one cache, or of a list of them end to end."""
    caches = cache if isinstance(cache, list) else [cache]
    stores = [open_store(_copied_to_ram(one) if reader == "ram" else one.path) for one in caches]
    manifests = [*map(read_manifest, stores)]
    spans = [span for pair in zip(manifests, stores, strict=True) for span in Manifest.spans(*pair)]
    options = read_options(in_memory=reader == "in_memory", **options)
    selected = None if selected is None else np.asarray(selected)
    return serve(manifests[0].schema, spans, options, selected=selected)


def shards(cache):
    return read_manifest(open_store(cache.path)).shards


def batches(dataset):
    """The labels of each batch."""
    return [labels.numpy().tolist() for _, labels in dataset]


def unbatched(dataset):
    """The NumPy samples of dense or ragged batches."""
    samples = []
    for batch in dataset:
        columns = [_rows(values) for values in tf.nest.flatten(batch)]
        samples += [tf.nest.pack_sequence_as(batch, row) for row in zip(*columns, strict=True)]
    return samples


def _rows(values):
    if not isinstance(values, tf.RaggedTensor):
        return list(values.numpy())
    inner, splits = _rows(values.values), values.row_splits.numpy()
    empty = np.zeros([0, *(n or 0 for n in values.shape[2:])], values.dtype.as_numpy_dtype)
    return [
        np.array(inner[low:high], empty.dtype) if low < high else empty
        for low, high in itertools.pairwise(splits)
    ]


def graph_ops(dataset):
    """The ops of a dataset's graph and of its function library."""
    text = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(dataset), external_state_policy=1
    )
    graph = tf.compat.v1.GraphDef.FromString(text.numpy())
    functions = (function.node_def for function in graph.library.function)
    return {node.op for nodes in (graph.node, *functions) for node in nodes}
