"""Builds, reads and copies through TensorFlow's real gs:// client."""

import collections
import gc
import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from materialize import CacheNotFoundError, CorruptCacheError, build, for_each, indexed, load
from materialize.maintenance.copy import copy
from materialize.maintenance.history import compact, delete_tag
from materialize.storage.manifest import MANIFEST
from materialize.storage.packs import PACKS
from materialize.storage.places import open_store
from tests.bucket.server import Fault
from tests.support.bare_worker import bare_worker
from tests.support.caches import counted
from tests.support.cohort import make, table
from tests.support.helpers import contents, labels, run_python
from tests.support.packs import cut_as_released

COUNT, SAMPLE_BYTES = 400, 200_000
ALL = [*range(COUNT)]
QUIET = {"workers": 1, "progress": False}


def large(i):
    return np.full(SAMPLE_BYTES, i % 251, np.uint8), i


def crops(slide, rng):
    for _ in range(4):
        yield rng.integers(0, 255, 20_000, np.uint8), slide


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """80 MB in one shard, which is more than the client's block."""
    return build(indexed(large), COUNT, tmp_path_factory.mktemp("large"), **QUIET)


@pytest.fixture(scope="module")
def uploaded(server, local):
    server.configure()
    copy(local.path, server.url("large"))
    return server.url("large")


def moved(requests, kind):
    return sum(request.bytes for request in requests if request.kind == kind)


def kinds(requests):
    return collections.Counter(request.kind for request in requests)


def test_an_account_with_object_permissions_only_builds_extends_and_reads(bucket, url, format):
    bucket.configure(Fault("bucket", 403, times=1000))
    for n in (5, 12):
        assert labels(counted(n, url, 4, format=format)) == ALL[:n]
        uploads = [request.name for request in bucket.take_requests() if request.kind == "upload"]
        assert uploads[-1].endswith(MANIFEST)
    assert sorted(labels(load(url).dataset(shuffle=True, batch_size=5))) == ALL[:12]


def test_a_public_bucket_is_told_not_to_serve_an_old_manifest(bucket, url, name):
    counted(3, url)
    assert bucket.cache_control_of(f"{name}/{MANIFEST}") == "no-cache"


def test_a_url_with_an_empty_folder_name_is_written_where_the_graph_reads(
    bucket, name, monkeypatch
):
    monkeypatch.setattr("materialize.storage.stores._DIRECT_WRITE_BYTES", 100)
    bucket.configure(Fault("bucket", 403, times=1000))
    assert labels(counted(3, bucket.url(f"{name}//cache"))) == ALL[:3]
    assert kinds(bucket.take_requests())["rewrite"]
    assert not [name for name in bucket.sizes(name) if "tmp" in name]


def test_an_account_that_may_only_read_gets_a_hit_and_is_told_why_it_cannot_write(bucket, url):
    counted(4, url)
    bucket.configure(*(Fault(kind, 403, times=1000) for kind in ("upload", "delete", "bucket")))
    assert len(counted(4, url)) == 4
    with pytest.raises(PermissionError, match="create and delete"):
        counted(8, url)
    assert len(load(url)) == 4


def test_a_refused_listing_is_not_taken_for_missing_files(uploaded, bucket):
    bucket.configure(Fault("list", 403, times=1000))
    with pytest.raises(PermissionError, match="list objects"):
        load(uploaded)


def test_requests_do_not_grow_with_shards_to_open_or_faster_than_files_to_copy(bucket, url, path):
    counted(30, path, 1)
    copy(path, url)
    requests = kinds(bucket.take_requests())
    assert requests["list"] < 10
    assert requests.total() < 3.3 * len(contents(path))
    load(url).dataset()
    assert len(bucket.take_requests()) <= 4
    counted(30, url, 1)
    assert len(bucket.take_requests()) <= 4


def test_listings_come_in_pages(bucket, name, url):
    bucket.configure(page_size=3)
    assert labels(counted(12, url, 4)) == ALL[:12]
    bucket.delete(last := max(bucket.sizes(f"{name}/")))
    with pytest.raises(CorruptCacheError, match=f"{last} is missing"):
        load(url)


def test_an_epoch_fetches_each_byte_once_and_a_host_its_share(uploaded, bucket):
    cache = load(uploaded)
    assert sorted(labels(cache.dataset(shuffle=True, batch_size=64))) == ALL
    assert moved(bucket.take_requests(), "read") < 1.01 * COUNT * SAMPLE_BYTES
    seen = []
    for host in range(2):
        seen += labels(cache.dataset(shuffle=True, batch_size=50, shard=(host, 2)))
        assert moved(bucket.take_requests(), "read") < 0.55 * COUNT * SAMPLE_BYTES
    assert sorted(seen) == ALL


def test_one_sample_fetches_one_pack_and_a_column_none(uploaded, bucket):
    cache = load(uploaded)
    assert cache.column(1).tolist() == ALL
    assert moved(bucket.take_requests(), "read") < 100_000
    assert cache[5][0][0] == 5
    assert moved(bucket.take_requests(), "read") < 1_500_000


def test_a_worker_without_python_reads_it(uploaded, bucket):
    dataset = load(uploaded).dataset(shuffle=True, batch_size=16)
    with bare_worker() as worker:
        assert sorted(labels(worker.read(dataset))) == ALL


def test_a_cache_that_the_release_uploaded_opens_and_is_a_hit(bucket, name, url, local):
    bucket.put_folder(name, local.path)
    cache = build(indexed(large), COUNT, url, **QUIET)
    assert sorted(labels(cache.select(ALL[-3:]).dataset(shuffle=True, batch_size=2))) == ALL[-3:]
    assert copy(local.path, url) == 0
    assert json.loads(bucket.get(f"{name}/{MANIFEST}"))["format_version"] == 1


