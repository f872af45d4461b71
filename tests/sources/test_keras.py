import itertools

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

from materialize import StaleCacheError, build, load
from tests.keys.support import changes, reading
from tests.support.helpers import Log, contents, labels

ImageDataGenerator = tf.keras.preprocessing.image.ImageDataGenerator


@pytest.fixture
def frame(tmp_path):
    files = [tmp_path / "images" / "ab"[i % 2] / f"{i}.png" for i in range(7)]
    for i, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((8, 8, 3), i * 30, np.uint8)).save(file)
    return pd.DataFrame({"file": map(str, files), "y": range(7)})


def test_short_batches_of_a_dataframe_flow_lose_nothing(path, format, frame):
    def source():
        return ImageDataGenerator(rescale=1 / 255).flow_from_dataframe(
            frame, x_col="file", y_col="y", class_mode="raw", batch_size=4, target_size=(8, 8)
        )

    cache = build(source, 14, path, format=format, workers=1)
    assert sorted(labels(cache)) == sorted([*range(7)] * 2)
    assert all(np.allclose(image, label * 30 / 255) for image, label in cache)
    assert [len(y) for _, y in cache.dataset(batch_size=5)] == [5, 5, 4]
    assert len(build(source, None, path)) == 7


def test_a_directory_flow_is_keyed_by_its_configuration_not_its_position(path, frame, tmp_path):
    def flow(**options):
        return ImageDataGenerator(**options).flow_from_directory(
            tmp_path / "images", target_size=(8, 8), batch_size=3, class_mode="sparse"
        )

    used = flow()
    assert sorted(labels(build(used, None, path, workers=1))) == [0, 0, 0, 0, 1, 1, 1]
    next(used)
    assert len(build(used, 7, path)) == len(build(flow(), 7, path)) == 7
    with pytest.raises(StaleCacheError, match="image_data_generator"):
        build(flow(zoom_range=0.2), 7, path)


def augmented(seed=None):
    images = np.random.default_rng(0).random((5, 8, 8, 3))
    return ImageDataGenerator(rotation_range=40).flow(images, np.arange(5), batch_size=2, seed=seed)


def test_a_seeded_flow_gives_what_next_would(path):
    expected = np.concatenate([x for x, _ in itertools.islice(augmented(3), 9)])
    assert np.array_equal([x for x, _ in build(augmented(3), 15, path, workers=1)], expected)


class Epochal(keras.utils.PyDataset):
    def __init__(self, log):
        super().__init__()
        self.log, self.epoch = log, 0

    def __len__(self):
        return 3

    def __getitem__(self, index):
        self.log.note(index)
        numbers = np.arange(5)[2 * index : 2 * index + 2]
        return np.random.rand(len(numbers)), 100 * self.epoch + numbers

    def on_epoch_end(self):
        self.epoch += 1


EPOCHS = [100 * epoch + i for epoch in range(3) for i in range(5)]


def test_epochs_follow_each_other_and_leave_the_users_object_alone(path, tmp_path):
    source = Epochal(Log(tmp_path / "log"))
    assert labels(build(source, 8, path, workers=1)) == EPOCHS[:8]
    assert labels(build(source, 15, path, workers=1)) == EPOCHS
    assert labels(build(source, None, path)) == EPOCHS[:5]
    assert set(source.log.lines()) == {"0", "1", "2"}
    assert source.epoch == 0


@pytest.mark.slow
def test_keras_sources_give_the_same_files_on_two_workers(tmp_path):
    sources = {"epochs": Epochal(Log(tmp_path / "log")), "flow": augmented()}
    for (name, source), workers in itertools.product(sources.items(), (1, 2)):
        build(source, 15, tmp_path / f"{name}{workers}", workers=workers)
    assert labels(load(tmp_path / "epochs2")) == EPOCHS
    assert len({x.tobytes() for x, _ in load(tmp_path / "flow2")}) == 15
    for name in sources:
        assert contents(tmp_path / f"{name}1") == contents(tmp_path / f"{name}2")


SCALING = """
import keras
def scale(x): return x * 10
class Scale(keras.layers.Layer):
    def call(self, x): return scale(x)
"""


@pytest.mark.parametrize("layer", ["Scale()", "keras.layers.Lambda(scale)"])
def test_the_users_code_inside_a_model_is_in_the_key(layer):
    setup = f"{SCALING}V = keras.Sequential([keras.Input((1,)), {layer}])"
    assert changes(reading(setup), "* 10", "* 20") == "code of scale changed"


@pytest.mark.parametrize("mode", ["int", "tf_idf"])
def test_a_learned_vocabulary_is_in_the_key(mode):
    setup = f"import keras\nV = keras.layers.TextVectorization(output_mode={mode!r})"
    setup += "\nV.adapt(['cat cat dog'])"
    assert "vocabulary" in changes(reading(setup), "cat cat", "cat dog")


def test_an_array_stays_mapped_after_the_first_epoch(path, tmp_path):
    class Batches(keras.utils.PyDataset):
        def __init__(self, file):
            super().__init__()
            self.data, self.order = np.load(file, mmap_mode="r"), np.arange(2)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return np.array([[self.order[index], self.data.filename is not None]])

        def on_epoch_end(self):
            self.order[:] = 1 - self.order

    np.save(tmp_path / "data.npy", np.zeros(2))
    cache = build(Batches(tmp_path / "data.npy"), 4, path, workers=1)
    assert cache.gather(slice(None)).tolist() == [[0, 1], [1, 1], [1, 1], [0, 1]]
