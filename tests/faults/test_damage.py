"""Any file may be damaged or forged. Reading gives an error that names it, or the right samples."""

import collections
import contextlib
import functools
import itertools
import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from materialize import (
    CorruptCacheError,
    MaterializeError,
    SourceError,
    StaleCacheError,
    UsageError,
    build,
    indexed,
    load,
    merge,
)
from materialize.storage import envelope, verify
from materialize.storage import journal as journals
from materialize.storage.envelope import FORMAT_VERSION
from materialize.storage.table import fingerprint
from tests.codecs.support import ZSTD
from tests.faults.forging import fields_in, forge, mutated
from tests.support import cohort
from tests.support.helpers import flip, plain

pytestmark = pytest.mark.filterwarnings("ignore::materialize.MaterializeWarning")


def sample(i):
    return np.random.rand(30), "x" * (i + 1), np.ones((i % 3, 2))


def make(path, n=8, source=sample, **options):
    return build(indexed(source), n, path, workers=1, shard_size=1000, **options)


def swap(file):
    """Exchanges a file for its twin in the other shard."""
    ending = "".join(file.suffixes)
    twins = [twin for twin in sorted(file.parent.glob(f"*{ending}")) if twin != file]
    file.write_bytes(twins[0].read_bytes() if twins else b"{}")


DAMAGE = {
    "flip": flip,
    "cut": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "empty": lambda file: file.write_bytes(b""),
    "delete": lambda file: file.unlink(),
    "swap": swap,
}


def updated_with_codecs(path, **options):
    """Its shards have moved since they were sealed, and an input has given no sample."""
    options.update(shard_size=300, codecs={"noise": "zlib", "slide": ZSTD})
    cohort.make(cohort.table("ab", width=10), path, **options)
    return cohort.make(cohort.table("x", 0) + cohort.table("ab", width=10), path, **options)


@pytest.mark.parametrize("make_cache", [make, updated_with_codecs])
def test_every_file_and_every_damage(path, format, make_cache, monkeypatch):
    whole = plain(list(make_cache(path, format=format)))
    dataset = load(path).dataset()
    for file, damage in itertools.product(sorted(path.iterdir()), DAMAGE.values()):
        saved = file.read_bytes()
        damage(file)
        if file.exists() and file.read_bytes() == saved:
            continue
        with pytest.raises(CorruptCacheError, match=file.name):
            load(path)
        with monkeypatch.context() as patch:
            # As in a large cache, where opening checks sizes only.
            patch.setattr(verify, "_SMALL_CACHE_BYTES", 0)
            try:
                assert plain(list(load(path))) == whole
            except CorruptCacheError as error:
                assert file.name in str(error)
        if file.name.startswith("shard-00001"):
            try:
                assert plain(list(dataset.as_numpy_iterator())) == whole
            except tf.errors.OpError as error:
                assert file.stem in str(error)
        file.write_bytes(saved)


def test_every_bit_of_the_manifest_counts(path):
    make(path, 2)
    file = path / "materialize.json"
    saved = file.read_bytes()
    for at in range(len(saved)):
        flip(file, at)
        with pytest.raises(CorruptCacheError, match=file.name):
            load(path)
        file.write_bytes(saved)
    file.write_bytes(saved.replace(b"\n", b"\r\n"))
    assert len(load(path)) == 2


def test_a_newer_format_says_upgrade(path):
    make(path, 2)
    forge(path / "materialize.json", ["quite different"], version=FORMAT_VERSION + 1)
    for call in (load, make, lambda p: make(p, on_stale="rebuild")):
        with pytest.raises(MaterializeError, match="upgrade"):
            call(path)


def fails_at_6(i):
    return 1 / 0 if i == 6 else sample(i)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    make(root / "finished")
    with pytest.raises(SourceError):
        make(root / "unfinished", source=fails_at_6)
    for ids in ("abcd", "xabcd"):
        cohort.make(cohort.table(ids), root / "cohort", shard_size=140)
    for index in range(2):
        options = {"part": (index, 2), "format": "hdf5", "codecs": {"noise": "zlib"}}
        with mock.patch.dict(os.environ, FAIL="b=raise"):
            cohort.make(cohort.table("abcd"), root / f"part{index}", skip_errors=1, **options)
    (root / "outside").write_text("mine")
    return root


@contextlib.contextmanager
def copy_of(originals, name):
    """Nothing outside the copy may change."""
    shutil.rmtree(originals / "copy", ignore_errors=True)
    yield shutil.copytree(originals / name, originals / "copy")
    names = sorted(p.name for p in originals.iterdir())
    assert names == ["cohort", "copy", "finished", "outside", "part0", "part1", "unfinished"]
    assert (originals / "outside").read_text() == "mine"


def builds_or_refuses(make_it, most, outcomes):
    """Only our own errors may come out, and a rebuild that is asked for gets past any of them."""
    try:
        assert len(list(make_it())) <= most
        outcomes["built"] += 1
    except MaterializeError as error:
        outcomes[type(error).__name__] += 1
        if isinstance(error, StaleCacheError) or "on_stale='rebuild'" in str(error):
            assert len(list(make_it(on_stale="rebuild"))) <= most
            outcomes["rebuilt"] += 1


