import numpy as np
from monai.transforms import Compose, RandGaussianNoise

from materialize import build
from tests.support.helpers import plain


def augmented(augment):
    while True:
        yield augment(np.zeros((1, 4, 4), np.float32))


def test_an_unseeded_compose_in_an_independent_generator_is_alike_in_each_build(tmp_path):
    def samples(name):
        augment = Compose([RandGaussianNoise(prob=1)])
        options = {"args": [augment], "independent": True, "workers": 1}
        return plain(list(build(augmented, 4, tmp_path / name, **options)))

    assert samples("first") == samples("second")
    assert len(set(samples("first"))) == 4
