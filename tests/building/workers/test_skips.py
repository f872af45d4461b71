"""Items that raise, crash or hang."""

import os
import threading
import time

import numpy as np
import pytest

from materialize import MaterializeWarning, SampleError, SourceError, build, indexed, load, stream
from materialize.building import progress
from materialize.building.builder import ensure
from materialize.building.request import make_request
from tests.support.cohort import make, samples, slides_in, table
from tests.support.helpers import contents

pytestmark = pytest.mark.filterwarnings("ignore:.* skipped in the cache")


def test_each_kind_of_failure_is_skipped_whole_recorded_and_told(path, calls, monkeypatch):
    monkeypatch.setenv("FAIL", "b=raise d=crash f=hang")
    options = {"skip_errors": 3, "sample_timeout": 2, "workers": 2}
    for _ in ("built", "hit"):
        with pytest.warns(MaterializeWarning, match=r"(?s)3 inputs were skipped.*'b'.*'d'.*'f'"):
            cache = make(table("abcdefg"), path, **options)
    assert slides_in(cache) == "aaaccceeeggg"
    raised, crashed, hung = load(path).skipped
    assert (raised.id, crashed.id, hung.id) == ("b", "d", "f")
    assert "OSError: not a TIFF file" in raised.error
    assert "SIGSEGV" in crashed.error
    assert "sample_timeout=2" in hung.error


def test_one_more_stops_the_build_even_after_a_restart(path, monkeypatch):
    monkeypatch.setenv("FAIL", "b=raise d=raise")
    for _ in range(2):
        with pytest.raises(SourceError, match=r"(?s)input 'd'.*skip_errors=1 allows no more"):
            make(table("abcde"), path, skip_errors=1)
    assert slides_in(make(table("abcde"), path, skip_errors=2)) == "aaaccceee"


def test_what_an_input_left_before_skipping_was_allowed_is_dropped(path, monkeypatch):
    monkeypatch.setenv("FAIL", "b=raise")
    with pytest.raises(SourceError):
        make(table("abc"), path, shard_size=1)
    assert slides_in(make(table("abc"), path, skip_errors=1)) == "aaaccc"


def test_a_retry_makes_only_what_was_skipped(path, tmp_path, calls, monkeypatch):
    monkeypatch.setenv("FAIL", "b=raise d=raise")
    make(table("abcd"), path, skip_errors=2, shard_size=200)
    calls.taken()
    # An update leaves them skipped.
    assert [skip.id for skip in make(table("xabcd"), path, shard_size=200).skipped] == ["b", "d"]
    assert calls.taken() == "x"
    monkeypatch.setenv("FAIL", "d=raise")
    cache = make(table("xabcd"), path, retry_skipped=True, shard_size=200)
    assert (calls.taken(), [skip.id for skip in cache.skipped]) == ("bd", ["d"])
    assert samples(cache) == samples(make(table("xabc"), tmp_path / "new"))


def test_a_skipped_input_that_is_mended_is_made_and_is_not_stale(path, monkeypatch):
    monkeypatch.setenv("FAIL", "b=raise")
    make(table("abc"), path, skip_errors=1)
    cache = make(table("a") + table("b", crops=1) + table("c"), path)
    assert (slides_in(cache), cache.skipped) == ("aaabccc", [])


def unlucky(i):
    if str(i) in os.environ["FAIL"].split():
        raise ValueError(i)
    return i


def test_n_counts_stored_samples_and_a_retry_puts_items_back_in_place(path, monkeypatch):
    monkeypatch.setenv("FAIL", "0 3")
    cache = build(indexed(unlucky), 5, path, skip_errors=2, workers=2)
    assert (list(cache), [skip.id for skip in cache.skipped]) == ([1, 2, 4, 5, 6], [0, 3])
    monkeypatch.setenv("FAIL", "")
    cache = build(indexed(unlucky), 5, path, retry_skipped=True, workers=1)
    assert (list(cache), cache.skipped) == ([0, 1, 2, 3, 4], [])
    assert list(build(indexed(unlucky), 7, path, workers=1)) == list(range(7))


def test_an_independent_generator_goes_on_whichever_sample_fails(tmp_path):
    def crops():
        while True:
            value = np.random.rand()
            yield 1 / int(value > 0.3) * value

    def first_fails(seed):
        try:
            build(crops, 1, tmp_path / f"probe{seed}", independent=True, seed=seed, workers=1)
        except SourceError:
            return True

    options = {"independent": True, "skip_errors": 30, "seed": next(filter(first_fails, range(50)))}
    for workers in (1, 2):
        cache = build(crops, 20, tmp_path / str(workers), workers=workers, **options)
    assert len(set(cache)) == 20 and cache.skipped[0].id == 0
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


def test_a_timeout_without_skipping_ends_the_build(path):
    source = indexed(lambda i: time.sleep(600 * (i == 2)) or i)
    with pytest.raises(SourceError, match=r"timed out at sample 2.*sample_timeout=0.5"):
        build(source, 4, path, sample_timeout=0.5, workers=1)


def test_a_sample_that_cannot_be_stored_is_not_skipped(path):
    with pytest.raises(SampleError, match="sample 1"):
        build(indexed(lambda i: object() if i == 1 else i), 3, path, skip_errors=5, workers=1)


def test_a_source_that_cannot_leave_the_process_skips_what_raises(path):
    lock = threading.Lock()
    source = indexed(lambda i: (lock, 6 // (i - 1))[1])
    with pytest.warns(MaterializeWarning, match="a crash or a hang cannot be caught"):
        assert list(build(source, 3, path, skip_errors=1)) == [-6, 6, 3]


def test_a_source_that_fails_everywhere_says_how(path, monkeypatch):
    monkeypatch.setenv("FAIL", "a=raise")
    with pytest.raises(SourceError, match=r"(?s)no samples.*not a TIFF"):
        make(table("a"), path, skip_errors=1)


def test_a_stream_whose_source_goes_quiet_warns(path, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.2)
    monkeypatch.setattr(progress, "_SILENCE_FACTOR", 0)
    source = indexed(lambda i: time.sleep(2 * (i == 3)) or i)
    with pytest.warns(MaterializeWarning, match="has given no sample for.*sample_timeout="):
        ensure(make_request(source, 4, path, is_live=True, workers=1))


def test_a_stream_skips_too(path, monkeypatch):
    monkeypatch.setenv("FAIL", "1")
    with stream(indexed(unlucky), 3, path, skip_errors=1, workers=1) as live:
        assert list(live.wait()) == [0, 2, 3]
