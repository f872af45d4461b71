"""Three stages with a pretrained ResNet-18, which `make test-ecosystem` fetches."""

import functools
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import skimage.data
import torch
import torchvision

from materialize import StaleCacheError, build, derive, for_each

PRETRAINED = Path(sys.prefix) / "resnet18" / "model.safetensors"
SLIDES = ["immunohistochemistry", "astronaut"]


def tiles_of(name):
    image = getattr(skimage.data, name)()
    for left in range(0, 320, 64):
        yield {"image": image[128:192, left : left + 64], "left": left}


@functools.cache
def encoder():
    model = torchvision.models.resnet18()
    model.load_state_dict(safetensors.torch.load_file("weights.safetensors"))
    model.fc = torch.nn.Identity()
    return model.eval()


def encode(images):
    with torch.inference_mode():
        return encoder()(torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1)


def bag_of(embeddings):
    yield embeddings.gather(slice(None))


def test_embeddings_equal_a_plain_loops_and_follow_the_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(PRETRAINED, "weights.safetensors")

    def bags(slides, workers=1, **options):
        encoder.cache_clear()
        tiles = build(for_each(slides, tiles_of), None, "tiles", workers=1)
        source = derive(tiles, encode, fields="image", batch_size=4)
        features = build(source, None, "features", workers=workers, **options)
        return np.stack(build(derive(features, bag_of), None, "bags", workers=1, **options)[:])

    def by_hand():
        encoder.cache_clear()
        images = [np.stack([tile["image"] for tile in tiles_of(name)]) for name in SLIDES]
        return np.stack([encode(one) for one in images])

    first = bags(SLIDES[:1])
    both = bags(SLIDES)
    assert both.shape == (2, 5, 512) and np.array_equal(both[:1], first)
    np.testing.assert_allclose(both, by_hand(), atol=1e-4)

    weights = safetensors.torch.load_file(PRETRAINED)
    weights["layer4.1.bn2.bias"] += 1
    safetensors.torch.save_file(weights, "weights.safetensors")
    with pytest.raises(StaleCacheError, match=r"weights\.safetensors"):
        bags(SLIDES)
    tuned = bags(SLIDES, workers=2, on_stale="rebuild")
    np.testing.assert_allclose(tuned, by_hand(), atol=1e-4)
    assert not np.allclose(tuned, both, atol=0.1)
