"""Hidden state: what a split source keeps, or finds in its process, that no key or seed reaches."""

import decimal
import fcntl
import importlib
import itertools
import os
import pickle
import secrets
import sys
import time

import numpy as np
import pytest

from materialize import MaterializeWarning, SourceError, build, for_each, indexed, load, stream
from tests.support.helpers import Log, contents, run_python, wait_for, write_script


@pytest.fixture
def three_digits():
    """A setting of a real library, which a new process does not have."""
    before = decimal.DefaultContext.prec
    decimal.DefaultContext.prec = 3
    yield
    decimal.DefaultContext.prec = before


def third(i):
    import decimal

    return i, float(decimal.Context().divide(i + 1, 7))


def set_three_digits():
    import decimal

    decimal.DefaultContext.prec = 3


def test_a_setting_that_workers_lack_is_kept_at_the_cost_of_the_cores(tmp_path, three_digits):
    with pytest.warns(MaterializeWarning, match=r"one process.*field '1'.*worker_setup="):
        cache = build(indexed(third), 8, tmp_path / "two", workers=2)
    assert cache[0][1] == 0.143
    build(indexed(third), 8, tmp_path / "one", workers=1)
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_worker_setup_brings_back_the_cores(path, tmp_path, three_digits):
    log = Log(tmp_path / "log")

    def set_up():
        log.note(os.getpid())
        set_three_digits()

    source = indexed(lambda i: (*third(i), os.getpid()))
    samples = list(build(source, 8, path, workers=2, worker_setup=set_up))
    assert samples[0][1] == 0.143
    assert len({pid for *_, pid in samples} - {os.getpid()}) == 2
    assert len(log.lines()) == len(set(log.lines())) == 3


KERAS_SETTING = """
import sys, keras, numpy as np, materialize
keras.config.set_image_data_format("channels_first")
source = materialize.indexed(lambda i: keras.utils.img_to_array(np.full((8, 6, 3), i)))
print(materialize.build(source, 6, sys.argv[1], workers=2)[5].shape)
"""


@pytest.mark.slow
def test_a_keras_setting_made_in_the_script_holds(path):
    assert run_python("-c", KERAS_SETTING, path) == "(3, 8, 6)\n"


@pytest.mark.parametrize("truncated", [0, 9])
def test_an_item_that_raises_only_in_a_worker_is_made_here(path, monkeypatch, truncated):
    def tile(i):
        import io

        from PIL import Image

        file = io.BytesIO()
        Image.fromarray(np.random.randint(0, 255, (64, 64), np.uint8)).save(file, "JPEG")
        data = file.getvalue()[: 1500 if i == truncated else None]
        return i, np.array(Image.open(io.BytesIO(data)).convert("L"))

    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    with pytest.warns(MaterializeWarning, match="fails in a worker.*truncated"):
        cache = build(indexed(tile), 12, path, workers=2)
    assert [i for i, _ in cache] == list(range(12))


def test_a_passing_failure_does_not_cost_the_cores(path, tmp_path):
    marker = tmp_path / "failed once"

    def flaky(i):
        if i == 9 and not os.path.exists(marker):
            os.mkdir(marker)
            raise ConnectionError("the server is busy")
        return i

    with pytest.raises(SourceError, match="the server is busy"):
        build(indexed(flaky), 12, path, workers=2)


OWN_POOL = """
import concurrent.futures, materialize

def square(x):
    return x * x

def sample(i):
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        return pool.submit(square, i).result()

if __name__ == "__main__":
    print(*materialize.build(materialize.indexed(sample), 5, "cache", workers=2))
"""


def test_a_source_may_hand_its_own_function_to_a_process_pool(tmp_path):
    script = write_script(tmp_path / "train.py", OWN_POOL)
    assert run_python(script, cwd=tmp_path) == "0 1 4 9 16\n"


def test_a_caller_that_cannot_see_the_data_leaves_it_to_the_workers(path):
    caller = os.getpid()

    def sample(i):
        if os.getpid() == caller:
            raise FileNotFoundError("the slides are on the cluster")
        return i

    assert list(build(indexed(sample), 6, path, workers=2)) == list(range(6))


