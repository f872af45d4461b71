"""Decides whether a failed item is left out or ends the build, and records those left out."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from materialize.building.drawing import Failure, Producer
from materialize.building.process import with_cause
from materialize.errors import SourceError
from materialize.sources.open_source import WORK_IS_KEPT
from materialize.storage.journal import write_chunk
from materialize.storage.records import Skip
from materialize.storage.table import cursor_of
from materialize.text import valid_unicode

_ERROR_LENGTH = 500


class Allowance(NamedTuple):
    """`limit` counts distinct items over the life of the cache, so `earlier` ones count too."""

    limit: int
    earlier: Sequence[Skip]


class Skips:
    def __init__(
        self,
        allowance: Allowance,
        producer: Producer,
        examine: Callable[[Failure], None],
    ) -> None:
        """`examine` raises if the worker is to blame for a failure, and not its item."""
        self._limit, self._ids = allowance.limit, {skip.id for skip in allowance.earlier}
        self._producer, self._source, self._examine = producer, producer.source, examine
        self._kinds_examined: set[str] = set()

    def absorb(self, failure: Failure) -> bool:
        """Leaves the failed item out, if that is allowed: it commits a chunk with no samples."""
        if failure.item is None or not _is_skippable(failure):
            return False
        item, name = failure.item, self._source.adapter.id_of(failure.item)
        # A window meets the same input on every pass.
        is_new = name not in self._ids
        if is_new:
            if len(self._ids) >= self._limit:
                return False
            self._examine_once(failure)
            self._ids.add(name)
        record = failure.record or self._producer.record_of_failure(item, is_unseen=True)
        if is_new:
            text = valid_unicode(self._what_happened(failure)[:_ERROR_LENGTH])
            record.skipped.append(Skip(item, name, text))
        cursors = [cursor_of(item), cursor_of(item + 1)]
        write_chunk(*self._producer.journal, None, [], cursors, record=record)
        return True

    def _examine_once(self, failure: Failure) -> None:
        """It draws the item again, so it is done for one failure of each exception's class."""
        last_line = failure.trace.strip().rpartition("\n")[2]
        kind = last_line.partition(":")[0]
        if kind not in self._kinds_examined:
            self._kinds_examined.add(kind)
            self._examine(failure)

    def error_for(self, failures: Sequence[Failure]) -> BaseException:
        """The error with which the earliest of these failures ends the build."""
        failure = min(failures, key=lambda one: -1 if one.item is None else one.item)
        self._examine(failure)
        if not isinstance(failure.error, SourceError):
            return with_cause(failure.error, failure.trace)
        message = f"{self._what_happened(failure)}{WORK_IS_KEPT}{self._way_on(failure)}"
        error = SourceError(message)
        error.__cause__ = failure.error.__cause__
        return with_cause(error, failure.trace) if failure.trace else error

    def _what_happened(self, failure: Failure) -> str:
        where = "" if failure.item is None else f" at {self._source.name(failure.item)}"
        if failure.kind == "died":
            return f"A worker process died{where}: it {failure.error}."
        if failure.kind == "timed out":
            return f"The source timed out{where}: {failure.error}."
        return str(failure.error).removesuffix(WORK_IS_KEPT)

    def _way_on(self, failure: Failure) -> str:
        if not _is_skippable(failure) or not self._source.adapter.splits:
            return ""
        if self._ids:
            return (
                f" {len(self._ids):,} failed before it, and skip_errors={self._limit} allows no "
                "more. Fix the cause, or raise that."
            )
        return " Fix the cause and run again, or pass skip_errors= to leave such failures out."


def _is_skippable(failure: Failure) -> bool:
    """A sample that cannot be stored, or a full disk, is no fault of one item."""
    return failure.item is not None and isinstance(failure.error, SourceError)
