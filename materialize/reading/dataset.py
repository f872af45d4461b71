"""Puts a dataset together: sampling gives the order, a reader fetches, and decoding follows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import humanfriendly
import numpy as np
import tensorflow as tf

from materialize.errors import UsageError
from materialize.reading import embedded
from materialize.reading.advice import advise_on_allocator, advise_on_shuffle, advise_on_start
from materialize.reading.codecs import check_supported
from materialize.reading.elements import elements_of
from materialize.reading.fields import ServedFields
from materialize.reading.keras_guard import guard_keras
from materialize.reading.lifetime import tensor_holding
from materialize.reading.mapped import MappedReader
from materialize.reading.notes import Note, attach_note
from materialize.reading.padded_batches import weigh_padding
from materialize.reading.ranges import NEEDS_A_LOCAL_COPY, RangeReader
from materialize.reading.single_samples import single_samples
from materialize.reading.stages import fast_flat_map
from materialize.reading.take import stored_bytes_of
from materialize.sampling.epochs import Epochs
from materialize.sampling.options import ReadOptions
from materialize.sampling.order import Order
from materialize.sampling.seeds import choose_seed, iteration_seeds
from materialize.sampling.views import Positions, checked_view
from materialize.sampling.weights import Weights, checked_weights
from materialize.schema.fields import Schema
from materialize.storage.block import Span
from materialize.storage.locks import Pin


def element_spec(schema: Schema) -> Any:
    return schema.tree.pack(tf.TensorSpec(field.shape, field.dtype) for field in schema.fields)


def serve(
    schema: Schema,
    spans: list[Span],
    options: ReadOptions,
    *,
    selected: Positions | None = None,
    weights: Weights | None = None,
) -> tf.data.Dataset:
    """Serves the samples of `spans`, or those at the positions `selected` among them.

    `weights` has one number for each served sample, and takes the place of `options.weights`.
    """
    stored = sum(span.rows for span in spans)
    view = None if selected is None else checked_view(selected, stored)
    count = stored if view is None else len(view)
    weights = _weights(options, weights, count)
    if weights is not None:
        # Draws are random, so each iteration needs a seed of its own.
        options = dataclasses.replace(options, shuffle=True)
    fields, epochs = ServedFields(schema, options), Epochs(options, count)
    check_supported(served.field for served in fields.served)
    reader = _reader(fields, spans, view, weights, epochs)
    advise_on_allocator(options, fields)
    advise_on_start(epochs, in_stretches=options.in_blocks or isinstance(reader, RangeReader))
    if isinstance(reader, MappedReader) and weights is None:
        advise_on_shuffle(options, fields, spans, count)

    def iteration(seed: tf.Tensor) -> tf.data.Dataset:
        elements = elements_of(fields, reader.row_groups(seed), options)
        return weigh_padding(elements, epochs) if options.pad_batches else elements

    pin = Pin(reader.spans) if isinstance(reader, MappedReader) else None
    return dataset_of(iteration, fields, options, epochs.length, pin)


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
    dataset = fast_flat_map(seeds, lambda *element: iteration(element[-1]), tensor_holding(pin))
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


def _weights(options: ReadOptions, given: Weights | None, count: int) -> Weights | None:
    weights = options.weights if given is None else checked_weights(given)
    if weights is not None and len(weights) != count:
        raise UsageError(
            f"weights has {len(weights):,} numbers, and there are {count:,} samples. "
            "Give one for each sample; for a view, one for each of the view's own."
        )
    return weights


def _reader(
    fields: ServedFields,
    spans: list[Span],
    view: Positions | None,
    weights: Weights | None,
    epochs: Epochs,
) -> MappedReader | embedded.EmbeddedReader | RangeReader:
    # Of all the fields, so that the order is the same whichever of them are served.
    size = stored_bytes_of(fields.schema.fields, fields.schema, spans)
    if epochs.options.in_memory:
        # Each selected sample is put in the graph once, and the view then counts among those.
        kept, view = (None, None) if view is None else np.unique(view, return_inverse=True)
        return embedded.EmbeddedReader(fields, spans, kept, _order(epochs, view, weights, size))
    remote = [span.store.url for span in spans if not span.store.is_local]
    if not remote:
        return MappedReader(fields, spans, view, _order(epochs, view, weights, size))
    if weights is not None:
        raise UsageError(
            f"weights= and balance= draw single samples, and {remote[0]} can only be read in "
            f"long ranges. {NEEDS_A_LOCAL_COPY}"
        )
    return RangeReader(fields, spans, view, epochs)


def _order(
    epochs: Epochs, view: Positions | None, weights: Weights | None, sample_bytes: int
) -> Order:
    order = Order(epochs, view, weights, sample_bytes)
    if order.graph_bytes > embedded.GRAPH_BYTES:
        raise UsageError(
            f"The selection and weights of {epochs.count:,} samples take "
            f"{humanfriendly.format_size(order.graph_bytes)} in the graph, past its limit of "
            f"{humanfriendly.format_size(embedded.GRAPH_BYTES)}. Serve fewer samples at a time."
        )
    return order
