"""What a library's object keeps from its last use is no setting, and its real content still is."""

import nibabel
import numpy as np
import pytest

from materialize import build
from tests.keys.support import cell, key_of, reading, since

TOKENIZER = """
import tokenizers as T, transformers
model = T.models.BPE({'a': 0, 'b': 1, 'ab': 2, '[PAD]': 3}, [('a', 'b')])
"""
MONAI = "import monai, monai.transforms as M\n"
VECTORIZER = "from sklearn.feature_extraction.text import CountVectorizer\n"
# The set-up, a look at it, and a real change.
CASES = {
    "a MONAI loader": (
        MONAI + "V = M.Compose([M.LoadImaged('x'), M.Spacingd('x', 2.0)])",
        "V.transforms[0]({'x': 'scan.nii.gz'})",
        "V.transforms[0]._loader.readers[2].squeeze_non_spatial_dims = True",
    ),
    "a MONAI dataset": (
        MONAI + "V = monai.data.ImageDataset(['scan.nii.gz'])",
        "V[0]",
        "V.image_files.append('other.nii.gz')",
    ),
    "TorchIO": (
        "import torchio\nV = torchio.ScalarImage('scan.nii.gz')",
        "V.data",
        "V.set_data(V.data + 1)",
    ),
    "NiBabel": (
        "import nibabel\nV = nibabel.load('scan.nii.gz')",
        "V.get_fdata()",
        "V.get_fdata()[0] = 9",
    ),
    "tokenizers": (
        TOKENIZER + "V = T.Tokenizer(model)",
        "V.encode('ab')",
        "V.enable_truncation(1)",
    ),
    "transformers": (
        TOKENIZER + "V = transformers.PreTrainedTokenizerFast("
        "tokenizer_object=T.Tokenizer(model), pad_token='[PAD]', model_max_length=2)",
        "V('aaaa'); V('ab', truncation=True, max_length=4, padding='max_length')",
        "V.add_tokens(['c'])",
    ),
    "scikit-learn": (
        VECTORIZER + "V = CountVectorizer(vocabulary=['aa'], stop_words='english')",
        "V.transform(['aa'])",
        "V.vocabulary_ = {'bb': 0}",
    ),
    "networkx": (
        "import networkx\nV = networkx.path_graph(3)",
        "V.nodes, V.edges, V.degree, V.adj",
        "V.edges[0, 1]['weight'] = 2",
    ),
}


@pytest.fixture(autouse=True)
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nibabel.save(nibabel.Nifti1Image(np.ones((4, 4, 4), "f4"), np.eye(4)), "scan.nii.gz")


@pytest.mark.parametrize("name", CASES)
def test_a_look_is_no_change_and_content_counts(name):
    setup, look, change = CASES[name]
    text = reading(setup, split=True)
    new, changed = key_of(text), key_of(f"{text}{look}\n{change}")
    assert key_of(text + look) == new
    assert since(new, changed)
    assert "ignore=" not in changed.advice(new.ingredients, new.details)


TRAIN_THEN_VALIDATION = """
import monai, monai.transforms as M
from materialize import build
load = M.Compose([M.LoadImaged("x"), M.Lambdad("x", lambda x: x.numpy())])
for name, count in (("train", 2), ("validation", 1)):
    build(monai.data.Dataset([{"x": "scan.nii.gz"}] * count, load), None, name, workers=1)
"""


def test_two_builds_that_share_a_loader_are_hits_the_second_time():
    for _ in range(2):
        cell(TRAIN_THEN_VALIDATION)


def test_a_cache_that_release_0_2_keyed_by_a_last_use_is_a_hit():
    setup, look, _ = CASES["networkx"]
    now = key_of(reading(setup) + look)
    released = {**now.ingredients, "V (read by source)": "ab0ec8c99da58604f20cd203c9fac3da"}
    assert released != now.ingredients
    assert now.changes_since(released, {"metadata": "covered"}) == []


EPISODES = """
import gymnasium
from materialize import for_each
env = gymnasium.make(NAME)
def episode(seed):
    env.reset(seed=seed)
    env.action_space.seed(seed)
    yield env.step(env.action_space.sample())[1]
source = for_each([1, 2], episode)
"""


@pytest.mark.parametrize("name", ["'CartPole-v1'", "'FrozenLake-v1'"])
def test_an_environment_that_the_source_resets_counts_without_its_episode(name, path):
    text = EPISODES.replace("NAME", name)
    played = text + "env.reset(); env.step(env.action_space.sample()); env.spec; next(episode(5))"
    build(cell(text)["source"], None, path, workers=1)
    build(cell(played)["source"], None, path, workers=1)
    assert since(key_of(text), key_of(text.replace(name, f"{name}, max_episode_steps=3")))


@pytest.mark.parametrize("seeding", ["env.reset(seed=7)", "env.action_space.seed(7)"])
def test_a_seed_that_the_source_does_not_replace_counts(seeding):
    text = f"import gymnasium\nenv = gymnasium.make('CartPole-v1')\n{seeding}\n"
    text += "def source(): yield env.reset()[0], env.action_space.sample()"
    assert since(key_of(text), key_of(text.replace("7", "8")))
