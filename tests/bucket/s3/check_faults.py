"""Networks, servers, keys, disks and processes fail."""

import errno
import io
import itertools
import multiprocessing
import os
import subprocess
import sys
from unittest import mock

import pytest

from materialize import load
from materialize.maintenance.copy import copy
from materialize.storage import turns
from materialize.storage.folder import LOCK
from materialize.storage.objects import ObjectStore
from materialize.storage.stores import in_threads
from tests.bucket import minio
from tests.support.caches import counted, store
from tests.support.cohort import make, samples, slides_in, table
from tests.support.helpers import labels, write_script


def every(step, fault):
    numbers = itertools.count(1)
    return lambda _: None if next(numbers) % step else fault


@pytest.mark.parametrize("fault", [(503, "SlowDown"), "drop", "lose", "hang up"], ids=str)
@pytest.mark.parametrize("step", [4, 5])
def test_passing_faults_are_outlasted(between, url, path, tmp_path, fault, step):
    between.meddle = every(step, fault)
    make(table("abc"), url).tag("first")
    make(table("aXc"), url, on_stale="rebuild")
    assert samples(load(url, local=tmp_path / "copy")) == samples(make(table("aXc"), path))
    assert slides_in(load(url, at="first")) == "aaabbbccc"
    assert LOCK not in ObjectStore(url).sizes()


def test_a_server_that_stays_down_loses_no_samples(between, url, calls):
    def down(request):
        return (503, "SlowDown") if request.name.startswith("shard") else None

    between.meddle = down
    with pytest.raises(OSError, match="SlowDown"):
        make(table("ab"), url)
    between.meddle = lambda _: None
    calls.taken()
    assert slides_in(make(table("ab"), url)) == "aaabbb"
    assert calls.taken() == ""


def test_a_listing_of_several_pages(between, url):
    counted(3, url)
    bucket = ObjectStore(url)
    # They sort before the cache's own files, and a page has 1,000.
    list(in_threads(lambda number: bucket.put(f"a-{number}", io.BytesIO()), range(1001)))
    between.requests.clear()
    assert len(bucket.sizes()) > 1001
    assert [request.method for request in between.requests] == ["LIST"] * 2
    assert labels(load(url)) == [0, 1, 2]


@pytest.fixture
def keys(between, tmp_path):
    """Writes a profile, in which alone the keys and the endpoint are."""
    endpoint, file = os.environ["AWS_ENDPOINT_URL"], tmp_path / "aws-config"

    def write(key):
        settings = f"aws_access_key_id={key}\naws_secret_access_key={minio.SECRET}\n" * bool(key)
        file.write_text(f"[profile lab]\nendpoint_url={endpoint}\n{settings}")

    with mock.patch.dict(os.environ, AWS_CONFIG_FILE=str(file), AWS_PROFILE="lab"):
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
            del os.environ[name]
        yield write


def test_keys_that_expire_are_named_and_no_sample_is_lost(between, keys, url, calls, monkeypatch):
    def expire(request):
        if request.name.startswith("shard"):
            between.meddle = lambda _: (400, "ExpiredToken")

    keys(minio.KEY)
    between.meddle = expire
    monkeypatch.setattr(turns, "SILENT_SECONDS", 0.5)
    with pytest.raises(PermissionError, match=r"renew them.*ExpiredToken"):
        make(table("ab"), url)
    between.meddle = lambda _: None
    calls.taken()
    assert slides_in(make(table("ab"), url)) == "aaabbb"
    assert calls.taken() == ""


def test_keys_that_were_renewed_meanwhile_are_taken_at_once(between, keys, url):
    def renew(request):
        if "old-key" in request.headers.get("Authorization", ""):
            keys(minio.KEY)

    keys("old-key")
    between.meddle = renew
    assert len(counted(3, url)) == 3


def test_having_no_keys_is_said(keys, url):
    keys("")
    with pytest.raises(PermissionError, match="No credentials were found"):
        load(url)


def test_a_bucket_in_another_region_is_followed(between, url):
    between.region = "eu-west-3"
    counted(3, url)
    assert "/eu-west-3/s3/" in between.requests[-1].headers["Authorization"]


def test_a_server_without_conditional_writes_still_takes_a_copy(between, url, path):
    def refuse(request):
        is_conditional = request.headers["If-Match"] or request.headers["If-None-Match"]
        return (501, "NotImplemented") if request.method == "PUT" and is_conditional else None

    between.meddle = refuse
    copy(counted(3, path).path, url)
    assert labels(load(url)) == [0, 1, 2]


FULL_DISK = """
    import subprocess, sys
    from materialize import CacheNotFoundError, CorruptCacheError, load

    url, disk = sys.argv[1:]
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", disk], check=True)
    try:
        load(url, local=f"{disk}/copy")
    except OSError as error:
        print(error.errno)
    try:
        load(f"{disk}/copy")
    except (CacheNotFoundError, CorruptCacheError):
        print("no cache")
    subprocess.run(["mount", "-o", "remount,size=8m", disk], check=True)
    cache = load(url, local=f"{disk}/copy")
    cache.verify()
    print(len(cache))
"""


def test_a_full_disk_leaves_no_cache_and_the_copy_resumes(url, tmp_path):
    store([os.urandom(300_000) for _ in range(8)], url, shard_size=600_000)
    (tmp_path / "disk").mkdir()
    script = write_script(tmp_path / "script.py", FULL_DISK)
    command = ["unshare", "-m", sys.executable, script, url, tmp_path / "disk"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert output.splitlines() == [str(errno.ENOSPC), "no cache", "8"]


def killed_at(between, number, work):
    """Whether `work` came as far as that request, which reaches the server."""
    child, numbers = multiprocessing.get_context("fork").Process(target=work), itertools.count()
    between.requests.clear()

    def kill(_):
        if next(numbers) == number:
            child.kill()

    between.meddle = kill
    with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=between.endpoint):
        child.start()
    child.join()
    assert child.exitcode in (0, -9)
    between.meddle = lambda _: None
    return child.exitcode != 0


@pytest.mark.timeout(900)
def test_a_kill_at_each_request_of_an_update(between, url, path, tmp_path, calls, monkeypatch):
    monkeypatch.setattr(turns, "SILENT_SECONDS", 0.3)
    # Only the process that is to be killed goes the slow way.
    os.environ["AWS_ENDPOINT_URL"] = minio.ENDPOINT
    old, new = samples(make(table("ab"), path)), samples(make(table("aX"), tmp_path / "new"))
    for number in itertools.count():
        place = f"{url}/{number}"
        copy(path, place)

        def update(place=place):
            return make(table("aX"), place, on_stale="rebuild")

        was_killed = killed_at(between, number, update)
        was_uploading = any(
            request.method == "PUT" and request.name != LOCK for request in between.requests
        )
        assert samples(load(place)) in (old, new)
        calls.taken()
        assert samples(update()) == new
        assert calls.taken() in ([""] if was_uploading else ["", "X"])
        load(place).verify()
        if not was_killed:
            break
    assert number > 20
