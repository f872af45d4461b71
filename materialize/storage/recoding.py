"""Gives stored samples other codecs, without their source."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from materialize.errors import SampleError, UsageError, warn
from materialize.limits import MAX_SAMPLE_BYTES
from materialize.schema.codecs import codec_named
from materialize.schema.fields import Field, Schema
from materialize.schema.tree import Unstorable
from materialize.schema.values import StoredValue, decode, encode_value, raw_check
from materialize.storage.block import Block, BlockReader, File, RowGroup, Span
from materialize.storage.files import temporary_name
from materialize.storage.stores import LocalStore
from materialize.storage.table import (
    AFTER,
    CHECK,
    GUARD,
    SHAPE,
    SIZE,
    START,
    Columns,
    Table,
    fingerprint,
    guards,
    raw_check_rows,
)


class Recoder:
    """Takes blocks from the schema `old` to `new`, which differs in its codecs alone."""

    def __init__(self, old: Schema, codecs: Mapping[str, str]) -> None:
        self.old, self.new = old, old.with_codecs(codecs)
        self._names = old.tree.names()
        self._old_columns, self._new_columns = Columns(self.old), Columns(self.new)
        self._warned: set[int] = set()
        check_changes(old, codecs)

    @contextlib.contextmanager
    def recoded(self, span: Span, folder: Path, number: int) -> Iterator[Span]:
        """Gives a copy in temporary files of `folder`. Errors call its first sample `number`.

        A shard's layout depends on its values' sizes, so they must all be encoded before it starts.
        """
        if self.new == self.old:
            yield span
            return
        names = [temporary_name() for _ in range(1 + len(self.new.fields))]
        try:
            self._write(span, [folder / name for name in names], number)
            block = Block(
                format="chunk",
                rows=span.rows,
                bytes=sum((folder / name).stat().st_size for name in names[1:]),
                first=span.block.first,
                stop=span.block.stop,
                salt=0,
                table=names[0],
                table_offset=0,
                fields=tuple(names[1:]),
                files={name: File((folder / name).stat().st_size) for name in names},
                has_raw_checks=bool(self._new_columns.exact),
            )
            yield Span(LocalStore(folder), block, 0, span.rows)
        finally:
            for name in names:
                (folder / name).unlink(missing_ok=True)

    def _write(self, span: Span, paths: list[Path], number: int) -> None:
        columns = self._new_columns
        with contextlib.ExitStack() as stack:
            table_file, *files = (stack.enter_context(path.open("wb")) for path in paths)
            reader = stack.enter_context(BlockReader(span, self.old))
            # The compressors release the GIL, so threads use every core.
            threads = stack.enter_context(ThreadPoolExecutor())
            for group in reader.checked_row_groups():
                done = group.first_row - span.low
                table = np.empty((len(group.table), columns.width), np.int64)
                table[:, AFTER] = group.table[:, AFTER]
                checks = reader.content_checks(group.first_row, group.table)
                for index, file in enumerate(files):
                    entries = table[:, columns.of[index]]
                    try:
                        values = self._recode_field(
                            group, index, entries, checks[:, index], number + done, threads
                        )
                    except ValueError:
                        raise reader.undecodable(index) from None
                    entries[:, START] = file.tell() + entries[:, SIZE].cumsum() - entries[:, SIZE]
                    file.writelines(values)
                table[:, GUARD] = guards(table, 0, done)
                table_file.seek(done * columns.row_bytes)
                table_file.write(table.tobytes())
                if columns.exact:
                    table_file.seek(span.rows * columns.row_bytes + done * columns.raw_row_bytes)
                    table_file.write(raw_check_rows(checks[:, columns.exact], 0, done))

    def _recode_field(
        self,
        group: RowGroup,
        index: int,
        entries: Table,
        raw_checks: Table,
        number: int,
        threads: ThreadPoolExecutor,
    ) -> Sequence[bytes | memoryview]:
        """Returns one field's new values, and describes them in `entries` and `raw_checks`."""
        old_entries = group.table[:, self._old_columns.of[index]]
        if self.old.fields[index] == self.new.fields[index]:
            entries[:] = old_entries
            return group.values[index]
        numbers = range(number, number + len(entries))
        extents = old_entries[:, SHAPE:].tolist()
        recode = functools.partial(self._recode_value, index)
        recoded = list(threads.map(recode, numbers, extents, group.values[index]))
        values = [value for value, _ in recoded]
        raw_checks[:] = [check for _, check in recoded]
        entries[:, CHECK] = [fingerprint(value.data) for value in values]
        entries[:, SIZE] = [len(value.data) for value in values]
        entries[:, SHAPE:] = [value.extent for value in values]
        warning = max(value.warning for value in values)
        if warning and index not in self._warned:
            self._warned.add(index)
            warn(f"Field {self._names[index]!r} {warning}")
        return [value.data for value in values]

    def _recode_value(
        self, index: int, number: int, extent: list[int], data: memoryview
    ) -> tuple[StoredValue, int]:
        old, new = self.old.fields[index], self.new.fields[index]
        array = np.asarray(decode(old, extent, data), object if old.dtype == "string" else None)
        try:
            value = encode_value(new, array)
            if len(value.data) > MAX_SAMPLE_BYTES:
                raise Unstorable(f"grows past the limit of a sample as {new.codec}. Leave it raw.")
        except Unstorable as problem:
            raise SampleError(
                f"Cannot store sample {number}: field {self._names[index]!r} {problem}"
            ) from None
        return value, raw_check(array)


def check_changes(schema: Schema, codecs: Mapping[str, str]) -> None:
    """Raises whatever can be known without reading a sample."""
    new_fields = schema.with_codecs(codecs).fields
    for name, old, new in zip(schema.tree.names(), schema.fields, new_fields, strict=True):
        _check_change(name, old, new)


def _check_change(name: str, old: Field, new: Field) -> None:
    if old.codec and old.codec != new.codec and not codec_named(old.codec).is_exact:
        raise UsageError(
            f"Field {name!r} is stored as {old.codec}, which has lost detail, so it cannot become "
            f"what a build with {new.codec or 'no codec'} stores. Convert a cache that holds this "
            "field exactly, or build again with on_stale='rebuild'."
        )
    try:
        new.check_codec()
    except Unstorable as problem:
        raise SampleError(f"Cannot store any sample: field {name!r} {problem}") from None
