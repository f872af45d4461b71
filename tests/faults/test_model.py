"""Runs random series of operations against a cache and against a plain list."""

import os
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from materialize import CacheNotFoundError, build, indexed, load
from materialize.building.stopping import Stopped
from materialize.maintenance.convert import convert
from materialize.maintenance.copy import copy
from materialize.schema.fields import DTYPES, numpy_dtype
from materialize.storage import transfer
from materialize.storage.manifest import read_manifest
from materialize.storage.places import open_store
from tests.support.helpers import plain
from tests.support.packs import new_mirror, shrink_packs

LENGTH = 12
FORMATS = st.sampled_from(["tf", "hdf5"])
CODECS = st.sampled_from(["none", "zlib", "zstd"])
FIELDS = st.tuples(
    st.sampled_from(sorted(DTYPES)),
    hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
    st.booleans(),
).map(lambda field: ["field", *field])
STRUCTURES = st.recursive(
    FIELDS,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(tuple)
        | st.dictionaries(st.text("a/. é%", max_size=2), inner, min_size=1, max_size=3)
    ),
    max_leaves=4,
)


def fill(structure, rng):
    if isinstance(structure, dict):
        return {key: fill(item, rng) for key, item in structure.items()}
    if isinstance(structure, tuple):
        return tuple(fill(item, rng) for item in structure)
    _, dtype, shape, varies = structure
    shape = (rng.integers(3), *shape[1:]) if varies and shape else shape
    size = int(np.prod(shape))
    if dtype == "string":
        return np.array([rng.bytes(rng.integers(4)) for _ in range(size)], object).reshape(shape)[
            ()
        ]
    if dtype == "bool":
        return rng.random(shape) < 0.5
    return np.frombuffer(rng.bytes(size * numpy_dtype(dtype).itemsize), numpy_dtype(dtype)).reshape(
        shape
    )


def look_up(i, samples):
    if i >= int(os.environ.get("STOP_AT", LENGTH)):
        raise Stopped
    return samples[i]


class CacheAndList(RuleBasedStateMachine):
    @initialize(structure=STRUCTURES, shard_size=st.integers(1, 300))
    def start(self, structure, shard_size):
        warnings.simplefilter("ignore")
        self.root = Path(tempfile.mkdtemp())
        self.path, self.shard_size, self.stored = self.root / "0", shard_size, 0
        self.samples = [fill(structure, np.random.default_rng(i)) for i in range(LENGTH)]

    def build(self, n, format=None):
        options = {"workers": 1, "shard_size": self.shard_size, "format": format, "progress": False}
        cache = build(indexed(look_up, LENGTH), n, self.path, args=(self.samples,), **options)
        assert len(load(self.path)) >= max(self.stored, min(n, LENGTH))
        self.stored = len(load(self.path))
        return cache

    @rule(n=st.integers(1, LENGTH + 2), format=st.none() | FORMATS)
    def build_or_extend(self, n, format):
        assert plain(list(self.build(n, format))) == plain(self.samples[:n])

    @precondition(lambda self: self.stored < LENGTH)
    @rule(data=st.data())
    def kill(self, data):
        os.environ["STOP_AT"] = str(data.draw(st.integers(self.stored, LENGTH - 1)))
        try:
            with pytest.raises(Stopped):
                self.build(LENGTH)
        finally:
            del os.environ["STOP_AT"]

    @precondition(lambda self: self.stored)
    @rule(format=FORMATS, data=st.data())
    def convert(self, format, data):
        names = read_manifest(open_store(self.path)).schema.tree.names()
        codecs = data.draw(st.dictionaries(st.sampled_from(names), CODECS))
        target = self.root / str(int(self.path.name) + 1)
        convert(self.path, target, format, codecs)
        self.path = target

    @precondition(lambda self: self.stored)
    @rule(pack_size=st.integers(2, 600))
    def upload_and_download(self, pack_size):
        bucket = new_mirror(Path(tempfile.mkdtemp(dir=self.root)))
        with pytest.MonkeyPatch.context() as patch:
            shrink_packs(patch.setattr, pack_size)
            patch.setattr(transfer, "_UNPACKED_BYTES", -1)
            copy(self.path, bucket)
        for cache in (load(bucket), load(bucket, local=f"{bucket}-copy")):
            assert plain(list(cache)) == plain(self.samples[: self.stored])

    @precondition(lambda self: self.stored and not hasattr(self, "served"))
    @rule()
    def read_in_the_graph(self):
        self.served = plain(list(load(self.path).dataset().as_numpy_iterator()))
        assert self.served == plain(self.samples[: self.stored])

    @invariant()
    def holds_what_the_list_holds(self):
        if self.stored:
            load(self.path).verify()
            assert plain(list(load(self.path))) == plain(self.samples[: self.stored])
        else:
            with pytest.raises(CacheNotFoundError):
                load(self.path)

    def teardown(self):
        if hasattr(self, "root"):
            shutil.rmtree(self.root)


TestCacheAndList = CacheAndList.TestCase
TestCacheAndList.settings = settings(
    max_examples=300 if os.environ.get("SOAK") else 20, stateful_step_count=8
)
