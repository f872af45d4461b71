import contextlib
import importlib.util
import linecache
import mimetypes
import os
import pickle
import runpy
import shutil
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from materialize import StaleCacheError, build
from materialize.keys.reads import Watcher, changed_files
from materialize.keys.scope import ReadScope
from materialize.storage import records
from materialize.storage.records import add_reads
from tests.keys.support import cell


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "project"
    root.mkdir()
    (root / "labels.csv").write_text("label\n1\n")
    return root


def changed_reads(scope, record):
    return list(changed_files(scope, record).values())


def scope(root, left_out=()):
    return pickle.loads(pickle.dumps(ReadScope.of([str(root)], left_out)))


def record_of(root, *steps):
    watcher, record = Watcher(scope(root)), {}
    for step in steps:
        with watcher.watching():
            step()
        add_reads(record, watcher.take())
    return record


def query(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


def test_files_read_through_python_are_recorded(root):
    np.save(root / "a.npy", np.ones(3))
    Image.new("L", (2, 2)).save(root / "b.png")
    (root / "weights.pth").touch()
    query(root / "c.db", "create table t (x)")

    def source():
        pd.read_csv(root / "labels.csv")
        np.load(root / "a.npy", mmap_mode="r+")
        Image.open(root / "b.png").close()
        query(root / "c.db", "select * from t")
        (root / "weights.pth").read_bytes()

    record = record_of(root, source)
    assert set(record) == {"labels.csv", "a.npy", "b.png", "c.db", "weights.pth"}
    assert changed_reads(scope(root), record) == []
    (root / "labels.csv").write_text("label\n2\n")
    assert changed_reads(scope(root), record) == [
        "the file labels.csv, which the source reads, changed"
    ]
    assert changed_reads(scope(root, [root / "labels.csv"]), record) == []
    (root / "labels.csv").unlink()
    assert changed_reads(scope(root), record) == []


@pytest.mark.parametrize("name", ["labels.csv", os.fsdecode(b"labels-\xff.csv")])
@pytest.mark.parametrize("relative", [False, True])
def test_a_fresh_checkout_is_judged_by_its_own_files(root, monkeypatch, name, relative):
    (root / name).write_text("1")
    monkeypatch.chdir(root)
    record = record_of(root, (Path(name) if relative else root / name).read_text)
    "".join(record).encode()
    other = shutil.copytree(root, root.with_name("other"), copy_function=shutil.copy)
    monkeypatch.chdir(other)
    (root / name).write_text("2")
    assert changed_reads(scope(other), record) == []
    (other / name).write_text("3")
    assert len(changed_reads(scope(other), record)) == 1


@pytest.mark.parametrize("read", [Path.read_text, runpy.run_path])
def test_a_python_file_that_is_read_and_not_imported_is_data(root, read):
    (root / "config.py").write_text("SIZE = 64")
    record = record_of(root, lambda: read(root / "config.py"))
    (root / "config.py").write_text("SIZE = 128")
    assert len(changed_reads(scope(root), record)) == 1


def test_an_imported_module_is_no_data_when_a_library_reads_it():
    assert record_of(Path(__file__).parent, Path(__file__).read_text) == {}


def test_outputs_code_packages_and_the_system_are_not_data(root):
    (root / "helper.py").write_text("")
    spec = importlib.util.spec_from_file_location("helper", root / "helper.py")

    def source():
        with open(root / "log.txt", "a") as log:
            log.write("x")
        (root / "new").write_text("x")
        (root / "new").rename(root / "memo")
        for path in (root / "log.txt", root / "memo", "/proc/self/status"):
            Path(path).read_text()
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
        linecache.getlines(spec.origin)
        next(Path(np.__file__).parent.rglob("*.h")).read_text()
        mimetypes.init()

    assert record_of(root, source) == {}


def test_a_file_that_turns_out_to_be_an_output_is_taken_back(root):
    counter, scratch = root / "labels.csv", root / "scratch"

    def through_a_tool():
        time.sleep(0.02)
        subprocess.run(f"date +%N > {scratch}", shell=True, check=True)
        scratch.read_text()

    steps = counter.read_text, lambda: counter.write_text("2"), through_a_tool, through_a_tool
    record = record_of(root, *steps)
    scratch.write_text("later")
    assert changed_reads(scope(root), record) == []


@pytest.mark.parametrize("taken_between", [False, True])
def test_an_edit_during_the_build_is_a_change(root, taken_between):
    watcher, record = Watcher(scope(root)), {}
    for label in "23":
        with watcher.watching():
            (root / "labels.csv").read_text()
        if taken_between or label == "3":
            add_reads(record, watcher.take())
        if label == "2":
            (root / "labels.csv").write_text("edited")
    (change,) = changed_reads(scope(root), record)
    assert "while the cache was being built" in change


def test_the_sources_own_threads_count_and_others_do_not(root):
    (root / "other.csv").touch()
    go = threading.Event()
    bystander = threading.Thread(target=lambda: go.wait() and (root / "other.csv").read_text())
    bystander.start()
    with ThreadPoolExecutor(1) as pool:

        def source():
            pool.submit((root / "labels.csv").read_text).result()
            go.set()
            bystander.join()

        assert set(record_of(root, source)) == set(record_of(root, source)) == {"labels.csv"}


def test_a_record_has_a_limit(monkeypatch):
    monkeypatch.setattr(records, "MOST_READS", 1)
    record = {}
    add_reads(record, {"a": "1", "b": "2"})
    assert record == {"a": "1"}


@pytest.mark.parametrize(
    ("loader", "earlier"),
    [
        ("def labels(): return (ROOT / 'labels.csv').read_text()", "nothing"),
        ("@functools.cache\ndef labels(): return (ROOT / 'labels.csv').read_text()", "a look"),
        (
            "@functools.cache\ndef read(name): return (ROOT / f'{name}.csv').read_text()\n"
            "def labels(): return read('labels')",
            "a look",
        ),
        (
            "def labels(memo={}):\n if not memo: memo[0] = (ROOT / 'labels.csv').read_text()\n"
            " return memo[0]",
            "a build",
        ),
    ],
)
def test_a_fixed_label_makes_a_cache_stale(root, path, loader, earlier):
    def new_source():
        text = f"import functools\n{loader}\ndef source(): yield labels()"
        return cell(text, {"__name__": "__main__", "ROOT": root})["source"]

    source = new_source()
    if earlier == "a look":
        next(source())
    if earlier == "a build":
        build(source, 1, root / "other")
    build(source, 1, path)
    build(new_source(), 1, path)
    (root / "labels.csv").write_text("label\n2\n")
    with pytest.raises(StaleCacheError, match=r"labels\.csv, which the source reads, changed"):
        build(new_source(), 1, path)
    (root / "labels.csv").unlink()
    assert len(build(new_source(), 1, path)) == 1
