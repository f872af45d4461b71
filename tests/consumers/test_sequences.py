"""Keras models that train from padded batches and their masks."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.caches import store

# Far from any real value, so that a model which saw it could not give the same answers.
PADDING = {"pad_to": {"steps": (None, 3)}, "pad_value": 50, "masks": True}


@pytest.fixture(scope="module")
def sequences(tmp_path_factory):
    """The label tells whether one step, anywhere, stands out."""
    rng, samples = np.random.default_rng(0), []
    for number in range(64):
        steps = rng.normal(0, 0.1, (rng.integers(1, 20), 3)).astype(np.float32)
        steps[rng.integers(len(steps)), 0] += 3 * (number % 2)
        samples.append({"steps": steps, "label": np.float32(number % 2)})
    with pytest.warns(match="varies"):
        return store(samples, tmp_path_factory.mktemp("sequences"))


def gru(steps, mask):
    return keras.layers.GRU(8)(steps, mask=mask)


def attention_pool(bag, mask):
    scores = keras.layers.Dense(1)(keras.layers.Dense(8, "tanh")(bag))[..., 0]
    return keras.layers.Dot(1)([keras.layers.Softmax()(scores, mask=mask), bag])


def with_label(batch):
    return (batch["steps"], batch["steps_mask"]), batch["label"]


@pytest.mark.filterwarnings("ignore:Layer .gru")
@pytest.mark.parametrize("pool", [gru, attention_pool])
def test_it_learns_and_the_padding_does_not_count(sequences, pool):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None, 3)), keras.Input((None,), dtype="bool")
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(pool(*inputs)))
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy")
    batches = sequences.dataset(batch_size=16, shuffle=True, shuffle_seed=0, epochs=25, **PADDING)
    model.fit(batches.map(with_label), verbose=0, shuffle=False)
    tf.random.set_seed(None)

    padded, alone = (
        model.predict(sequences.dataset(batch_size=size, **PADDING).map(with_label), verbose=0)
        for size in (64, 1)
    )
    np.testing.assert_allclose(padded, alone, atol=1e-4)
    assert (padded[:, 0].round() == sequences.column("label")).all()


def test_keras_takes_a_loaders_batches_of_any_length(sequences):
    inputs = {"steps": keras.Input((None, 3)), "steps_mask": keras.Input((None,), dtype="bool")}
    model = keras.Model(inputs, attention_pool(*inputs.values()))
    options = {"batch_size": 3, "fields": ["steps"], **PADDING}
    ways = sequences.loader(**options), sequences.dataset(**options)
    np.testing.assert_allclose(*(model.predict(way, verbose=0) for way in ways), atol=1e-4)


def test_batches_of_like_length_have_a_few_static_shapes(sequences):
    lengths, sizes = sequences.shapes("steps")[:, 0], [8, 16, 32]
    buckets = [sequences.select(np.searchsorted(sizes, lengths) == at) for at in range(len(sizes))]

    @tf.function(jit_compile=True, autograph=False)
    def real_steps(batch, weight):
        return tf.reduce_sum(tf.cast(batch["steps_mask"], tf.float32) * weight[:, None])

    options = {"batch_size": 4, "masks": True, "pad_batches": True, "shuffle": True}
    parts = [
        bucket.dataset(pad_to={"steps": (size, 3)}, **options)
        for bucket, size in zip(buckets, sizes, strict=True)
    ]
    mixed = tf.data.Dataset.sample_from_datasets(parts, seed=0)
    seen = [(batch["steps"].shape, float(real_steps(batch, weight))) for batch, weight in mixed]
    assert {tuple(shape) for shape, _ in seen} == {(4, size, 3) for size in sizes}
    assert sum(count for _, count in seen) == lengths.sum()
    assert real_steps.experimental_get_tracing_count() == len(sizes)
