"""Keras on two PyTorch processes: `fit` sees each sample once, or refuses."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from tests.support.caches import counted
from tests.support.helpers import ROOT, running_python


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    cache = counted(64, folder / "cache")
    loopback = "lo" if sys.platform == "linux" else "lo0"
    env = {**os.environ, "KERAS_BACKEND": "torch", "GLOO_SOCKET_IFNAME": loopback}
    command = "-m", "tests.ecosystem.torch_host", cache.path, folder / "store"
    options = {"env": env, "cwd": ROOT, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(running_python(*command, i, **options)) for i in range(2)]
        outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.parametrize("way", ["split by Keras", "split by shard"])
def test_fit_sees_each_sample_once_an_epoch(hosts, way):
    assert [host[way] for host in hosts] == [[2] * 64] * 2


@pytest.mark.parametrize(
    ("way", "remedy"),
    [
        ("split twice", "auto_shard_dataset=False"),
        ("own seeds", "the same shuffle_seed="),
        ("made before the hosts joined", "the same shuffle_seed="),
    ],
)
def test_what_would_lose_samples_is_refused(hosts, way, remedy):
    assert all(remedy in host[way] for host in hosts)
