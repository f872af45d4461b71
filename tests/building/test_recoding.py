"""Other exact codecs for a build that is under way."""

import contextlib
import itertools
import os

import pytest

from materialize import (
    SampleError,
    SourceError,
    build,
    indexed,
)
from tests.codecs.samples import crop, photo
from tests.support.helpers import Log, plain


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "calls")


def one_is_empty(i, log):
    log.note(i)
    return photo(i, 0 if i == 4 else 8)


@pytest.mark.filterwarnings("ignore:The shape of field")
def test_the_remedy_for_an_unfit_codec_works_and_keeps_the_work(path, log):
    options = {"args": (log,), "workers": 1}
    with pytest.raises(SampleError, match=r"sample 4: .* Use zlib"):
        build(indexed(one_is_empty), 6, path, codecs={"value": "png"}, **options)
    before = len(log.lines())
    cache = build(indexed(one_is_empty), 6, path, codecs={"value": "zlib"}, **options)
    assert log.lines()[before:] == ["4", "5"]
    assert plain(list(cache)) == plain([one_is_empty(i, log) for i in range(6)])


def fails_once_at_7(i, log):
    log.note(i)
    if i == 7 and log.lines().count("7") == 1:
        raise KeyError
    return crop(i)


@pytest.mark.parametrize("fails_at", range(24))
def test_a_change_of_codecs_that_is_cut_short_loses_nothing(path, log, monkeypatch, fails_at):
    """The cache is finished at 2 samples, and its extension has a shard and a chunk."""

    def make(n, codecs):
        options = {"args": (log,), "workers": 1, "shard_size": 12_000}
        return build(indexed(fails_once_at_7), n, path, codecs=codecs, **options)

    make(2, None)
    with pytest.raises(SourceError):
        make(9, None)
    replace, countdown = os.replace, itertools.count(fails_at, -1)

    def failing(*paths):
        if next(countdown) == 0:
            raise OSError("disk full")
        replace(*paths)

    with monkeypatch.context() as patch, contextlib.suppress(OSError):
        patch.setattr(os, "replace", failing)
        make(9, {"mask": "zlib"})
    cache = make(9, {"mask": "zlib"})
    assert plain(list(cache)) == plain([crop(i) for i in range(9)])
    assert "as zlib" in str(cache)
    assert all(log.lines().count(str(i)) == 1 for i in range(7))
