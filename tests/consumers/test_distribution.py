"""Several hosts, the tf.data service, and the rewrites that they make to a graph."""

import contextlib
import json
import socket
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.support.caches import counted, store
from tests.support.helpers import ROOT, labels, run_python, running_python

pytestmark = pytest.mark.slow

ALL = list(range(25))
PROCESS = "-m", "tests.consumers.processes"


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def test_two_hosts_share_each_epoch(cache, loopback_env, tmp_path):
    cluster = {"worker": free_addresses(2)}
    logs = [tmp_path / f"{index}.log" for index in range(2)]
    with contextlib.ExitStack() as stack:
        processes = []
        for index, log in enumerate(logs):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            env = {**loopback_env, "TF_CONFIG": config, "TF_CPP_MIN_LOG_LEVEL": "0"}
            pipes = {"stdout": subprocess.PIPE, "stderr": stack.enter_context(log.open("w"))}
            started = running_python(*PROCESS, "host", cache.path, env=env, cwd=ROOT, **pipes)
            processes.append(stack.enter_context(started))
        lines = [process.stdout.readline() for process in processes]
    said = "".join(log.read_text() for log in logs)
    assert all(lines), said
    assert "sharding policy" not in said
    assert "auto_shard" not in said
    first, second = map(json.loads, lines)
    assert first["listening"] == second["listening"] == ["127.0.0.1"]
    for name, count in {
        "in order": 25,
        "shuffled": 25,
        "own global seeds": 24,
        "function": 24,
    }.items():
        for mine, yours in zip(first[name], second[name], strict=True):
            seen = [label for batch in mine + yours for label in batch]
            assert len(mine) == len(yours), name
            assert len(seen) == len(set(seen)) == count, name
        assert (first[name][0] == first[name][1]) == (name == "in order"), name


def test_several_replicas_see_every_sample_of_padded_batches(path):
    seen = json.loads(run_python(*PROCESS, "replicas", counted(100, path).path, cwd=ROOT))
    assert seen == {way: list(range(100)) for way in ("function", "plain", "predict")}


@pytest.fixture(scope="module")
def services(loopback_env):
    """Dispatchers in another process, by the number of workers that each has there."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running_python(*PROCESS, "data_service", env=loopback_env, cwd=ROOT, **pipes) as process:
        addresses, listening = json.loads(process.stdout.readline())
        assert listening == ["127.0.0.1"]
        yield {count: f"grpc://{address}" for count, address in enumerate(addresses, 1)}


def through(address, mode, dataset):
    return labels(dataset.apply(tf.data.experimental.service.distribute(mode, address)))


@pytest.mark.parametrize(("workers", "mode"), [(2, "parallel_epochs"), (1, "distributed_epoch")])
def test_data_service(cache, services, workers, mode):
    dataset = cache.dataset(batch_size=4, shuffle=True, epochs=2)
    assert sorted(through(services[workers], mode, dataset)) == sorted(ALL * 2 * workers)


def test_workers_share_a_distributed_epoch_by_its_parts(cache, services):
    parts = [cache.dataset(batch_size=4, shuffle=True, shard=(i, 2)) for i in range(2)]
    dataset = tf.data.Dataset.from_tensor_slices(parts).flat_map(lambda part: part)
    seen = through(services[2], "distributed_epoch", dataset)
    assert len(seen) == len(set(seen)) == 24


def test_workers_that_cannot_share_an_epoch_fail_rather_than_repeat_it(cache, services):
    with pytest.raises(tf.errors.FailedPreconditionError, match="contained only 0"):
        through(services[2], "distributed_epoch", cache.dataset(batch_size=4, shuffle=True))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mapped_files_are_not_copied(tmp_path):
    sample = np.ones(1 << 16, np.uint8)
    # The small cache pays for what TensorFlow loads on first use.
    sizes = [(4, "tf"), (1024, "tf"), (1024, "hdf5")]
    paths = [store([sample] * n, tmp_path / f"{n}{kind}", format=kind).path for n, kind in sizes]
    growth = json.loads(run_python(*PROCESS, "memory", *paths, cwd=ROOT))
    assert len(growth) == 3
    assert all(size < 32 << 20 for sizes in growth.values() for size in sizes[1:]), growth
