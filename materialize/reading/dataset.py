"""Puts a dataset together: sampling gives the order, a reader fetches, and decoding follows.

It warns of choices that make reading slow, and of a resume that may not be what it seems.
"""

import dataclasses
import os
import platform
from collections.abc import Callable, Sequence
from typing import Any

import humanfriendly
import numpy as np
import tensorflow as tf
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from materialize.errors import UsageError, warn
from materialize.reading import embedded
from materialize.reading.added import AddedReader
from materialize.reading.codecs import check_supported
from materialize.reading.elements import elements_of, single_samples, weigh_padding
from materialize.reading.fields import Added, ServedFields
from materialize.reading.hosts import Note, attach_note, choose_seed, guard_keras, iteration_seeds
from materialize.reading.mapped import MappedReader
from materialize.reading.ranges import RangeReader, can_read_in_ranges
from materialize.reading.rows import RowGroups, served_bytes, stored_bytes_of
from materialize.reading.stages import fast_flat_map
from materialize.reading.streams import StreamReader
from materialize.sampling.indices import (
    Positions,
    Weights,
    narrowed_view,
    weights_of_each,
)
from materialize.sampling.options import Epochs, ReadOptions, start_within_a_step
from materialize.sampling.order import Order
from materialize.schema.fields import Schema, grafted
from materialize.storage.access import memory_bytes
from materialize.storage.block import Span
from materialize.storage.locks import Pin
from materialize.storage.stores import tensorflow_reads

# glibc gives most buffers of this size fresh pages, and each of those faults.
LARGE_BATCH_BYTES = 16 << 20
_ALLOCATOR_SETTING = "TF_CPU_ALLOCATOR_USE_BFC"
# How many times over an epoch may read a bucket: without a word, and at all.
_QUIET_TIMES_READ, _MOST_TIMES_READ = 4, 100


def element_spec(schema: Schema) -> Any:
    return schema.tree.pack(tf.TensorSpec(field.shape, field.dtype) for field in schema.fields)


def serve(
    schema: Schema,
    spans: list[Span],
    options: ReadOptions,
    *,
    selected: Positions | None = None,
    weights: Weights | None = None,
    added: Sequence[Added] = (),
) -> tf.data.Dataset:
    """Serves the samples of `spans`, or those at the positions `selected` among them.

    `weights` has one number for each served sample, and takes the place of `options.weights`.
    """
    stored = sum(span.rows for span in spans)
    view = None if selected is None else narrowed_view(selected, stored)
    count = stored if view is None else len(view)
    weights = weights_of_each(count, options.weights, weights)
    if weights is not None:
        # Draws are random, so each iteration needs a seed of its own.
        options = dataclasses.replace(options, shuffle=True)
    whole = grafted({(): schema, **{one.path: one.schema for one in added}})
    fields, epochs = ServedFields(whole, options), Epochs(options, count)
    check_supported(served.field for served in fields.served)
    own = fields.within((), schema)
    added = [one for one in added if fields.within(one.path, one.schema).served]
    own.added_bytes = sum(one.sample_bytes + 1 for one in added)
    reader = _reader(own, spans, view, weights, epochs)
    advise_on_allocator(options, fields)
    is_remote = isinstance(reader, RangeReader | StreamReader)
    _advise_on_start(epochs, in_stretches=options.in_blocks or is_remote)
    mapped = reader.spans if isinstance(reader, MappedReader) else []
    if mapped and weights is None:
        _advise_on_shuffle(options, own, spans, count)
    row_groups: Callable[[tf.Tensor], RowGroups] = reader.row_groups
    if added:
        beside = AddedReader(fields, reader, own, added, epochs)
        row_groups, mapped = beside.row_groups, [*mapped, *beside.spans]

    def iteration(seed: tf.Tensor) -> tf.data.Dataset:
        elements = elements_of(fields, row_groups(seed), options)
        return weigh_padding(elements, epochs) if options.pad_batches else elements

    return dataset_of(iteration, fields, options, epochs.length, Pin(mapped) if mapped else None)


def dataset_of(
    iteration: Callable[[tf.Tensor], tf.data.Dataset],
    fields: ServedFields,
    options: ReadOptions,
    length: int | None,
    pin: object,
    prefetch: int = 0,
) -> tf.data.Dataset:
    """Runs `iteration(a new seed)` for each iterator. `pin` lives as long as any of them can."""
    seed = choose_seed(options) if options.shuffle else 0
    once = tf.data.Dataset.range(1)
    # Not take(1): the tf.data service would hand a seed, and so every sample, to each worker.
    seeds = tf.data.Dataset.zip(once, iteration_seeds(seed)) if options.shuffle else once
    dataset = fast_flat_map(seeds, lambda *element: iteration(element[-1]), pin)
    if options.batch_size is None:
        # Out here, a sample has one stage less to pass.
        dataset = single_samples(fields, dataset)
    cardinality = tf.data.INFINITE_CARDINALITY if length is None else length
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(cardinality))
    if prefetch:
        dataset = dataset.prefetch(prefetch)
    settings, policies = tf.data.Options(), tf.data.experimental.AutoShardPolicy
    policy = policies.OFF if options.shard else policies.DATA
    settings.experimental_distribute.auto_shard_policy = policy
    dataset = dataset.with_options(settings)
    attach_note(dataset, Note(options.batch_size is not None, options.hosts, seed))
    guard_keras()
    return dataset