def test_rounding_that_depends_on_the_process_is_no_difference(path):
    caller = os.getpid()
    source = indexed(lambda i: np.float32(i + 1) * np.float32(1 + 1e-6 * (os.getpid() == caller)))
    assert list(build(source, 6, path, workers=2)) == [1, 2, 3, 4, 5, 6]


def unseeded(i):
    return {"i": i, "noise": np.random.default_rng().random(3), "pid": os.getpid()}


def unseeded_in_order():
    yield from map(unseeded, itertools.count())


@pytest.mark.parametrize(
    ("source", "workers"), [(indexed(unseeded), 1), (indexed(unseeded), 2), (unseeded_in_order, 1)]
)
def test_a_generator_that_cannot_be_seeded_is_named(path, source, workers):
    with pytest.warns(MaterializeWarning, match="differs in field 'noise',"):
        cache = build(source, 6, path, workers=workers)
    assert len({sample["pid"] for sample in cache}) == workers


def test_entropy_that_reaches_no_field_is_no_matter(path):
    source = indexed(lambda i: (secrets.token_hex(), i)[1])
    assert list(build(source, 3, path, workers=1)) == [0, 1, 2]


@pytest.fixture
def hidden(tmp_path, monkeypatch):
    """An installed library with a generator of its own, under a fixed seed."""
    folder = tmp_path / "site-packages"
    write_script(folder / "jitter.py", "import random\n_OWN = random.Random(1)\ndraw = _OWN.random")
    monkeypatch.syspath_prepend(folder)

    def sample(i):
        import jitter

        return {"i": i, "shift": jitter.draw()}

    yield indexed(sample)
    sys.modules.pop("jitter", None)


def test_a_field_that_repeats_on_each_worker_is_an_error(path, hidden):
    with pytest.raises(SourceError, match=r"repeated streams.*field 'shift' whatever"):
        build(hidden, 20, path, workers=2)


def test_a_field_that_repeats_after_a_restart_is_an_error(path, hidden):
    build(hidden, 20, path, workers=1)
    del sys.modules["jitter"]
    with pytest.raises(SourceError, match=r"repeated streams.*field 'shift' whatever"):
        build(hidden, 40, path, workers=1)
    assert len(load(path)) == 20


class Cursor:
    """Ignores its index, as many a hand-written Sequence does."""

    def __init__(self, labelled):
        self.labelled, self.at = labelled, 0

    def __len__(self):
        return 40

    def __getitem__(self, _):
        record, self.at = self.at % 40, self.at + 1
        augmented = record + np.random.rand() / 2
        return (augmented, record) if self.labelled else augmented


def test_a_cursor_gives_an_error_or_every_record(tmp_path):
    with pytest.raises(SourceError, match="repeated streams"):
        build(Cursor(labelled=True), None, tmp_path / "labelled", workers=2)
    with pytest.warns(MaterializeWarning, match="depends on what was drawn before"):
        cache = build(Cursor(labelled=False), None, tmp_path / "bare", workers=2)
    assert [int(value) for value in cache] == list(range(40))


@pytest.mark.parametrize("blank", [3, 100])
def test_blank_first_crops_cost_a_few_calls(path, tmp_path, blank):
    log = Log(tmp_path / "log")

    def crop(i):
        log.note(i)
        return np.full(4, i * (i >= blank))

    assert len(build(indexed(crop), 8, path, workers=2)) == 8
    assert len(log.lines()) <= 8 + 6


def test_blank_first_crops_send_a_large_global_to_no_further_process(path, tmp_path):
    log, slide = Log(tmp_path / "log"), np.zeros(30 << 20, np.uint8)

    def crop(i):
        log.note(os.getpid())
        return slide[:4] + (i >= 3) * i

    assert len(build(indexed(crop), 8, path, workers=2)) == 8
    assert len(set(log.lines()) - {str(os.getpid())}) == 2


