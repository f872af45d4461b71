"""What works on a folder works on S3."""

import io
import json
import subprocess

import pytest
from click.testing import CliRunner

from materialize import CacheNotFoundError, CorruptCacheError, UsageError, load
from materialize.cli.main import main
from materialize.maintenance.copy import copy
from materialize.storage.objects import ObjectStore
from materialize.storage.stores import in_threads
from tests.bucket import minio
from tests.support.caches import counted
from tests.support.cohort import make, samples, slides_in, table
from tests.support.helpers import contents, labels, run_python, write_script
from tests.support.packs import new_mirror, shrink_packs


def cli(*args, status=0):
    result = CliRunner().invoke(main, [*map(str, args)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_up_and_down(url, path, tmp_path, format):
    copy(counted(12, path, 4, format=format).path, url)
    assert ObjectStore(url).sizes().keys() == contents(path).keys()
    assert labels(load(url)) == labels(load(url, local=tmp_path / "copy")) == [*range(12)]
    assert contents(path).items() <= contents(tmp_path / "copy").items()


def test_an_update_from_another_machine_with_a_tag_and_a_log(url, machine, calls, path):
    first = make(table("abc"), url)
    first.tag("first")
    machine("other")
    calls.taken()
    cache = make(table("aXc"), url, on_stale="rebuild")
    assert calls.taken() == "X"
    assert samples(cache) == samples(make(table("aXc"), path))
    log = json.loads(cli("log", url, "--json"))
    assert [entry["snapshot"] for entry in log] == [cache.snapshot, first.snapshot]
    cli("compact", url)
    cli("verify", url)
    assert slides_in(load(url, at="first")) == "aaabbbccc"
    cli("tag", url, "first", "--delete")
    assert len(ObjectStore(url).sizes()) == len(contents(path))


WITHOUT_TENSORFLOW = """
    import sys
    from materialize import build, indexed, load
    from materialize.cli.main import main

    def square(i):
        return i * i

    source = indexed(square)

    if __name__ == "__main__":
        url = sys.argv[1]
        build(source, 5, f"{url}/a", workers=1).tag("five")
        assert list(load(f"{url}/a", local="copy")) == list(load(f"{url}/a", at="five"))
        build(source, 5, "fetched", cache_from=url, workers=1)
        warm = f"warm script.py:source -n 5 --workers 1 --path own --cache-to {url}/team"
        for line in (warm, f"ls {url}", f"prune {url} --max-size 1", f"log {url}/a"):
            main(line.split(), standalone_mode=False)
        for command in ("info", "verify"):
            main([command, f"{url}/a"], standalone_mode=False)
        assert "tensorflow" not in sys.modules
"""


def test_nothing_imports_tensorflow(url, tmp_path):
    script = write_script(tmp_path / "script.py", WITHOUT_TENSORFLOW)
    output = run_python(script, url, cwd=tmp_path)
    assert "2 caches" in output
    assert f"Deleted {url}/team/" in output


def test_a_team_fetches_what_is_there(url, calls, path):
    make(table("abc"), f"{url}/tiles")
    calls.taken()
    assert slides_in(make(table("cd", crops=3), path, cache_from=url)) == "cccddd"
    assert calls.taken() == "d"


def test_damage_is_named(url):
    counted(4, url)
    store = ObjectStore(url)
    name, size = max(store.sizes().items(), key=lambda item: ".data" in item[0])
    store.put(name, io.BytesIO(bytes(size)))
    assert f"{name} fails its checksum" in cli("verify", url, status=1)
    store.remove(name)
    with pytest.raises(CorruptCacheError, match=f"{name} is missing"):
        load(url)


def test_a_mistyped_bucket_is_refused_before_the_source_runs(calls, cache_root):
    with pytest.raises(CacheNotFoundError, match="no bucket 'tset-bucket'"):
        make(table("ab"), "s3://tset-bucket/tiles")
    assert calls.taken() == ""


def test_ls_and_prune(url, path, monkeypatch):
    counted(4, f"{url}/old")
    counted(5, f"{url}/deep/tagged").tag("keep")
    shrink_packs(monkeypatch.setattr, 200)
    copy(counted(6, path).path, new_mirror(path.with_name("packed")))
    mirror(path.with_name("packed"), f"{url}/packed")
    notes = ObjectStore(f"{url}/old")
    notes.put("notes.txt", io.BytesIO(b"mine"))
    rows = [line.split() for line in cli("ls", url).splitlines()[1:-1]]
    assert [(row[0], row[1], row[-1]) for row in rows] == [
        ("finished", "5", "deep/tagged"),
        ("finished", "4", "old"),
        ("finished", "6", "packed"),
    ]
    assert "Deleted" not in cli("prune", url, "--older-than", "1d")
    assert cli("prune", url, "--max-size", "1", "--dry-run").count("Would delete") == 2
    assert f"Kept {url}/deep/tagged: it has 1 tag" in cli("prune", url, "--max-size", "1")
    assert ObjectStore(url).sizes().keys() == {"deep", "old"}
    assert notes.sizes() == {"notes.txt": 4}
    assert len(load(f"{url}/deep/tagged")) == 5


def mirror(folder, url):
    command = [minio.program("rclone"), "copy", "-q", folder, url.replace("s3://", "minio:")]
    subprocess.run(command, check=True)


def test_packs_that_rclone_mirrored_open(url, path, tmp_path, monkeypatch):
    shrink_packs(monkeypatch.setattr, 200)
    copy(counted(40, path).path, new_mirror(tmp_path / "packed"))
    mirror(tmp_path / "packed", url)
    assert labels(load(url)) == labels(load(url, local=tmp_path / "copy")) == [*range(40)]
    cli("verify", url)


def test_four_threads_copy_at_once(url, path):
    counted(12, path, 4)
    urls = [f"{url}/{number}" for number in range(4)]
    assert all(in_threads(lambda to: copy(path, to), urls))
    assert [labels(load(one)) for one in urls] == [[*range(12)]] * 4


def test_a_loader_trains_from_it_and_a_dataset_says_how(url, path, tmp_path, monkeypatch):
    shrink_packs(monkeypatch.setattr, 2000)
    copy(counted(200, path, 80).path, url)
    for cache in (load(url), load(url, local=tmp_path / "kept", local_limit="80KB")):
        loader = cache.loader(16, shuffle=True)
        assert sorted(labels(loader)) == sorted(labels(loader)) == [*range(200)]
    with pytest.raises(UsageError, match=r"local=.*loader"):
        load(url).dataset()
