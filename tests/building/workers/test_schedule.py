import types

from materialize.building.assembly.assembler import Position
from materialize.building.drawing import Journal
from materialize.building.request import make_request
from materialize.building.workers import tasks
from materialize.building.workers.tasks import Job, Outcome, Schedule, Task, run_task
from materialize.sources.indexed import indexed
from materialize.sources.shipping import ship


def position(*missing, wanted=10**6, item_rows=1):
    return Position(0, False, wanted, item_rows, missing, False, None)


def schedule_at(start):
    source = types.SimpleNamespace(first_own_item=0, lazy=False)
    schedule = Schedule(2, source, is_window=False, skips=None)
    schedule.begin_round(start)
    return schedule


def run_all(schedule, start):
    sizes, items = [], []
    while task := schedule.next_task(start):
        schedule.finished(Outcome(task, len(task.items), seconds=len(task.items) / 1000))
        sizes.append(len(task.items))
        items += task.items
    return sizes, items


def test_tasks_cover_the_gaps_in_order_and_grow_and_then_shrink():
    start = position(range(3, 7), range(20, 10_000))
    sizes, items = run_all(schedule_at(start), start)
    assert items == [*range(3, 7), *range(20, 10_000)]
    assert (sizes[0], max(sizes), sizes[-1]) == (1, 1000, 1)


def test_no_more_batches_are_drawn_than_n_needs():
    start = position(range(10**6), wanted=100, item_rows=32)
    assert run_all(schedule_at(start), start)[1] == [0, 1, 2, 3]


def test_slow_items_after_quick_ones_are_shared_out(tmp_path):
    start = position(range(10_000))
    schedule = schedule_at(start)
    while len((task := schedule.next_task(start)).items) < 100:
        schedule.finished(Outcome(task, len(task.items), seconds=0))

    # A task that is out of time stops after the item in hand.
    request = make_request(indexed(abs), 1, tmp_path / "cache")
    job = Job("run", ship(request.recipe, frozenset()), Journal(tmp_path, "0" * 12), request.scope)
    try:
        outcome = run_task(job, Task(task.items, restart=False, seconds=-1))
    finally:
        tasks.close_producer()
    assert (outcome.drawn, outcome.failure) == (1, None)

    schedule.finished(outcome._replace(seconds=5))
    following = [schedule.next_task(start).items for _ in range(2)]
    assert following == [task.items[1:2], task.items[2:3]]
