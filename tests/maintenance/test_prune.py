import os
import time

import pytest

from materialize import build, load, stream
from materialize.maintenance.catalog import find_caches, prune
from materialize.maintenance.copy import copy
from materialize.storage.folder import JOURNAL, Folder
from materialize.storage.locks import Pin
from materialize.storage.manifest import MANIFEST, read_manifest
from materialize.storage.publish import put_manifest

DAY = 86400


def last_used(path, days_ago):
    os.utime(path, (time.time() - days_ago * DAY,) * 2)
    return path.stat().st_mtime


def pruned(root, older_than=None, max_size=None, **options):
    verdicts = prune(root, older_than=older_than, max_size=max_size, **options)
    return {verdict.entry.path.name: verdict.spared for verdict in verdicts}


def test_each_state_is_found(tmp_path, make, unfinished):
    for name in ("busy", "cut", "deep/whole", "garbled", "newer"):
        make(tmp_path / name)
    unfinished(tmp_path / "half")
    next((tmp_path / "cut").glob("*.rows")).unlink()
    (tmp_path / "garbled" / MANIFEST).write_text("{")
    manifest = read_manifest(Folder(tmp_path / "newer"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("materialize.storage.manifest.Manifest.version", 99)
        put_manifest(Folder(tmp_path / "newer"), manifest)
    with Folder(tmp_path / "busy").locked():
        assert [(e.path.name, e.state, e.samples) for e in find_caches(tmp_path)] == [
            ("busy", "building", 12),
            ("cut", "damaged", 12),
            ("whole", "finished", 12),
            ("garbled", "damaged", None),
            ("half", "unfinished", 3),
            ("newer", "unreadable", None),
        ]
        pruned(tmp_path, max_size=0)
    assert [entry.path.name for entry in find_caches(tmp_path)] == ["busy", "newer"]
    assert [entry.path.name for entry in find_caches(tmp_path / "busy")] == ["busy"]


def test_by_age_and_then_by_size(tmp_path, make):
    times = {}
    for name, days in {"a": 2, "b": 40, "c": 3, "d": 50}.items():
        make(tmp_path / name)
        times[name] = last_used(tmp_path / name, days)
    size = find_caches(tmp_path)[0].bytes
    assert list(pruned(tmp_path, 30 * DAY, dry_run=True)) == ["d", "b"]
    assert {name: (tmp_path / name).stat().st_mtime for name in times} == times
    load(tmp_path / "d")
    assert pruned(tmp_path, 30 * DAY) == {"b": None}
    assert pruned(tmp_path, max_size=2 * size) == {"c": None}
    assert sorted(os.listdir(tmp_path)) == ["a", "d"]
    assert (tmp_path / "a").stat().st_mtime == times["a"]


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_cache_in_use_stays_with_its_time(tmp_path, make, dry_run):
    for name in ("built", "read"):
        make(tmp_path / name)
    reading = Folder(tmp_path / "read")
    pin = Pin(read_manifest(reading).spans(reading))
    with Folder(tmp_path / "built").locked():
        times = [last_used(tmp_path / name, 9) for name in ("built", "read")]
        assert pruned(tmp_path, DAY, dry_run=dry_run) == {
            "built": "it is being built",
            "read": "a dataset is reading it",
        }
        assert [entry.last_used for entry in find_caches(tmp_path)] == times
    del pin


def test_a_cache_that_is_used_during_the_run_stays(tmp_path, make):
    for days, name in enumerate("ab", 5):
        make(tmp_path / name)
        last_used(tmp_path / name, days)
    verdicts = prune(tmp_path, older_than=DAY, max_size=None)
    next(verdicts)
    load(tmp_path / "a")
    assert next(verdicts).spared == "it was used just now"


def test_the_users_files_stay(tmp_path, make, unfinished):
    make(tmp_path / "a")
    unfinished(tmp_path / "b")
    theirs = {"a/notes.txt", "a/shard-notes.rows", f"b/{JOURNAL}/notes.txt", f"c/{MANIFEST}"}
    for name in theirs:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    pruned(tmp_path, max_size=0)
    assert {str(p.relative_to(tmp_path)) for p in tmp_path.rglob("*") if p.is_file()} == theirs


def test_no_link_is_followed(tmp_path, make, unfinished):
    root, outside = tmp_path / "root", tmp_path / "outside"
    for folder in (outside / "whole", root / "a", root / "b"):
        make(folder)
    unfinished(outside / "half")
    (root / "link").symlink_to(outside / "whole")
    (root / "a" / JOURNAL).symlink_to(outside / "half" / JOURNAL)
    table = next((root / "b").glob("*.rows"))
    table.unlink()
    table.symlink_to(outside / "whole" / table.name)
    before = sorted(outside.rglob("*"))
    verdicts = pruned(root, max_size=0)
    assert verdicts.keys() == {"a", "b"} and "link" in verdicts["a"]
    assert sorted(outside.rglob("*")) == before


def test_the_manifest_goes_first(tmp_path, make, monkeypatch):
    make(tmp_path / "a")
    removed, unlink = [], type(tmp_path).unlink
    monkeypatch.setattr(
        type(tmp_path), "unlink", lambda p, **k: removed.append(p.name) or unlink(p, **k)
    )
    pruned(tmp_path, max_size=0)
    assert removed[0] == MANIFEST


@pytest.mark.parametrize("use", ["local", "copy", "stream"])
def test_every_way_to_read_a_cache_counts_as_a_use(tmp_path, use):
    shared, source = tmp_path / "shared" / "crops", [1, 2, 3]
    build(source, 3, shared)
    os.utime(shared, (0, 0))
    if use == "local":
        load(shared, local=tmp_path / "copy")
    elif use == "copy":
        copy(shared, tmp_path / "copy")
    else:
        stream(source, 3, shared).close()
    assert list(prune(shared.parent, older_than=DAY, max_size=None)) == []
