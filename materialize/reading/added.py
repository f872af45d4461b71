"""Fetches the fields that `join` and `with_fields` add, beside the rows that a reader fetches.

The reader says which of the view's samples each of its groups holds. The added fields of those
come from constants in the graph, or from another cache's files.
"""

from collections.abc import Sequence
from typing import Any

import humanfriendly
import numpy as np
import tensorflow as tf

from materialize.errors import UsageError
from materialize.reading import embedded
from materialize.reading.fields import Added, ServedField, ServedFields
from materialize.reading.mapped import MappedReader
from materialize.reading.ranges import RangeReader
from materialize.reading.rows import Fetcher, Raw, RowGroups
from materialize.reading.streams import StreamReader
from materialize.sampling.indices import Positions, narrowed_view
from materialize.sampling.options import Epochs, read_options
from materialize.sampling.order import Order
from materialize.schema.fields import numpy_dtype
from materialize.schema.values import encode_value
from materialize.storage.block import Span


class AddedReader:
    """Make it outside any dataset's function, so that the graph holds its tables only once."""

    def __init__(
        self,
        fields: ServedFields,
        main: MappedReader | embedded.EmbeddedReader | RangeReader | StreamReader,
        own: ServedFields,
        added: Sequence[Added],
        epochs: Epochs,
    ) -> None:
        """The `main` reader fetches the fields `own`, and decides the order."""
        self._main, self._samples = main, main.samples()
        self._own, self._count = own, len(fields.served)
        self._readers: list[tuple[ServedFields, Order, _Reader]] = []
        # The files that must stay in place.
        self.spans: list[Span] = []
        in_turn = Epochs(read_options(batch_size=epochs.options.batch_size), epochs.count)
        for one in added:
            self._add(fields.within(one.path, one.schema), one, in_turn, epochs.options.in_memory)

    def _add(self, fields: ServedFields, added: Added, epochs: Epochs, in_memory: bool) -> None:
        reader: _Reader
        spans = added.spans
        view: Positions | None = added.rows
        if added.values is None and view is not None:
            view = narrowed_view(view, sum(span.rows for span in spans))
        if added.values is None and not in_memory and all(span.store.is_local for span in spans):
            order = Order(epochs, view, None, 1)
            reader = MappedReader(fields, spans, view, order)
            self.spans += reader.spans
        else:
            kept, view = (None, None) if view is None else np.unique(view, return_inverse=True)
            order = Order(epochs, view, None, 1)
            if added.values is None:
                reader = embedded.EmbeddedReader(fields, spans, kept, order)
            else:
                reader = _Constants(fields.served, added.values[kept])
        self._readers.append((fields, order, reader))

    def row_groups(self, seed: tf.Tensor) -> RowGroups:
        """The main reader's groups, with all the served fields."""
        groups, samples = self._main.row_groups(seed), self._samples(seed)
        fetchers = [reader.fetcher() for _, _, reader in self._readers]

        def fetch(indices: tf.Tensor, files: dict[int, tf.Tensor], own: Any = ()) -> Raw:
            # A stage gets the parts of a plain tuple as its arguments.
            own = own if type(own) is tuple else (own,)
            raw = groups.fetch(*own) if groups.fetch and own else own
            by_place = dict(zip(self._own.places, raw, strict=True))
            for at, (fields, order, _) in enumerate(self._readers):
                rows = fetchers[at].fetch(order.stored_position(indices), files.get(at))
                by_place.update(zip(fields.places, rows, strict=True))
            return tuple(by_place[place] for place in range(self._count))

        files = {at: one.files.repeat() for at, one in enumerate(fetchers) if one.files is not None}
        own = [groups.dataset] if self._own.served else []
        return RowGroups(tf.data.Dataset.zip((samples, files, *own)), fetch, groups.are_batches)


class _Constants:
    """One field that is held in memory. It may be served more than once."""

    def __init__(self, served: Sequence[ServedField], values: Any) -> None:
        self._times, field = len(served), served[0].field
        if served[0].is_plain:
            tables = [values]
        else:
            dtype = numpy_dtype(field.dtype)
            stored = [encode_value(field, np.asarray(value, dtype)) for value in values]
            data = np.array([one.data for one in stored], object)
            tables = [data, np.array([one.extent for one in stored], np.int64)]
        size = sum(map(len, tables[0])) if tables[0].dtype == object else tables[0].nbytes
        if size > embedded.GRAPH_BYTES:
            raise UsageError(
                f"The added field {served[0].name!r} would pass the graph's limit of "
                f"{humanfriendly.format_size(embedded.GRAPH_BYTES)}. Build a cache of it, and give "
                "that to with_fields."
            )
        with tf.device("CPU"):
            self._tables = [tf.constant(table) for table in tables]

    def fetcher(self) -> Fetcher:
        def fetch(rows: tf.Tensor, _: None) -> Raw:
            parts = tuple(tf.gather(table, rows) for table in self._tables)
            return (parts if len(parts) > 1 else parts[0],) * self._times

        return Fetcher(fetch)


_Reader = _Constants | MappedReader | embedded.EmbeddedReader
