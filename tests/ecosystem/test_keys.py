"""Values of other libraries in a source's key: a hit unless they change, and then named."""

import json
import os
from typing import NamedTuple

import pytest

from materialize import StaleCacheError, build
from tests.keys.support import cell, changes, key, key_of, reading, since
from tests.support.helpers import ROOT, run_python


class Case(NamedTuple):
    setup: str
    # An edit of the set-up, and what the stale error must then say.
    edit: tuple[str, str] | None = None
    named: str = "changed"
    # What a user does to look at one sample.
    use: str = ""


IMAGE = "np.arange(192, dtype='u1').reshape(8, 8, 3)"
TORCH = "import torch\n"
OMEGA = "import os\nfrom omegaconf import OmegaConf\n"
CASES = {
    "albumentations": Case(
        "import albumentations as A\n"
        "V = A.Compose([A.HorizontalFlip(), A.Blur(p=0.25), A.OneOf([A.ColorJitter()], p=1)])",
        ("0.25", "0.75"),
        "V.transforms[1].p went from 0.25 to 0.75",
        f"V(image={IMAGE})",
    ),
    "albumentations, seeded, with boxes": Case(
        "import albumentations as A\n"
        "boxes = A.BboxParams('yolo', label_fields=['labels'])\n"
        "V = A.Compose([A.HorizontalFlip(p=1)], boxes, seed=3)",
        ("seed=3", "seed=4"),
        "V.seed",
        f"V(image={IMAGE}, bboxes=[[0.5, 0.5, 0.2, 0.2]], labels=['tumour'])",
    ),
    "a tensor": Case(TORCH + "V = torch.arange(4.0)[::2] + 7", ("7", "8")),
    "a tensor's dtype": Case(TORCH + "V = torch.zeros(2).bfloat16()", ("bfloat16", "half")),
    "a sparse tensor": Case(TORCH + "V = (torch.eye(3) * 7).to_sparse()", ("7", "8")),
    "torchvision": Case(
        TORCH + "from torchvision.transforms import v2\n"
        "V = v2.Compose([v2.RandomResizedCrop(4), v2.RandomGrayscale(0.25)])",
        ("0.25", "0.75"),
        "V.transforms[1].p",
        "V(torch.ones(3, 8, 8))",
    ),
    "kornia": Case(
        TORCH + "import kornia.augmentation as K\n"
        "V = K.AugmentationSequential(K.RandomHorizontalFlip(p=0.25), K.RandomAffine(9, p=1))",
        ("0.25", "0.75"),
        ".p went from 0.25 to 0.75",
        "V(torch.ones(1, 3, 8, 8))",
    ),
    "MONAI": Case(
        TORCH + "import monai.transforms as M\n"
        "V = M.Compose([M.RandFlipd('x', 0.25), M.RandRotated('x', 0.3, prob=1),"
        " M.RandShiftIntensityd('x', 0.1, prob=1), M.RandAxisFlipd('x', 1)])",
        ("0.25", "0.75"),
        "V.transforms[0].prob",
        "V({'x': torch.rand(1, 8, 8)})",
    ),
    "a MetaTensor's affine": Case(
        TORCH + "from monai.data import MetaTensor\n"
        "V = MetaTensor(torch.ones(1, 2, 2), affine=torch.eye(4) * 7)",
        ("7", "8"),
    ),
    "datasets": Case(
        "import datasets\nV = datasets.Dataset.from_dict({'a': [7]})", ("7", "8"), use="V[0]"
    ),
    "datasets, streaming": Case(
        "import datasets\nV = datasets.Dataset.from_dict({'a': [7]}).to_iterable_dataset()",
        ("7", "8"),
        use="list(V)",
    ),
    "grain": Case(
        "import grain\nV = grain.MapDataset.range(9)"
        ".seed(7).random_map(lambda i, rng: rng.random())",
        ("7", "8"),
        use="V[0]",
    ),
    "polars": Case("import polars as pl\nV = pl.Series([1], dtype=pl.Int32)", ("32", "64")),
    "pyarrow": Case(
        "import pyarrow as pa\nV = pa.table({'a': [1, None]}, metadata={'unit': 'mm'})",
        ("mm", "cm"),
    ),
    "xarray": Case(
        "import xarray as xr\nV = xr.DataArray([1], attrs={'unit': 'mm'})", ("mm", "cm"), "unit"
    ),
    "scipy.sparse": Case(
        "from scipy import sparse\nV = sparse.csr_matrix(np.eye(3) * 7)",
        ("7", "8"),
        "V.data",
        "V.max()",
    ),
    "scikit-learn": Case(
        "from sklearn.preprocessing import StandardScaler\nV = StandardScaler().fit([[1], [7]])",
        ("7", "8"),
        "V.mean_",
    ),
    "OmegaConf": Case(
        OMEGA + "V = OmegaConf.create({'data': {'size': 7}})", ("7", "8"), "V['data']['size']"
    ),
    "a part of an OmegaConf": Case(
        OMEGA + "V = OmegaConf.create({'lr': os.getpid(), 'n': 7, 'data': {'size': '${n}'}}).data",
        ("7", "8"),
        "V.size went from 7 to 8",
    ),
    "ml_collections": Case(
        "from ml_collections import ConfigDict\nV = ConfigDict({'data': {'size': 7}})",
        ("7", "8"),
        "V['data']['size'] went from 7 to 8",
    ),
    "jax.jit of a partial": Case(
        "import functools, jax\nV = jax.jit(functools.partial(lambda x, k: x * k, k=7))",
        ("7", "8"),
        use="V(1)",
    ),
    "jax.vmap of a method": Case(
        "import jax\nclass Model:\n def apply(self, x): return x * 7\nV = jax.vmap(Model().apply)",
        ("7", "8"),
    ),
    "toolz.compose": Case("import toolz\nV = toolz.compose_left(abs, lambda x: x * 7)", ("7", "8")),
    "toolz.curry": Case("import toolz\nV = toolz.curry(lambda k, x: x * k)(7)", ("7", "8")),
    "loguru": Case("from loguru import logger as V", use="V.info('looked')"),
    "structlog": Case(
        "import os, structlog\nV = structlog.get_logger().bind(pid=os.getpid())",
        use="V.info('looked')",
    ),
}