@pytest.mark.parametrize("reply", [429, 503, "drop"])
def test_reading_outlasts_passing_faults(uploaded, bucket, reply):
    faults = [Fault("list", reply), Fault("read", reply), Fault("read", reply, 2, name=PACKS)]
    bucket.configure(*faults)
    assert labels(load(uploaded).dataset(batch_size=64)) == ALL
    reads = collections.Counter(one.name for one in bucket.take_requests() if PACKS in one.name)
    assert max(reads.values()) > min(reads.values())


def test_an_upload_outlasts_passing_faults(bucket, url, local, tmp_path):
    bucket.configure(Fault("upload", 429), Fault("upload", 503), Fault("upload", "drop"))
    copy(local.path, url)
    assert {429, 503, 0} <= {request.status for request in bucket.take_requests()}
    copy(url, tmp_path / "back")
    assert contents(tmp_path / "back") == contents(local.path)


def test_an_interrupted_upload_is_no_cache_and_resumes(bucket, name, url, local):
    bucket.configure(Fault("upload", 403, times=1000, after=6))
    with pytest.raises(PermissionError):
        copy(local.path, url)
    with pytest.raises((CacheNotFoundError, CorruptCacheError)):
        load(url)
    arrived = sum(bucket.sizes(f"{name}/").values())
    bucket.configure()
    gc.collect()
    assert sum(bucket.sizes(f"{name}/").values()) == arrived
    assert 0 < copy(local.path, url) <= 1.01 * COUNT * SAMPLE_BYTES - arrived
    load(url).verify()


def test_an_update_sends_under_a_tenth_and_compact_leaves_nothing_behind(bucket, name, url, path):
    def update(slides, place):
        options = {"shard_size": 80_000, "on_stale": "rebuild", **QUIET}
        return build(for_each(slides, crops, id=int), None, place, **options)

    slides = [*range(40)]
    old = update(slides, url)
    first, objects = moved(bucket.take_requests(), "upload"), len(bucket.sizes(f"{name}/"))
    slides[7] = 99
    cache = update(slides, url)
    assert 0 < moved(bucket.take_requests(), "upload") < first / 10
    assert labels(old.dataset(batch_size=8)) == np.repeat(range(40), 4).tolist()
    old.tag("before")
    compact(open_store(url))
    assert labels(load(url, at="before").dataset(batch_size=8)) == labels(old.dataset(batch_size=8))
    delete_tag(open_store(url), "before")
    assert len(bucket.sizes(f"{name}/")) == objects
    assert labels(cache.dataset(batch_size=8)) == np.repeat(slides, 4).tolist()


def test_a_local_copy_resumes_and_processes_that_share_it_fetch_once(bucket, url, path, tmp_path):
    build(indexed(large), 100, path, shard_size=25 * SAMPLE_BYTES, **QUIET)
    copy(path, url)
    bucket.configure(Fault("read", 403, times=1000, name=f"{PACKS}/shard-00002"))
    with pytest.raises(PermissionError):
        load(url, local=tmp_path / "copy")
    bucket.configure(latency=0.03)
    bucket.take_requests()
    # Each says when it has imported TensorFlow, so that they can start together.
    code = "import materialize as m, sys, tensorflow; print(flush=True); input(); "
    code += "print(len(m.load(sys.argv[1], local=sys.argv[2])))"
    command, pipe = [sys.executable, "-c", code, url, tmp_path / "copy"], subprocess.PIPE
    processes = [subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [process.communicate()[0] for process in processes] == ["100\n"] * 2
    assert moved(bucket.take_requests(), "read") == pytest.approx(50 * SAMPLE_BYTES, rel=0.02)
    options = {"shuffle": True, "shuffle_seed": 1, "batch_size": 10}
    served = load(url, local=tmp_path / "copy").dataset(**options)
    assert labels(served) == labels(load(path).dataset(**options))


def test_a_pack_that_cannot_be_read_fails_the_epoch(uploaded, bucket):
    bucket.configure(Fault("read", 403, times=1000, name=f"{PACKS}/.*-3-of-4$"))
    with pytest.raises(tf.errors.PermissionDeniedError):
        labels(load(uploaded).dataset(batch_size=64))


UNDER_A_LIMIT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
from materialize import load
for url in sys.argv[1:]:
    print(sum(len(labels) for _, labels in load(url).dataset(batch_size=64, shuffle=True)))
"""


def test_a_limit_on_address_space_is_no_trouble(uploaded, url, local, monkeypatch):
    cut_as_released(monkeypatch.setattr, 2 << 20)
    copy(local.path, url)
    assert run_python("-c", UNDER_A_LIMIT, uploaded, url).split() == [str(COUNT)] * 2


def test_a_local_copy_and_a_loader_need_no_tensorflow_and_so_no_block_cache(uploaded, tmp_path):
    code = "import materialize as m, sys; m.load(sys.argv[1], local=sys.argv[2]); "
    code += "print(len([*m.load(sys.argv[1]).loader(100)]), 'tensorflow' in sys.modules)"
    assert run_python("-c", code, uploaded, tmp_path / "copy") == "4 False\n"


def test_a_mistyped_bucket_is_refused_before_the_source_runs(url, calls):
    with pytest.raises(CacheNotFoundError, match="There is no bucket"):
        make(table("ab"), url.replace("-bucket", "-buckte"))
    assert calls.taken() == ""