def _reader(
    fields: ServedFields,
    spans: list[Span],
    view: Positions | None,
    weights: Weights | None,
    epochs: Epochs,
) -> MappedReader | embedded.EmbeddedReader | RangeReader | StreamReader:
    # Of all the fields, so that the order is the same whichever of them are served.
    size = stored_bytes_of(fields.schema.fields, fields.schema, spans)
    if epochs.options.in_memory:
        # Each selected sample is put in the graph once, and the view then counts among those.
        kept, view = (None, None) if view is None else np.unique(view, return_inverse=True)
        return embedded.EmbeddedReader(fields, spans, kept, _order(epochs, view, weights, size))
    remote = [span.store.url for span in spans if not span.store.is_local]
    if not remote:
        return MappedReader(fields, spans, view, _order(epochs, view, weights, size))
    if unreadable := [url for url in dict.fromkeys(remote) if not tensorflow_reads(url)]:
        raise UsageError(
            f"TensorFlow cannot read {unreadable[0]}. Copy it to this machine with "
            "load(url, local='folder'), or use loader(), which needs no TensorFlow."
        )
    if weights is None and can_read_in_ranges(fields, spans, view, epochs.options.shuffle):
        return RangeReader(fields, spans, view, epochs)
    reader = StreamReader(fields, spans, view, weights, epochs)
    _check_graph_bytes(reader.order.graph_bytes, epochs)
    _check_times_read(reader.order.times_read, remote[0], has_weights=weights is not None)
    return reader


def _order(
    epochs: Epochs, view: Positions | None, weights: Weights | None, sample_bytes: int
) -> Order:
    order = Order(epochs, view, weights, sample_bytes)
    _check_graph_bytes(order.graph_bytes, epochs)
    return order


def _check_graph_bytes(size: int, epochs: Epochs) -> None:
    if size > embedded.GRAPH_BYTES:
        raise UsageError(
            f"The selection and weights of {epochs.count:,} samples take "
            f"{humanfriendly.format_size(size)} in the graph, past its limit of "
            f"{humanfriendly.format_size(embedded.GRAPH_BYTES)}. Serve fewer samples at a time."
        )


def _check_times_read(times: float, url: str, has_weights: bool) -> None:
    if times <= _QUIET_TIMES_READ:
        return
    cause = "to keep this view's order, which shuffle=True would not need"
    if has_weights:
        cause = "to keep the draws of its rarest samples apart"
    message = (
        f"Each epoch would read {url} {times:,.0f} times over, {cause}. Serve it from a copy on "
        "this machine's disk, with load(url, local='folder'), or pass in_memory=True if it is "
        "small."
    )
    if times > _MOST_TIMES_READ:
        raise UsageError(message)
    warn(message)


_told: set[str] = set()


def advise_on_allocator(options: ReadOptions, fields: ServedFields) -> None:
    largest_field = max(served.field.decoded.row_bytes for served in fields.served)
    batch_bytes = largest_field * options.element_size
    if batch_bytes >= LARGE_BATCH_BYTES and _has_glibc_allocator():
        _tell_once(
            _ALLOCATOR_SETTING,
            f"Each batch takes {humanfriendly.format_size(batch_bytes)}, and the default allocator "
            "keeps getting that much anew from the system, which can halve the speed of reading. "
            f"Set {_ALLOCATOR_SETTING}=true in the environment before Python starts, so that "
            "TensorFlow reuses its memory. Set it to false to keep the default and silence this.",
        )


def _advise_on_shuffle(
    options: ReadOptions, fields: ServedFields, spans: list[Span], count: int
) -> None:
    """For an exact shuffle that serves `count` of the samples of `spans`."""
    needed = served_bytes(fields, spans) * min(count, sum(span.rows for span in spans))
    memory = memory_bytes()
    if options.shuffle and not options.in_blocks and needed > memory:
        url = spans[0].store.url
        _tell_once(
            url,
            f"The samples served from {url} take {humanfriendly.format_size(needed)}, and this "
            f"machine has {humanfriendly.format_size(memory)} of memory. An exact shuffle will "
            'read the disk many times over in each epoch. Pass shuffle="blocks" to read it once.',
        )


def _advise_on_start(epochs: Epochs, in_stretches: bool) -> None:
    """`in_stretches` says that each host serves one stretch of the epoch, not every nth place."""
    options = epochs.options
    if options.start % options.replicas:
        warn(start_within_a_step(options))
    if in_stretches and options.shard and epochs.skipped_elements:
        warn(
            f"start= resumes this epoch only if the stopped run also had {options.hosts} as its "
            'number of hosts, and the same batch_size. With shuffle="blocks" or from a bucket, '
            "each host serves its own stretch of the epoch, so another number would lose some "
            "samples and repeat others. To change the hosts, start at the beginning of an epoch: "
            f"here start={options.start - epochs.skipped_elements}."
        )


def _has_glibc_allocator() -> bool:
    """False too if the user has tuned it, or has made a choice about TensorFlow's."""
    is_chosen = _ALLOCATOR_SETTING in os.environ or "MALLOC_MMAP_MAX_" in os.environ
    is_replaced = "malloc" in os.environ.get("LD_PRELOAD", "")
    # Where oneDNN is on, as it is by default on newer processors, TensorFlow reuses its memory.
    if is_chosen or is_replaced or IsMklEnabled():
        return False
    return platform.libc_ver()[0] == "glibc"


def _tell_once(subject: str, message: str) -> None:
    if subject not in _told:
        _told.add(subject)
        warn(message)