def digests():
    return {
        f"{name} {split}": key_of(reading(case.setup, split)).digest
        for name, case in CASES.items()
        for split in (False, True)
    }


def test_keys_are_the_same_in_a_new_process_with_another_hash_seed():
    code = f"import json, {__name__} as tests; print(json.dumps(tests.digests()))"
    output = run_python("-c", code, env={**os.environ, "PYTHONHASHSEED": "7"}, cwd=ROOT)
    assert json.loads(output.splitlines()[-1]) == digests()


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_look_is_no_change_and_an_edit_is_named(name, split):
    case = CASES[name]
    text = reading(case.setup, split)
    assert key_of(text + case.use) == key_of(text)
    if case.edit:
        assert case.named in changes(text, *case.edit)


def test_a_chosen_seed_of_monai_counts_for_an_ordered_source():
    setup = "import monai.transforms as M\nV = M.Compose([M.RandFlip()]).set_random_state(7)"
    assert changes(reading(setup), "7", "8")


LIBRARY_SOURCES = {
    "MONAI": """
        import monai, torch
        flip = monai.transforms.Compose([monai.transforms.RandFlip(0.25)])
        source = monai.data.Dataset([torch.eye(2)[None] + i for i in range(2)], flip)
    """,
    "TorchIO": """
        import torch, torchio as tio
        from materialize import indexed
        scans = [tio.Subject(ct=tio.ScalarImage(tensor=x)) for x in torch.ones(2, 1, 2, 2, 2)]
        subjects = tio.SubjectsDataset(scans, tio.RandomFlip(p=0.25))
        source = indexed(lambda i: subjects[i].ct.numpy(), 2)
    """,
}


