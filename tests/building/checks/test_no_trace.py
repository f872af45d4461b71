"""No check may change what is stored, or the caller's objects and random state."""

import dataclasses
import threading
import time

import numpy as np
import pytest

from materialize import MaterializeWarning, build, for_each, indexed, stream
from tests.support.helpers import Log, run_python, write_script


@dataclasses.dataclass
class Slide:
    name: int
    boxes: np.ndarray


def scaled(row):
    boxes = row.boxes if isinstance(row, Slide) else row["boxes"]
    boxes /= 100
    yield boxes


@pytest.mark.parametrize(("workers", "kind"), [(1, dict), (2, dict), (1, Slide)])
def test_a_function_may_change_its_input(path, workers, kind):
    rows = [kind(name=i, boxes=np.full(2, 100.0)) for i in range(6)]
    for count in (4, 6):
        source = for_each(rows[:count], scaled, id="name")
        cache = build(source, None, path, workers=workers, spot_check=2)
        assert cache.column("value").tolist() == [[1, 1]] * count
    assert [(row if kind is dict else vars(row))["boxes"][0] for row in rows] == [100] * 6


def test_an_input_keeps_what_cannot_or_need_not_be_copied(path, tmp_path):
    np.save(tmp_path / "slide.npy", np.ones(4))
    slide, lock = np.load(tmp_path / "slide.npy", mmap_mode="r"), threading.Lock()
    rows = [{"slide": slide, "lock": lock, "boxes": np.full(2, 100.0)}]

    def crops(row):
        yield row["slide"] is slide, row["lock"] is lock, *scaled(row)

    is_mapped, is_same_lock, boxes = build(for_each(rows, crops), None, path, workers=1)[0]
    assert (is_mapped, is_same_lock, boxes[0], rows[0]["boxes"][0]) == (True, True, 1, 100)


class Boxes:
    def __init__(self):
        self.table = np.full((6, 2), 100.0)

    def __len__(self):
        return 6

    def __getitem__(self, i):
        self.table[i] /= 100
        return self.table[i]


@pytest.mark.parametrize("kind", ["dataset", "for_each", "part", "stream"])
def test_what_a_source_does_to_itself_in_a_check_stays_there(path, kind):
    boxes, method = Boxes(), Boxes.__getitem__
    source = for_each(range(6), lambda i: [boxes[i]]) if kind == "for_each" else boxes
    if kind == "stream":
        with stream(source, 6, path, workers=1) as live:
            cache = live.wait()
    elif kind == "part":
        cache = build(source, 12, path, workers=2, part=(0, 1), batched=True)
    else:
        build(source, None, path, workers=2)
        cache = build(source, None, path, spot_check=3)
    assert (cache.column("value") == 1).all()
    assert (boxes.table == 100).all()
    assert Boxes.__getitem__ is method


class Forgetful:
    scale = 1

    def __init__(self):
        self.scale = 5

    def __getstate__(self):
        return {}

    def __call__(self, i):
        return (i + 1) * self.scale


def test_a_source_that_loses_something_on_its_way_to_a_worker_is_still_caught(path):
    with pytest.warns(MaterializeWarning, match="a worker gives other values"):
        assert list(build(indexed(Forgetful()), 3, path, workers=2)) == [5, 10, 15]


NESTED = """
import numpy as np, materialize as m

def tile(i):
    return np.full(4, i * (i > 3))

def outer(i):
    return len(m.build(m.indexed(tile), 8, f"inner-{i}", workers=2))

print(*m.build(m.indexed(outer), 1, "outer", workers=1))
"""


def test_a_source_may_build_a_cache_whose_first_tiles_are_blank(tmp_path):
    script = write_script(tmp_path / "train.py", NESTED)
    assert run_python(script, cwd=tmp_path, timeout=90) == "8\n"


def test_the_source_runs_only_in_the_thread_that_called(path, tmp_path):
    log = Log(tmp_path / "log")
    blank = indexed(lambda i: log.note(threading.current_thread().name) or np.zeros(3))
    for n in (3, 6):
        build(blank, n, path, workers=1)
    assert len(log.lines()) > 6
    assert set(log.lines()) == {threading.current_thread().name}


def test_a_slow_first_sample_of_a_stream_leaves_the_trainers_generator_alone(path, tmp_path):
    def sample(i):
        first = np.random.rand()
        if not (tmp_path / "warm").exists():
            time.sleep(10.5)
            (tmp_path / "warm").mkdir()
        time.sleep(0.2)
        return first, np.random.rand()

    np.random.seed(5)
    drawn = []
    with stream(indexed(sample), 2, path, workers=1) as live:
        while live.stats().running:
            drawn.append(np.random.rand())
            time.sleep(0.01)
    assert drawn == np.random.RandomState(5).rand(len(drawn)).tolist() != []
