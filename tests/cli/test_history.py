"""`log`, `tag` and `compact`, and what an update says of the snapshot that it replaces."""

import calendar
import gc
import json
import os
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

from materialize import MaterializeWarning, SourceError, build, for_each, load
from materialize.cli.main import main
from tests.support.cohort import make, slides_in, table
from tests.support.helpers import flip, run_python, write_script
from tests.support.packs import new_mirror, objects

WITHDRAWN = "patient-who-withdrew"


def cli(*args, status=0):
    gc.collect()
    result = CliRunner().invoke(main, list(map(str, args)))
    assert result.exit_code == status, result.output
    return result.output


def log(path):
    return json.loads(cli("log", path, "--json"))


def update(names, path, **options):
    return make(table(names), path, on_stale="rebuild", **options).snapshot


def seconds(text):
    return calendar.timegm(time.strptime(text, "%Y-%m-%dT%H:%M:%SZ"))


def test_the_log_tells_each_snapshot(path, tmp_path):
    first = update("ab", path)
    os.utime(path / "materialize.json", (86400, 86400))
    assert first in cli("tag", path, "week 1")
    start = int(time.time())
    second, third = update("cb", path), update("bc", path)
    update("bc", path, format="hdf5")
    fourth = update("bc", path, seed=1)
    entries = log(path)
    assert [entry["snapshot"] for entry in entries] == [fourth, third, second, first]
    assert [entry["changes"] for entry in entries] == [
        ["the source changed: seed"],
        ["the inputs are in another order"],
        ["1 input added: 'c'", "1 input removed: 'a'"],
        [],
    ]
    assert [entry["kept"] for entry in entries] == [True, False, False, True]
    assert [entry["tags"] for entry in entries] == [[], [], [], ["week 1"]]
    assert entries[3]["made"] == "1970-01-02T00:00:00Z"
    assert all(start - 1 <= seconds(entry["made"]) <= time.time() for entry in entries[:3])
    assert entries[0]["libraries"] == {"numpy": np.__version__}
    assert f"{second}  6 samples, no longer kept" in cli("log", path)
    cli("copy", path, tmp_path / "copy")
    assert log(tmp_path / "copy")[1:] == entries[1:]

    assert "tags are 'week 1'" in cli("tag", path, "week 2", "--delete", status=1)
    cli("tag", path, "week 1", "--delete")
    assert not log(path)[3]["kept"]


def test_a_bucket_has_a_log_too(path):
    snapshots = [update(names, path if path.exists() else new_mirror(path)) for names in "abc"]
    assert [entry["snapshot"] for entry in log(path)] == snapshots[::-1]


def test_a_second_stage_names_what_it_came_from(path, tmp_path):
    tiles = make(table("ab"), tmp_path / "tiles").select([0, 4])
    build(tiles, None, path, workers=1)
    assert log(path)[0]["derived_from"] == [tiles.snapshot]


SCRIPT = """
    import sys, warnings
    import reader
    from materialize import build, for_each

    def read(name):
        yield reader.read(name)

    with warnings.catch_warnings(record=True) as caught:
        build(for_each(sys.argv[1:], read), None, "cache", workers=1, progress=False)
    print(*(one.message for one in caught))
"""


def test_the_commit_and_the_libraries_versions(tmp_path):
    def run(version, *names):
        write_script(site / "reader.py", f"__version__ = {version!r}\nread = len")
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
        return run_python("-B", "script.py", *names, cwd=tmp_path, env=environment)

    def git(*args):
        command = ["git", "-c", "user.name=x", "-c", "user.email=x@example.com", *args]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    site = tmp_path / "site-packages"
    write_script(tmp_path / "script.py", SCRIPT)
    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "Start")
    assert run("1.0", "a") == run("1.0", "a", "b") == run("2.0", "a", "b") == "\n"
    assert "(reader 1.0, now 2.0)" in run("2.0", "a", "b", "c")
    entries = log(tmp_path / "cache")
    assert [entry["libraries"]["reader"] for entry in entries] == ["2.0", "1.0", "1.0"]
    assert entries[0]["commit"] == git("rev-parse", "HEAD")


def has_withdrawn(path):
    return any(WITHDRAWN.encode() in content for content in objects(path).values())


@pytest.mark.parametrize("in_bucket", [False, True])
@pytest.mark.slow
def test_a_patient_who_withdraws_is_gone_after_compact(path, tmp_path, format, in_bucket):
    update(["a", WITHDRAWN, "b"], new_mirror(path) if in_bucket else path, format=format)
    update(["c", "a", WITHDRAWN, "b"], path)
    cli("tag", path, "before")
    with pytest.warns(MaterializeWarning, match=f"removed input '{WITHDRAWN}'.*compact"):
        snapshot = update("cab", path)
    cli("tag", path, "after")
    said = cli("compact", path)
    assert "'before' still holds" in said and WITHDRAWN in said and "'after'" not in said
    assert has_withdrawn(path)

    cli("tag", path, "before", "--delete")
    assert "still" not in cli("compact", path) and not has_withdrawn(path)
    assert load(path).snapshot == load(path, at="after").snapshot == snapshot
    assert log(path)[0]["changes"][0] == "1 input removed"
    update("cab", new_mirror(tmp_path / "new") if in_bucket else tmp_path / "new", format=format)
    laid = [
        {k: v for k, v in objects(one).items() if "shard-" in k} for one in (path, tmp_path / "new")
    ]
    assert laid[0] == laid[1]


def test_compact_names_a_reader_that_still_holds_an_input(path):
    cache = make(table(["a", WITHDRAWN]), path)
    update("a", path)
    assert "An open cache still holds" in cli("compact", path) and len(slides_in(cache)) > 6
    running = cache.dataset()
    del cache
    assert "A running reader still holds" in cli("compact", path)
    del running
    assert "still" not in cli("compact", path) and not has_withdrawn(path)


def test_verify_reads_what_only_a_tag_needs(path):
    update("a", path)
    cli("tag", path, "week")
    (table_file,) = path.glob("*.rows")
    update("b", path)
    cli("verify", path)
    flip(table_file)
    assert f"{table_file} fails its checksum. The tag 'week'" in cli("verify", path, status=1)


def numbers(number):
    yield {"number": number}


def test_h5py_reads_a_compacted_cache(path):
    for inputs in ([1, 2, 3], [3, 4, 1]):
        build(for_each(inputs, numbers), None, path, format="hdf5", on_stale="rebuild", workers=1)
    cli("compact", path)
    (shard,) = path.glob("*.h5")
    with h5py.File(shard) as file:
        assert list(file["number"]) == [3, 4, 1]


def test_compact_leaves_an_unfinished_build_alone(path, tmp_path, monkeypatch):
    assert "no cache" in cli("compact", tmp_path / "nowhere", status=1)
    assert not (tmp_path / "nowhere").exists()
    update("a", path)
    monkeypatch.setenv("FAIL", "c=raise")
    with pytest.raises(SourceError):
        update("abc", path)
    assert "unfinished build" in cli("compact", path, status=2)
