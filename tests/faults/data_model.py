"""Runs random series of every operation on one cache, and compares it with a plain loop.

    python -m tests.faults.data_model EXAMPLES SEED

After each step, a build in a copy of the folder must equal the loop, and each view and reader from
an earlier step must give its own samples or raise `StaleCacheError`. It runs in a process of its
own, without TensorFlow, so that it can fork for a kill.
"""

import contextlib
import functools
import itertools
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from materialize import (
    CacheNotFoundError,
    CorruptCacheError,
    SourceError,
    StaleCacheError,
    UsageError,
    build,
    derive,
    for_each,
    load,
    merge,
)
from materialize.building import drawing
from materialize.building.request import make_request
from materialize.maintenance.convert import convert
from materialize.maintenance.copy import copy
from materialize.maintenance.history import compact, delete_tag
from materialize.maintenance.sharing import share
from materialize.storage.packs import PACKS
from materialize.storage.places import open_store
from tests.faults.sweep import CRASHED, Fault, run_with
from tests.support.packs import shrink_packs

FORMATS = st.sampled_from(["tf", "hdf5"])
CODECS = st.dictionaries(st.sampled_from(["read", "id"]), st.sampled_from(["zlib", "zstd"]))
COUNTS = st.integers(0, 3)
# Starting workers takes most of the time.
WORKERS = st.sampled_from([1, 1, 1, 1, 1, 2])
N = st.none() | st.integers(1, 12)
UNREADABLE = 9
SHARED = ["scale.txt", "weights.txt"]


@functools.cache
def weights():
    return Path("weights.txt").read_text()


def samples_of(row):
    own = [Path(row["path"]).read_text(), Path(f"{row['id']}.note").read_text()]
    read = [int(text) for text in (*own, Path("scale.txt").read_text(), weights())]
    for number in range(row["count"]):
        yield {"id": row["id"], "label": row["label"], "number": number, "read": read}
    if UNREADABLE in read or str(row["id"]) == os.environ.get("FLAKY"):
        raise OSError("it cannot be read")


def plain(samples):
    return [(one["id"], one["label"], one["number"], list(one["read"])) for one in samples]


def plain_loop(table):
    """The samples, and the ids of the inputs that fail."""
    weights.cache_clear()
    samples, failed = [], []
    for row in table:
        try:
            samples += plain(list(samples_of(row)))
        except OSError:
            failed.append(row["id"])
    return samples, failed


def with_total(batch):
    return {**batch, "read": batch["read"] + batch["read"].sum(axis=1, keepdims=True)}


def bag_of(samples):
    yield sum(int(read.sum()) for read in samples)


def added_fields(samples):
    return [(one["place"], one["site"], plain([one["second"]])[0]) for one in samples]


