"""Keras on several hosts: `fit` sees each sample once, and `evaluate` scores each once."""

import contextlib
import json
import subprocess

import jax
import numpy as np
import pytest
import tensorflow as tf

from materialize import build
from tests.consumers.models import scorer, tally
from tests.consumers.test_distribution import free_addresses
from tests.support.caches import counted
from tests.support.helpers import ROOT, running_python
from tests.support.manual import block

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recent_jax():
    if jax.__version_info__ < (0, 5):
        pytest.skip("This JAX cannot be told not to look for a cloud's cluster.")


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, loopback_env, recent_jax):
    """What each of two real JAX processes saw."""
    folder = tmp_path_factory.mktemp("hosts")
    cache, (address,) = counted(64, folder / "cache"), free_addresses(1)
    env = {**loopback_env, "KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    logs = [folder / f"{index}.log" for index in range(2)]
    with contextlib.ExitStack() as stack:
        processes = []
        for index, log in enumerate(logs):
            command = "-m", "tests.consumers.jax_host", cache.path, address, index, 2
            pipes = {"stdout": subprocess.PIPE, "stderr": stack.enter_context(log.open("w"))}
            processes.append(
                stack.enter_context(running_python(*command, env=env, cwd=ROOT, **pipes))
            )
        outputs = [process.communicate()[0] for process in processes]
    said = "".join(log.read_text() for log in logs)
    assert [process.returncode for process in processes] == [0, 0], said
    results = [json.loads(output.splitlines()[-1]) for output in outputs]
    assert [result["listening"] for result in results] == [["127.0.0.1"]] * 2
    return results


@pytest.fixture(scope="module")
def unpadded(cache):
    scores = scorer().evaluate(cache.dataset(batch_size=25), verbose=0, return_dict=True)
    return pytest.approx((scores["mae"], scores["loss"]), rel=1e-5)


@pytest.mark.parametrize(
    "way", ["split by shard", "split by Keras", "made before the hosts joined", "loader"]
)
def test_fit_sees_each_sample_once_an_epoch(hosts, way):
    assert [host[way] for host in hosts] == [[2] * 64] * 2


@pytest.mark.parametrize(
    ("way", "remedy"),
    [
        ("split twice", "auto_shard_dataset=False"),
        ("short last batch", "drop_remainder=True"),
        ("own seeds", "the same shuffle_seed="),
    ],
)
def test_what_would_lose_samples_is_refused(hosts, way, remedy):
    assert all(remedy in host[way] for host in hosts)


def test_fit_resumes_a_loader_though_it_first_peeks(hosts):
    assert [host["resumed loader"] for host in hosts] == [[1] * 24 + [2] * 40] * 2


def test_fit_on_one_process_takes_a_loader(path):
    model = tally(64)
    model.fit(counted(64, path).loader(8, shuffle=True, fields=(1, 1)), epochs=2, verbose=0)
    assert model.get_weights()[0].ravel().round(3).tolist() == [2] * 64


def test_datasets_made_before_joining_still_differ_from_each_other(hosts):
    first, second = hosts[0]["early orders"]
    assert first != second


@pytest.mark.parametrize("way", ["scores, split by shard", "scores, split by Keras"])
def test_two_jax_processes_score_each_sample_once(hosts, unpadded, way):
    for host in hosts:
        assert (host[way]["mae"], host[way]["mse"]) == unpadded


@pytest.mark.parametrize("count", [1, 2, 3])
def test_padded_batches_give_the_unpadded_metrics(cache, unpadded, count):
    parts = [cache.dataset(batch_size=4, pad_batches=True, shard=(i, count)) for i in range(count)]

    def joined(*batches):
        """A step of data parallelism sees every host's batch as one."""
        return tuple(tf.concat(values, 0) for values in zip(*batches, strict=True))

    dataset = tf.data.Dataset.zip(tuple(parts)).map(joined)
    scores = scorer().evaluate(dataset, verbose=0, return_dict=True)
    assert (scores["mae"], scores["mse"]) == unpadded
    # As docs/training.md warns, Keras divides the loss itself by all rows, padding too.
    assert scores["loss"] == pytest.approx(scores["mse"] * 25 / (len(dataset) * 4 * count))


def test_the_manuals_recipe_runs_as_it_is_written(tmp_path, loopback_env, recent_jax):
    recipe = block("training.md", "py", "jax.distributed")
    photos = [{"image": np.full((2, 2), i, np.float32), "label": i % 2} for i in range(64)]
    build(photos, None, tmp_path / "cache" / "photos")
    (address,) = free_addresses(1)
    env = {**loopback_env, "KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(2):
            # With detection off, JAX asks no metadata server.
            joining = (
                f"initialize({address!r}, 2, {index}, coordinator_bind_address={address!r}, "
                "cluster_detection_method='deactivate')"
            )
            assert "initialize()" in recipe
            script = recipe.replace("initialize()", joining)
            script += "assert int(model.optimizer.iterations) == 2 * 64 // 16"
            processes.append(
                stack.enter_context(running_python("-c", script, env=env, cwd=tmp_path))
            )
        assert [process.wait() for process in processes] == [0, 0]