def test_a_cursor_behind_blank_first_crops_is_caught(path):
    numbers = itertools.count()

    def crop(_):
        time.sleep(0.02)
        return np.full(4, max(next(numbers) - 3, 0))

    with pytest.raises(SourceError, match="repeated streams"):
        build(indexed(crop), 30, path, workers=2)


def test_labels_that_begin_alike_after_a_restart_cost_nothing(path, tmp_path):
    log = Log(tmp_path / "log")
    source = indexed(lambda i: (log.note(i) or i, i % 2, "slide"))
    for n in (10, 20, 30):
        build(source, n, path, workers=1)
    assert log.lines() == [str(i) for i in range(30)]


def test_the_caller_rehearses_while_other_workers_are_still_at_their_first_item(path, tmp_path):
    caller, log, rehearsed = os.getpid(), Log(tmp_path / "log"), tmp_path / "rehearsed"

    def sample(i):
        log.note(i)
        if os.getpid() == caller:
            rehearsed.touch()
        if i == 2:
            wait_for(rehearsed.exists)
        return i

    assert list(build(indexed(sample), 6, path, workers=3)) == list(range(6))
    assert sorted(log.lines()) == list("00112345")


def test_data_that_the_source_changes_in_place_is_changed_once(path):
    table = np.zeros((8, 2))

    def sample(i):
        table[i] += i + 1
        return table[i]

    assert [row[0] for row in build(indexed(sample), 8, path, workers=2)] == list(range(1, 9))


def test_only_the_first_sample_of_an_input_is_rehearsed(path, tmp_path):
    log = Log(tmp_path / "log")

    def crops(slide):
        # One slide at a time, as a server may demand. No rehearsal may keep it locked.
        with open(tmp_path / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for at in range(20):
                log.note(at)
                yield slide, at

    assert len(build(for_each([1, 2, 3], crops), None, path, workers=2)) == 60
    assert (log.lines().count("0"), log.lines().count("1")) == (3 + 4, 3)


def thirds():
    yield from map(third, itertools.count())


@pytest.mark.parametrize("source", [indexed(third), thirds])
def test_a_stream_keeps_the_trainers_settings(tmp_path, source, three_digits):
    with pytest.warns(MaterializeWarning, match=r"in a thread.*field '1'.*worker_setup="):
        live = stream(source, 4, tmp_path / "thread")
    with live:
        assert live.wait()[0][1] == 0.143
    with stream(source, 4, tmp_path / "child", workers=1, worker_setup=set_three_digits) as live:
        assert live.wait()[0][1] == 0.143


RECORDS = """
import dataclasses, enum, pickle

class Kind(enum.Enum):
    NORMAL, TUMOUR = 0, 1

@dataclasses.dataclass
class Tumour: ...

def by_enum(record):
    yield int(pickle.loads(record)[0] == Kind.TUMOUR)

def by_type(record):
    yield int(isinstance(pickle.loads(record)[1], Tumour))

def as_advised(record):
    from records_of_mine import Kind
    yield int(pickle.loads(record)[0] == Kind.TUMOUR)
"""


@pytest.mark.parametrize("name", ["by_enum", "by_type", "as_advised"])
def test_a_class_that_a_worker_has_twice_does_not_change_labels(tmp_path, path, monkeypatch, name):
    write_script(tmp_path / "code" / "records_of_mine.py", RECORDS)
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.delitem(sys.modules, "records_of_mine", raising=False)
    mine = importlib.import_module("records_of_mine")
    labels = [0] * 6 + [1, 0, 1]
    records = [
        (mine.Kind(one), mine.Tumour() if one else None, at) for at, one in enumerate(labels)
    ]
    source = for_each(list(map(pickle.dumps, records)), getattr(mine, name))
    if name == "as_advised":
        assert list(build(source, None, path, workers=2)) == labels
        return
    with pytest.warns(MaterializeWarning, match="one process.*copy of the class.*only inside"):
        assert list(build(source, None, path, workers=2)) == labels