@pytest.mark.parametrize(("name", "examples"), [("finished", 300), ("cohort", 150)])
@pytest.mark.slow
def test_a_forged_manifest(originals, name, examples):
    outcomes = collections.Counter()

    @settings(max_examples=examples)
    @given(data=st.data())
    def forged(data):
        with copy_of(originals, name) as path:
            file = path / "materialize.json"
            forge(file, mutated(data, fields_in(file)))
            with contextlib.suppress(MaterializeError):
                cache = load(path)
                assert len(list(cache)) == len(cache) <= 15
                assert repr(cache)
                assert len(cache.input_ids()) == len(cache)
            if name == "cohort":
                update = functools.partial(cohort.make, cohort.table("xaybcd"), path)
                builds_or_refuses(update, 18, outcomes)
            else:
                builds_or_refuses(functools.partial(make, path, 9), 9, outcomes)

    forged()
    assert min(outcomes["built"], outcomes["rebuilt"]) > examples / 30, outcomes


def test_a_forged_part(originals, tmp_path):
    """It is in the other format, and has a codec and a skipped input."""
    outcomes = collections.Counter()

    @settings(max_examples=2000 if os.environ.get("SOAK") else 120)
    @given(data=st.data())
    def forged(data):
        with copy_of(originals, "part0") as part:
            file = part / "materialize.json"
            forge(file, mutated(data, fields_in(file)))
            shutil.rmtree(tmp_path / "merged", ignore_errors=True)
            try:
                merge([part, originals / "part1"], tmp_path / "merged")
            except MaterializeError:
                outcomes["refused"] += 1
                assert not (tmp_path / "merged" / "materialize.json").exists()
                return
            outcomes["merged"] += 1
            # Whatever a merge publishes must open.
            cache = load(tmp_path / "merged")
            with contextlib.suppress(CorruptCacheError):
                assert len(list(cache)) == len(cache.input_ids()) <= 9

    forged()
    assert min(outcomes["refused"], outcomes["merged"]) > 8, outcomes


def test_a_part_that_reaches_into_the_next_replaces_nothing(originals, path):
    kept = list(merge([originals / "part0", originals / "part1"], path))
    manifest = (path / "materialize.json").read_bytes()
    with copy_of(originals, "part0") as part:
        fields = fields_in(part / "materialize.json")
        fields["shards"][0]["stop"] = 2**31
        forge(part / "materialize.json", fields)
        with pytest.raises(CorruptCacheError, match="parts do not fit together"):
            merge([part, originals / "part1"], path, overwrite=True)
    assert (path / "materialize.json").read_bytes() == manifest
    assert len(list(load(path))) == len(kept) > 0


def test_a_manifest_past_its_limit_is_neither_read_nor_written(path, monkeypatch):
    make(path, 2)
    size = (path / "materialize.json").stat().st_size
    monkeypatch.setattr(envelope, "MAX_MANIFEST_BYTES", size)
    with pytest.raises(UsageError, match="manifest would pass its limit"):
        make(path, 9)
    assert len(load(path)) == 2
    monkeypatch.setattr(envelope, "MAX_MANIFEST_BYTES", size - 1)
    with pytest.raises(CorruptCacheError, match="larger than"):
        load(path)


@pytest.mark.slow
def test_a_forged_journal(originals):
    outcomes = collections.Counter()

    @settings(max_examples=250)
    @given(data=st.data())
    def forged(data):
        with copy_of(originals, "unfinished") as path:
            files = sorted([*path.glob("*/*.chunk"), *path.glob("*/draft.json")])
            file = data.draw(st.sampled_from(files))
            if file.suffix == ".json":
                forge(file, mutated(data, fields_in(file)))
            else:
                forge_chunk(file, data)
            with pytest.raises(MaterializeError):
                load(path)
            builds_or_refuses(functools.partial(make, path, 6, fails_at_6), 6, outcomes)

    forged()
    assert min(outcomes["built"], outcomes["rebuilt"]) > 8, outcomes


def forge_chunk(file, data):
    content, footer = file.read_bytes(), journals._FOOTER
    length, _ = footer.unpack(content[-footer.size :])
    body, header = content[: -footer.size - length], content[-footer.size - length : -footer.size]
    header = json.dumps(mutated(data, json.loads(header))).encode()
    file.write_bytes(body + header + footer.pack(len(header), fingerprint(header)))


def test_a_damaged_record_of_a_skip_leaves_out_no_other_input(path, monkeypatch):
    monkeypatch.setenv("FAIL", "b=raise c=raise")
    with pytest.raises(SourceError):
        cohort.make(cohort.table("abcd"), path, skip_errors=1)
    (file,) = (file for file in path.glob("*/*.chunk") if b'"item":1' in file.read_bytes())
    file.write_bytes(file.read_bytes().replace(b'"item":1', b'"item":3'))
    monkeypatch.setenv("FAIL", "b=raise")
    cache = cohort.make(cohort.table("abcd"), path, skip_errors=1)
    assert cohort.slides_in(cache) == "aaacccddd"
    assert [skip.id for skip in cache.skipped] == ["b"]


def test_a_journal_that_links_elsewhere_is_not_followed(tmp_path, path):
    make(path, 2)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "thesis").touch()
    (path / "materialize.journal").symlink_to(tmp_path / "mine")
    with pytest.raises(CorruptCacheError, match="link"):
        make(path, 3)
    make(path, 2)
    assert (tmp_path / "mine" / "thesis").exists()
