"""The row table: one row of int64 for each sample, saying where its values lie and their hashes.

    guard, after, then for each field: check, start, size, *shape

`check` is the FarmHash Fingerprint64 of the `size` bytes at `start` in the field's file, the
hash that `tf.fingerprint` computes. `guard` is that of the rest of the row, plus the block's
salt and the row's number, so a row that is damaged or out of place is caught before it is used.
`shape` is that of the decoded value. For compressed text, its decoded size in bytes follows.

`after` is a cursor: the point in the source at which the next sample begins. Its high bits
count the items drawn (samples, or batches) and its low bits the samples taken of the next one.

If some fields have exact codecs, a second table follows, which only snapshots need:

    guard, then for each such field: the check that its value would have without the codec
"""

import itertools

import numpy as np
from numpy.typing import NDArray

from materialize.limits import BATCH_BITS, MAX_SAMPLE_BYTES
from materialize.schema.checksums import fingerprint as fingerprint
from materialize.schema.checksums import fingerprints as fingerprints
from materialize.schema.fields import Schema, numpy_dtype

Table = NDArray[np.int64]

GUARD, AFTER = 0, 1
CHECK, START, SIZE, SHAPE = 0, 1, 2, 3


def cursor_of(item: int, taken: int = 0) -> int:
    return item << BATCH_BITS | taken


def item_at(cursor: int) -> int:
    return cursor >> BATCH_BITS


def items_before(cursor: int) -> int:
    """How many items were drawn, wholly or in part, to reach `cursor`."""
    return -(-cursor >> BATCH_BITS)


class Columns:
    """Which columns belong to which field."""

    def __init__(self, schema: Schema) -> None:
        widths = (SHAPE + field.extent_columns for field in schema.fields)
        edges = [*itertools.accumulate(widths, initial=2)]
        self.width = edges[-1]
        self.row_bytes = 8 * self.width
        self.of = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        # For each field, the stored size of every value, or 0 if only the table can say.
        self.value_bytes = [field.row_bytes for field in schema.fields]
        # The fields that have a column in the second table.
        self.exact = [at for at, field in enumerate(schema.fields) if field.has_exact_codec]
        self.raw_row_bytes = 8 * (1 + len(self.exact))

    def every(self, column: int) -> list[int]:
        """The given column of each field."""
        return [field.start + column for field in self.of]


def raw_sizes(schema: Schema, table: Table) -> Table:
    """The bytes that each value would take without its codec, by row and field."""
    sizes = []
    for field, columns in zip(schema.fields, Columns(schema).of, strict=True):
        entries = table[:, columns]
        if not field.codec:
            sizes.append(entries[:, SIZE])
        elif field.dtype == "string":
            sizes.append(entries[:, -1])
        else:
            sizes.append(entries[:, SHAPE:].prod(1) * numpy_dtype(field.dtype).itemsize)
    # A forged row may claim anything. Its decoder refuses it.
    return np.stack(sizes, 1).clip(0, MAX_SAMPLE_BYTES)


def row_hashes(table: Table) -> Table:
    rows = np.ascontiguousarray(table[:, GUARD + 1 :])
    # As bytes, because making a NumPy view of each row takes longer than hashing it.
    return fingerprints(rows.view(f"V{8 * rows.shape[1]}").ravel().tolist())


def guards(table: Table, salt: int, first_row: int) -> Table:
    return row_hashes(table) + np.arange(salt + first_row, salt + first_row + len(table))


def raw_check_rows(checks: Table, salt: int, first_row: int) -> bytes:
    """Rows of the second table, given the checks of the fields that have exact codecs."""
    table = np.empty((len(checks), 1 + checks.shape[1]), np.int64)
    table[:, GUARD + 1 :] = checks
    table[:, GUARD] = guards(table, salt, first_row)
    return table.tobytes()