class CacheAndFiles(RuleBasedStateMachine):
    steps = 0

    @initialize(shard_size=st.sampled_from([1, 150, 400, None]), format=FORMATS, n=N)
    def start(self, shard_size, format, n):
        self.root = Path(tempfile.mkdtemp())
        os.chdir(self.root)
        self.patch = pytest.MonkeyPatch()
        shrink_packs(self.patch.setattr, 200)
        os.environ["MATERIALIZE_CACHE_DIR"] = str(self.root / "staging")
        self.path, self.archive = self.root / "cache", self.root / "archive"
        self.options = {"shard_size": shard_size, "format": format}
        self.ids, self.edits, self.held, self.readers = itertools.count(), [], [], []
        self.tags, self.names, self.folds = {}, itertools.count(), []
        self.was_damaged = self.may_have_needless_skips = False
        for name in SHARED:
            Path(name).write_text("0")
        # The first row is never changed, so there is always a sample.
        self.table = [self.new_row(2) for _ in range(4)]
        self.update(n, 1)

    def teardown(self):
        if hasattr(self, "root"):
            self.patch.undo()
            os.chdir(self.root.parent)
            shutil.rmtree(self.root)

    def new_row(self, count):
        number = next(self.ids)
        row = {"id": number, "label": 0, "count": count, "path": f"image-{number}.txt"}
        for name in self.files_of(row):
            Path(name).write_text("0")
        return row

    def files_of(self, row):
        return [row["path"], f"{row['id']}.note"]

    def some_file(self, data):
        own = [name for row in self.table[1:] for name in self.files_of(row)]
        return Path(data.draw(st.sampled_from([*own, *own, *SHARED])))

    def source(self):
        return for_each(self.table, samples_of, id="id", files="path")

    def build(self, path, n, **options):
        usual = {"workers": 1, "on_stale": "rebuild", "progress": False}
        # A build that may skip runs in another process, so it is asked for only where needed.
        usual["skip_errors"] = 99 if plain_loop(self.table)[1] else 0
        usual["retry_skipped"] = self.may_have_needless_skips
        # As in a new process.
        weights.cache_clear()
        return build(self.source(), n, path, **usual | self.options | options)

    def checked_build(self, path, n, **options):
        cache = self.build(path, n, **options)
        samples, failed = plain_loop(self.table)
        assert plain(cache) == samples[:n]
        assert list(cache.input_ids()) == [sample[0] for sample in samples[:n]]
        assert n or [skip.id for skip in cache.skipped] == failed
        return cache

    def is_finished(self, path=None):
        return ((path or self.path) / "materialize.json").exists()

    @rule(data=st.data(), count=COUNTS)
    def add_input(self, data, count):
        self.table.insert(data.draw(st.integers(1, len(self.table))), self.new_row(count))

    @precondition(lambda self: len(self.table) > 1)
    @rule(data=st.data(), count=COUNTS, how=st.sampled_from(["remove", "change", "move"]))
    def edit_table(self, data, count, how):
        row = self.table.pop(data.draw(st.integers(1, len(self.table) - 1)))
        if how == "change":
            row = {**row, "label": row["label"] + 1, "count": count}
        if how != "remove":
            self.table.insert(data.draw(st.integers(1, len(self.table))), row)

    @rule(data=st.data(), content=st.sampled_from([1, 2, 3, UNREADABLE]))
    def edit_file(self, data, content):
        file = self.some_file(data)
        if content != UNREADABLE or file.name not in SHARED:
            self.edits.append((file, file.read_text()))
            file.write_text(str(content))

    @precondition(lambda self: self.edits)
    @rule()
    def undo(self):
        file, text = self.edits.pop()
        file.write_text(text)

    @rule(format=FORMATS, codecs=CODECS)
    def ask_for_other_storage(self, format, codecs):
        self.options |= {"format": format, "codecs": codecs}

    @rule(n=N, workers=WORKERS)
    def update(self, n, workers):
        cache = self.checked_build(self.path, n, workers=workers)
        for view in (cache, cache.asstr().select(slice(len(cache) // 2, None))):
            self.held.append((view, plain(view)))
        self.readers.append((iter(cache), plain(cache)))
        self.readers.append((iter(cache.loader(None, threads=0)), plain(cache)))
        self.may_have_needless_skips = False

    @rule(n=N, workers=WORKERS, at=st.integers(0, 120), mode=st.sampled_from(["death", "error"]))
    def update_with_a_fault(self, n, workers, at, mode):
        action = functools.partial(self.build, self.path, n, workers=workers)
        assert run_with(Fault(self.path, at, mode), action) != CRASHED

    @rule(n=N, workers=WORKERS, at=st.none() | st.integers(0, 80))
    def update_the_later_stages(self, n, workers, at):
        cache = self.checked_build(self.path, n)
        self.may_have_needless_skips = False
        options = {"on_stale": "rebuild", "progress": False}
        source, path = derive(cache, with_total, batch_size=2), self.root / "second"
        expected = [(*rest, [one + sum(read) for one in read]) for *rest, read in plain(cache)]
        if self.is_finished(path):
            # A stage that is behind must be refused, unless it still has the right samples.
            with contextlib.suppress(StaleCacheError, UsageError):
                self.label_and_fold(cache, load(path), expected)
        action = functools.partial(build, source, None, path, workers=workers, **options)
        if at is not None:
            assert run_with(Fault(path, at, "death"), action) != CRASHED
        second = action()
        assert plain(second) == expected
        self.label_and_fold(cache, second, expected)
        source = derive(second, bag_of, fields="read")
        bags = build(source, None, self.root / "third", workers=1, **options)
        by_input = itertools.groupby(expected, key=lambda sample: sample[0])
        totals = [(id, sum(sum(sample[-1]) for sample in own)) for id, own in by_input]
        assert list(zip(bags.input_ids(), bags, strict=True)) == totals

    def label_and_fold(self, cache, second, samples_of_second):
        sites = [{"id": row["id"], "site": 10 * row["id"]} for row in reversed(self.table)]
        labelled = cache.with_fields(second=second, place=list(range(len(cache))))
        labelled = labelled.join(sites, on="id")
        expected = [(place, 10 * one[0], one) for place, one in enumerate(samples_of_second)]
        assert added_fields(labelled) == expected
        if len(set(cache.input_ids())) < 2:
            return
        validated = []
        for train, validation in labelled.folds(2, by="site"):
            assert not set(train.input_ids()) & set(validation.input_ids())
            self.folds.append((validation, added_fields(validation)))
            validated += added_fields(validation)
        assert sorted(validated) == expected

    @rule(data=st.data(), n=N, skip_errors=st.sampled_from([0, 0, 99]))
    def update_while_an_input_fails(self, data, n, skip_errors):
        os.environ["FLAKY"] = str(data.draw(st.sampled_from(self.table))["id"])
        self.try_to_update(n, skip_errors)
        del os.environ["FLAKY"]

    @rule(data=st.data(), n=N, skip_errors=st.sampled_from([0, 0, 99]))
    def update_while_a_file_is_absent(self, data, n, skip_errors):
        file = self.some_file(data)
        away = file.rename("away")
        self.try_to_update(n, skip_errors)
        away.rename(file)

    def try_to_update(self, n, skip_errors):
        with contextlib.suppress(SourceError):
            self.build(self.path, n, skip_errors=skip_errors)
        # A retry may leave out again what was left out before.
        self.may_have_needless_skips |= bool(skip_errors)

    @rule(data=st.data(), how=st.sampled_from(["flip", "delete"]))
    def damage(self, data, how):
        shards = sorted(self.path.glob("shard-*"))
        chunks = sorted(self.path.glob("*/*.chunk"), key=lambda file: file.name[:-14])
        if not shards + chunks:
            return
        file = (shards + chunks)[data.draw(st.integers(0, 99)) % len(shards + chunks)]
        content, at = bytearray(file.read_bytes()), data.draw(st.integers(0, 9999))
        content[at % len(content)] ^= 1
        if how == "delete":
            file.unlink()
        else:
            file.write_bytes(content)
        self.was_damaged = True
        if self.is_finished():
            with contextlib.suppress(CorruptCacheError):
                load(self.path).verify()

    @rule(count=st.integers(1, 3), n=N)
    def build_in_parts_and_merge(self, count, n):
        parts = [self.root / f"part-{index}-of-{count}-{n}" for index in range(count)]
        for index, part in enumerate(parts):
            self.build(part, n, part=(index, count))
        merged = plain(merge(parts, self.path, overwrite=True))
        assert merged == plain_loop(self.table)[0][: n and len(merged)]

    @rule(n=N, part=st.sampled_from([None, None, (0, 2), (1, 2)]), keeps_its_folder=st.booleans())
    def a_colleague_builds_and_shares(self, n, part, keeps_its_folder):
        theirs, team = self.root / f"theirs-{part}", str(self.root / "team")
        cache = self.build(theirs, n, part=part, cache_from=team)
        url, _ = share(make_request(self.source(), n, theirs, part=part), team)
        assert part or plain(load(url))[: len(cache)] == plain(cache)
        self.options["cache_from"] = team
        if not keeps_its_folder:
            shutil.rmtree(theirs)

    @precondition(lambda self: self.is_finished())
    @rule()
    def copy_away(self):
        with self.unless_damaged():
            copy(self.path, self.archive, overwrite=True)
            assert load(self.archive).snapshot == load(self.path).snapshot

    @precondition(lambda self: self.is_finished(self.archive))
    @rule()
    def copy_back(self):
        copy(self.archive, self.path, overwrite=True)
        self.may_have_needless_skips |= bool(load(self.path).skipped)

    @rule(n=N, at=st.none() | st.integers(0, 120), limit=st.sampled_from([0, 60_000, 10**6]))
    def update_in_a_bucket_and_train_from_it(self, n, at, limit):
        """A folder that has one for packs is written as a bucket is."""
        bucket = self.root / "bucket"
        (bucket / PACKS).mkdir(parents=True, exist_ok=True)
        if at is not None:
            action = functools.partial(self.build, bucket, n)
            assert run_with(Fault(self.root, at, "death"), action) != CRASHED
        self.checked_build(bucket, n)
        # It may hold more than `n`.
        samples = plain(load(bucket))
        cache = load(bucket, local=self.root / "kept", local_limit=limit)
        assert sorted(plain(cache.loader(None, shuffle=True))) == sorted(samples)

    @precondition(lambda self: self.is_finished())
    @rule(format=FORMATS)
    def convert(self, format):
        with self.unless_damaged(), contextlib.suppress(UsageError):
            before = load(self.path).snapshot
            assert convert(self.path, self.path, format).snapshot == before

    @precondition(lambda self: self.is_finished())
    @rule(at=st.none() | st.integers(0, 20))
    def tag(self, at):
        name = f"week {next(self.names)}"
        with self.unless_damaged():
            cache = load(self.path)
            samples = plain(cache)
            if at is not None:
                action = functools.partial(cache.tag, name)
                assert run_with(Fault(self.path, at, "death"), action) != CRASHED
            cache.tag(name)
            self.tags[name] = samples

    @precondition(lambda self: self.tags and self.is_finished())
    @rule(data=st.data())
    def delete_a_tag(self, data):
        name = data.draw(st.sampled_from(sorted(self.tags)))
        delete_tag(open_store(self.path), name)
        del self.tags[name]

    @precondition(lambda self: self.is_finished())
    @rule(at=st.none() | st.integers(0, 120))
    def compact(self, at):
        action = functools.partial(compact, open_store(self.path))
        with self.unless_damaged(), contextlib.suppress(UsageError):
            before = load(self.path).snapshot
            if at is None:
                action()
            else:
                assert run_with(Fault(self.path, at, "death"), action) != CRASHED
            assert load(self.path).snapshot == before

    @invariant()
    def tags_give_their_own_samples(self):
        for name, samples in self.tags.items():
            with self.unless_damaged():
                assert plain(load(self.path, at=name)) == samples

    @rule()
    def delete_the_folder(self):
        shutil.rmtree(self.path, ignore_errors=True)
        self.tags = {}

    def unless_damaged(self):
        return contextlib.suppress(*[CorruptCacheError] * self.was_damaged)

    def unless_replaced(self):
        gone = [] if self.is_finished() else [CacheNotFoundError]
        return contextlib.suppress(StaleCacheError, *gone)

    @invariant()
    def a_build_equals_the_plain_loop(self):
        trial = self.root / "trial"
        if self.path.exists():
            shutil.copytree(self.path, trial)
        self.checked_build(trial, None).verify()
        shutil.rmtree(trial)
        CacheAndFiles.steps += 1

    @invariant()
    def old_views_give_their_own_samples(self):
        for view, samples in self.held[-6:]:
            with self.unless_replaced(), self.unless_damaged():
                assert plain(view) == samples

    @invariant()
    def old_folds_give_their_own_fields(self):
        for view, fields in self.folds[-4:]:
            with self.unless_replaced(), self.unless_damaged():
                assert added_fields(view) == fields

    @invariant()
    def old_readers_go_on_with_their_own_samples(self):
        readers, self.readers = self.readers, []
        for reader, samples in readers:
            with self.unless_replaced(), self.unless_damaged():
                assert plain(itertools.islice(reader, 1)) == samples[:1]
                self.readers.append((reader, samples[1:]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.fsync = lambda descriptor: None
    drawing._CHUNK_ROWS = 1
    run_state_machine_as_test(
        seed(sys.argv[2])(CacheAndFiles),
        settings=settings(
            max_examples=int(sys.argv[1]),
            stateful_step_count=16,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
            # Shrinking takes an hour, and the steps are few.
            phases=["generate"],
        ),
    )
    print(CacheAndFiles.steps)
