"""Takes an ordered source back to where its cache ends, and checks that it is the same stream."""

import threading
from collections.abc import Iterator

from materialize.building.watching import Copy
from materialize.errors import warn
from materialize.storage.block import BlockReader
from materialize.storage.status import Snapshot
from materialize.storage.table import CHECK, fingerprint
from materialize.text import counted


def replay(copy: Copy, items: range, stored: Snapshot, stop: threading.Event) -> None:
    skipped = (
        counted(len(items), "batch", "batches")
        if copy.source.batched
        else counted(len(items), "sample")
    )
    verb = "is" if len(items) == 1 else "are"
    warn(
        f"An ordered source resumes by replay: its first {skipped} {verb} drawn again and skipped. "
        "With independent=True, indexed(fn) or for_each(inputs, fn) it would go straight on."
    )
    # A window no longer holds its first samples, and a live iterator may be past them.
    expected = iter(()) if stored.first or items.start else _checks(stored)
    for item in items:
        if stop.is_set():
            return
        for sample, checks in zip(copy.samples(item), expected, strict=False):
            if [*map(fingerprint, sample.values)] != checks:
                expected = iter(())
                warn(
                    f"On replay, the source's item {item} differs from the stored one, so what it "
                    "adds may repeat or skip samples. It draws from an unseeded generator, its "
                    "input files have changed, or it changes its own state, as shuffling a global "
                    "list does. If that matters, delete the cache and build it in a new process."
                )
                break


def _checks(stored: Snapshot) -> Iterator[list[int]]:
    for span in stored.spans:
        assert stored.schema
        with BlockReader(span, stored.schema) as reader:
            for _, table in reader.tables():
                yield from table[:, reader.columns.every(CHECK)].tolist()
