"""Keras, Lightning and Accelerate on PyTorch processes: each sample comes once, or they refuse."""

import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.caches import counted
from tests.support.helpers import ROOT, running_python


def last_lines(*commands):
    """Of modules that run side by side."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    env = {**os.environ, "KERAS_BACKEND": "torch", "GLOO_SOCKET_IFNAME": loopback}
    options = {"env": env, "cwd": ROOT, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(running_python("-m", *one, **options)) for one in commands]
        outputs = [process.communicate()[0] for process in processes]
    assert not any(process.returncode for process in processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    command = "tests.ecosystem.torch_host", counted(64, folder / "cache").path, folder / "store"
    return last_lines((*command, 0), (*command, 1))


@pytest.mark.parametrize("count", [1, 2])
def test_a_trainer_that_stops_and_resumes_gets_each_sample_once_an_epoch(tmp_path, count):
    counted(64, tmp_path / "cache")
    module = "tests.ecosystem.trainer_host"
    hosts = last_lines(*((module, tmp_path, rank, count) for rank in range(count)))
    for trainer in hosts[0]:
        seen = np.reshape([host[trainer] for host in hosts], (count, 2, 64 // count))
        first, second = (seen[:, epoch].ravel().tolist() for epoch in range(2))
        assert sorted(first) == sorted(second) == [*range(64)], trainer
        assert first != second


@pytest.mark.parametrize("way", ["split by Keras", "split by shard", "loader"])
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
