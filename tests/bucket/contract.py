"""What a bucket's store does beyond any other. Each server's tests take these, with a `store`."""

import io
import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from materialize.storage.objects import PART_BYTES
from tests.storage.test_stores import (  # noqa: F401
    test_a_file_comes_is_replaced_and_goes,
    test_a_file_whose_content_fails_does_not_appear,
    test_a_range_ends_where_its_file_does,
    test_threads_write_side_by_side,
)


def test_a_large_file_goes_in_parts_and_appears_only_if_all_came(store):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > PART_BYTES:
                raise FileNotFoundError("cut off")
            return super().read(size)

    content = os.urandom(2 * PART_BYTES + 5)
    with pytest.raises(FileNotFoundError, match="cut off"):
        store.put("a", Failing(content))
    assert "a" not in store.sizes()
    store.put("a", io.BytesIO(content))
    with store.open("a") as file:
        assert b"".join(iter(lambda: file.read(1_000_000), b"")) == content
        file.seek(-3, io.SEEK_END)
        assert file.read() == content[-3:]


@pytest.mark.parametrize("size", [0, 5, PART_BYTES + 5])
def test_a_copy_shows_if_a_file_is_not_as_long_as_it_should_be(store, size):
    content = os.urandom(size)
    store.put("a", io.BytesIO(content))
    for expected in (size, size + 2 * PART_BYTES, max(size - 3, 0)):
        store.copy_to("a", expected, file := io.BytesIO())
        assert file.getvalue() == content[: expected + 1]


def test_any_text_is_a_name(store):
    folder = store.subfolder("é 100%41+#?&*")
    folder.put("a b", io.BytesIO(b"1"))
    assert (store.sizes(), folder.sizes()) == ({"é 100%41+#?&*": 0}, {"a b": 1})


def test_one_of_many_swaps_wins(store):
    for old in (None, b"old"):
        if old:
            store.put("a", io.BytesIO(old))
        with ThreadPoolExecutor(8) as threads:
            news = [bytes([number]) for number in range(8)]
            won = list(threads.map(store.swap, ["a"] * 8, [old] * 8, news))
        assert won.count(True) == 1
        assert store.read("a") == news[won.index(True)]


def read_here_and_in_a_child(store, generations):
    assert store.read_range("a", 1, 3) == b"bc"
    if generations:
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=read_here_and_in_a_child, args=(store, generations - 1))
        child.start()
        child.join(20 * generations)
        child.kill()
        assert child.exitcode == 0
        assert store.read("a") == b"abcd"


def test_a_store_works_after_a_fork_and_a_pickle(store):
    store.put("a", io.BytesIO(b"abcd"))
    read_here_and_in_a_child(pickle.loads(pickle.dumps(store)), 2)