@pytest.mark.filterwarnings("ignore:.* is a MetaTensor")
@pytest.mark.parametrize("library", LIBRARY_SOURCES)
def test_a_librarys_dataset_builds_and_hits(library, path):
    text = LIBRARY_SOURCES[library]
    for _ in range(2):
        assert len(build(cell(text)["source"], 2, path, workers=1)) == 2
    assert not [name for name in key_of(text).ingredients if name.startswith("code of __")]
    with pytest.raises(StaleCacheError, match=r"from 0\.25 to 0\.75"):
        build(cell(text.replace("0.25", "0.75"))["source"], 2, path, workers=1)


@pytest.mark.parametrize(
    "make", ["from omegaconf.omegaconf import DictConfig", "from ml_collections import ConfigDict"]
)
def test_a_setting_of_a_whole_config_can_be_ignored(make):
    text = f"{make} as C\nargs = (C({{'lr': 7, 'size': 1}}),)\ndef source(cfg): yield cfg.size"
    old, retuned = key_of(text), text.replace("7", "8")
    assert "ignore=['cfg.lr']" in key_of(retuned).advice(old.ingredients, old.details)
    assert since(old, key_of(retuned, ignore=["cfg.lr"])) == []
    assert changes(text, "1}", "2}", ignore=["cfg.lr"])


def test_a_part_of_a_hydra_config_is_a_hit_whatever_the_rest_holds(tmp_path):
    import hydra

    (tmp_path / "run.yaml").write_text("lr: 0.1\ndata:\n  size: 8\n  root: ???\n")

    def key_with(*overrides):
        with hydra.initialize_config_dir(str(tmp_path), version_base=None):
            config = hydra.compose("run", list(overrides))
        return key(cell("def source(data): yield data.size")["source"], args=(config.data,))

    assert key_with("lr=0.2") == key_with() != key_with("data.size=9")


HYDRA_MAIN = """
import hydra, materialize

@hydra.main(config_path=".", config_name="run", version_base=None)
def main(cfg):
    source = materialize.indexed(lambda i: i * cfg.size)
    print(materialize.build(source, 2, __file__ + ".cache", workers=1)[1])

main()
"""


def test_a_whole_hydra_config_is_a_hit_at_another_time(tmp_path):
    (tmp_path / "main.py").write_text(HYDRA_MAIN)
    (tmp_path / "run.yaml").write_text("size: 8\n")

    def run(*overrides):
        folder = f"hydra.run.dir='{tmp_path}/${{now:%S-%f}}'"
        return run_python(tmp_path / "main.py", folder, *overrides)

    assert run() == run() == "8\n"
    with pytest.raises(AssertionError, match=r"cfg\['size'\] differs"):
        run("size=9")


GIN = """
import gin
gin.clear_config()
with gin.config.interactive_mode():
    @gin.configurable
    def scale(factor=1): return factor
    @gin.configurable
    def train(lr=1): pass
    @gin.configurable
    class Reader:
        def __init__(self, size=1, then=None): self.size = size
    @gin.configurable
    def blur(sigma=1): return sigma + 0
gin.parse_config(["scale.factor = 11", "train.lr = 22", "SIZE = 33", "Reader.size = %SIZE"])
gin.parse_config(["Reader.then = @blur", "blur.sigma = 44", "UNUSED = 55"])
def source():
    yield scale(), Reader().size
"""


@pytest.mark.parametrize(
    ("old", "named"),
    [
        ("11", "the gin binding scale.factor changed from 11 to 99"),
        ("33", "Reader.size"),
        ("44", "blur.sigma"),
        ("+ 0", "code of blur"),
        ("22", None),
        ("55", None),
    ],
)
def test_the_gin_bindings_that_a_source_reaches_count(old, named):
    said = changes(GIN, old, "+ 9" if old == "+ 0" else "99")
    assert named in said if named else said == ""
