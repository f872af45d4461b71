"""Keras and XLA."""

import json
import os

import pytest
import tensorflow as tf

from tests.consumers.models import regressor
from tests.support.helpers import ROOT, run_python


@pytest.fixture(autouse=True)
def no_lasting_seed():
    yield
    tf.random.set_seed(None)


@pytest.mark.filterwarnings("error:Your input ran out of data")
def test_fit_on_tensorflow(cache):
    model = regressor()
    dataset = cache.dataset(batch_size=8, shuffle=True)
    loss = model.fit(dataset, epochs=3, verbose=0, shuffle=False).history["loss"]
    assert int(model.optimizer.iterations) == 12
    assert loss[-1] < loss[0]


@pytest.mark.slow
def test_fit_on_jax_over_four_devices(cache):
    env = {
        **os.environ,
        "KERAS_BACKEND": "jax",
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "--xla_force_host_platform_device_count=4",
    }
    output = run_python(
        "-m", "tests.consumers.processes", "fit_on_jax", cache.path, env=env, cwd=ROOT
    )
    result = json.loads(output)
    assert (result["backend"], result["devices"], result["steps"]) == ("jax", [4, 4], 9)
    assert result["loss"][-1] < result["loss"][0]


@pytest.mark.parametrize(("drop_remainder", "compilations"), [(True, 1), (False, 2)])
def test_full_batches_compile_once(cache, drop_remainder, compilations):
    @tf.function(jit_compile=True, autograph=False)
    def step(images, labels):
        return tf.reduce_sum(tf.cast(images[:, 0, 0, 0], tf.int64) - labels)

    dataset = cache.dataset(batch_size=8, drop_remainder=drop_remainder, shuffle=True, epochs=2)
    assert {int(step(*batch)) for batch in dataset} == {0}
    assert step.experimental_get_tracing_count() == compilations
