import itertools

import numpy as np
import pytest
from click.testing import CliRunner

from materialize import load
from materialize.building.request import make_request
from materialize.cli.main import main
from materialize.demo import crops
from materialize.demo.crops import random_crops


def draw(count, **options):
    return list(itertools.islice(random_crops(np.random.default_rng(0), **options), count))


def test_the_label_can_be_seen_in_the_crop():
    images, labels = map(np.array, zip(*draw(60, size=24), strict=True))
    assert (images.shape, images.dtype) == ((60, 24, 24, 3), np.uint8)
    assert 0.3 < labels.mean() < 0.7
    brownness = images[..., 0].mean((1, 2)) - images[..., 2].mean((1, 2))
    assert np.corrcoef(brownness, labels)[0, 1] > 0.6


@pytest.mark.parametrize(("part", "other"), [("left", np.s_[256:]), ("right", np.s_[:256])])
def test_a_part_owes_nothing_to_the_other(part, other, monkeypatch):
    before = draw(10, size=16, part=part)
    slide = crops.data.immunohistochemistry().copy()
    slide[:, other] = 0
    monkeypatch.setattr(crops.data, "immunohistochemistry", lambda: slide)
    np.testing.assert_equal(draw(10, size=16, part=part), before)


def test_an_unknown_part_is_refused():
    with pytest.raises(ValueError, match="'left' or 'right'"):
        draw(1, part="top")


def test_only_its_own_module_is_in_the_key():
    assert make_request(random_crops, 1).recipe.modules == {"materialize.demo.crops"}


def test_a_second_run_generates_nothing(cache_root, monkeypatch):
    def run():
        line = ["demo", "-n", "8", "--epochs", "1", "--workers", "1"]
        result = CliRunner().invoke(main, line, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    first = run()
    assert "Generator:" in first and "Cache:" in first and "Epoch 1" in first
    assert [len(load(folder)) for folder in cache_root.iterdir()] == [8]
    monkeypatch.setattr(crops.data, "immunohistochemistry", None)
    assert "nothing is generated" in run()
