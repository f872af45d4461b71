import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from materialize import UsageError
from materialize.keys import files
from materialize.keys.files import file_digests, file_ingredients


def sha(data):
    return hashlib.sha256(data).hexdigest()[:32]


def settled(path, data):
    path.write_bytes(data)
    time.sleep(2 * files.FINE_TICK_NS / 1e9)
    return path


@pytest.fixture
def opened(monkeypatch):
    names = []

    def spy(name, *args, **options):
        names.append(name)
        return open(name, *args, **options)

    monkeypatch.setattr(files, "open", spy, raising=False)
    return names


def test_an_unchanged_file_is_read_once(tmp_path, opened):
    slide = settled(tmp_path / os.fsdecode(b"slide-\xff"), b"one")
    assert file_digests([slide]) == file_digests([slide]) == [sha(b"one")]
    assert list(file_ingredients([tmp_path]).values()) == [sha(b"one")]
    assert len(opened) == 1


def test_what_is_no_file_has_no_digest(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert file_digests([tmp_path / "absent", tmp_path, tmp_path / "pipe", "a\0"]) == [None] * 4
    with pytest.raises(UsageError, match="not a file or a folder"):
        file_ingredients([tmp_path / "absent"])


def test_a_rewrite_is_seen_though_size_and_time_are_put_back(tmp_path):
    slide = settled(tmp_path / "slide", b"one")
    before = slide.stat()
    file_digests([slide])
    slide.write_bytes(b"two")
    os.utime(slide, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file_digests([slide]) == [sha(b"two")]


def test_a_rewrite_within_one_tick_of_the_clock_is_seen(tmp_path, monkeypatch):
    slide = tmp_path / "slide"
    monkeypatch.setattr(files, "stamp_of", lambda status: "the same tick")
    monkeypatch.setattr(time, "time_ns", lambda: slide.stat().st_ctime_ns + 1000)
    for data in (b"one", b"two"):
        slide.write_bytes(data)
        assert file_digests([slide]) == [sha(data)]


def test_a_home_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    slide = settled(tmp_path / "slide", b"one")
    monkeypatch.setenv("XDG_CACHE_HOME", str(slide))
    assert file_digests([slide]) == file_digests([slide]) == [sha(b"one")]


def test_a_damaged_memory_is_replaced(tmp_path, own_memory, opened):
    slide = settled(tmp_path / "slide", b"one")
    own_memory.parent.mkdir()
    own_memory.write_bytes(b"rubbish" * 1000)
    assert file_digests([slide]) == file_digests([slide]) == [sha(b"one")]
    assert len(opened) == 1


def test_callers_share_the_memory_at_once(tmp_path, opened):
    paths = [tmp_path / str(i) for i in range(40)]
    for path in paths:
        path.write_text(path.name)
    settled(tmp_path / "last", b"")
    expected = [sha(path.name.encode()) for path in paths]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda path: file_digests([path])[0], paths)) == expected
    opened.clear()
    assert file_digests(paths) == expected
    assert not opened


def test_the_oldest_entries_are_forgotten(monkeypatch):
    monkeypatch.setattr(files, "_MOST_ENTRIES", 2)
    files.remember([files.Entry(name, "stamp", "digest") for name in (b"a", b"b", b"c")])
    assert {name for name, _ in files.recall([b"a", b"b", b"c"])} == {b"b", b"c"}


def test_a_long_list_is_one_look_up_until_a_file_changes(tmp_path, monkeypatch, opened):
    monkeypatch.setattr(files, "_LONG_LIST", 3)
    paths = [settled(tmp_path / "a", b"a"), tmp_path / "absent", settled(tmp_path / "b", b"b")]
    expected = [sha(b"a"), None, sha(b"b")]
    assert file_digests(paths) == expected
    with monkeypatch.context() as patch:
        patch.delattr(files, "_one_by_one")
        assert file_digests(paths) == expected
    settled(paths[2], b"c")
    assert file_digests(paths) == [*expected[:2], sha(b"c")]
    assert file_digests([paths[0], paths[2], paths[1]]) == [sha(b"a"), sha(b"c"), None]
    assert len(opened) == 3
