"""Draws what is missing in the caller's own process."""

import threading

from materialize.building.assembly.collector import Collector, Position
from materialize.building.checks.replay import replay
from materialize.building.stopping import check_stop
from materialize.building.workers.drawing import Producer
from materialize.building.workers.skips import Skips
from materialize.building.workers.tasks import Failure
from materialize.errors import SourceError
from materialize.sources.adapters import Exhausted, Ordered
from materialize.sources.open_source import OpenSource
from materialize.storage.table import items_before
from materialize.text import counted


def draw_here(
    producer: Producer, collector: Collector, skips: Skips, stop: threading.Event
) -> bool:
    """Returns whether an ordered source came to its end."""
    while not (position := collector.settle()).done:
        check_stop(stop)
        try:
            _catch_up(producer, position, stop)
            _draw_gaps(producer, collector, position, stop)
        except Exhausted:
            _refuse_early_end(producer.source, collector.settle())
            return True
        except Exception as error:
            # If an earlier sample cannot be stored, this raises that error in place of this one.
            if collector.settle().done:
                return False
            if not isinstance(error, SourceError) or not producer.source.adapter.splits:
                raise
            item = producer.next_item
            failure = Failure(error, item=item, record=producer.record_of_failure(item))
            if not skips.absorb(failure):
                raise skips.error_for([failure]) from error.__cause__
    return False


def _catch_up(producer: Producer, position: Position, stop: threading.Event) -> None:
    item, adapter = position.missing[0].start, producer.source.adapter
    if isinstance(adapter, Ordered) and adapter.position < item:
        replay(producer, range(adapter.position, item), position.stored, stop)
        check_stop(stop)


def _draw_gaps(
    producer: Producer, collector: Collector, position: Position, stop: threading.Event
) -> None:
    def is_over() -> bool:
        return collector.position().done or stop.is_set()

    def enough(rows: int) -> bool:
        return rows >= position.samples_wanted or is_over()

    # Waiting for assembly after each of many gaps would take quadratic time. How much of the last
    # gap is needed depends on all before it.
    together = len(position.missing) - 1 if producer.source.adapter.splits else 1
    producer.draw(position.missing[: max(together, 1)], enough, abandon=is_over)


def _refuse_early_end(source: OpenSource, position: Position) -> None:
    assert isinstance(source.adapter, Ordered)
    if source.adapter.position < items_before(position.cursor) or position.has_backlog:
        raise SourceError(
            f"On replay the source ended after {counted(source.adapter.position, 'item')}, "
            "short of what it gave before. Restore its inputs, or use a new path."
        ) from None
