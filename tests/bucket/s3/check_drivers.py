"""Stores that fsspec reaches: SFTP, which rclone serves, and one of Arrow's, as hdfs:// is."""

import socket
import subprocess

import fsspec
import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper

from materialize import load
from materialize.maintenance.copy import copy
from materialize.storage.stores import in_threads
from tests.bucket import minio
from tests.support.caches import counted
from tests.support.helpers import contents, labels, wait_for

PORT = 2022


def is_listening():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) == 0


@pytest.fixture
def sftp(tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "sftp", {"allow_agent": False, "look_for_keys": False})
    options = [f"--addr=127.0.0.1:{PORT}", "--user=test", "--pass=test", "-q"]
    command = [minio.program("rclone"), "serve", "sftp", *options, tmp_path]
    with subprocess.Popen(command) as server:
        try:
            wait_for(is_listening)
            yield f"sftp://test:test@127.0.0.1:{PORT}/served"
        finally:
            server.kill()


class ArrowFolder(ArrowFSWrapper):
    def __init__(self, **options):
        super().__init__(pyarrow.fs.LocalFileSystem(), **options)

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("arrow-folder://")


@pytest.fixture
def arrow(tmp_path):
    fsspec.register_implementation("arrow-folder", ArrowFolder, clobber=True)
    return f"arrow-folder://{tmp_path}/served"


@pytest.mark.parametrize("driver", ["sftp", "arrow"])
def test_a_cache_goes_there_grows_and_comes_back(request, driver, path, tmp_path):
    url = request.getfixturevalue(driver)
    copy(counted(2, path, 4).path, url)
    copy(counted(4, path, 4).path, url)
    assert contents(path).items() <= contents(tmp_path / "served").items()
    assert labels(load(url, local=tmp_path / "copy")) == [*range(4)]
    cache = load(url)
    assert labels(in_threads(cache.__getitem__, range(4))) == [*range(4)]
