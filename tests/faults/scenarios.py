"""Each kind of write that the sweep breaks: what is there before, and what is then done."""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np

from materialize import CacheNotFoundError, SourceError, build, for_each, indexed, load, merge
from materialize.building.assembly import merger
from materialize.building.builder import ensure
from materialize.building.request import make_request
from materialize.building.stopping import Stopped
from materialize.maintenance.convert import convert
from materialize.maintenance.copy import copy
from materialize.maintenance.history import compact, delete_tag
from materialize.maintenance.sharing import share
from materialize.storage.places import open_store
from tests.support.cohort import crops_of, table
from tests.support.cohort import make as make_cohort
from tests.support.helpers import flip
from tests.support.packs import new_mirror

WINDOW = 2


class Scenario(NamedTuple):
    prepare: Callable
    action: Callable
    # Whether shards come before any manifest or journal, which `load` takes for damage.
    has_no_journal: bool = False
    # Which stored shards an update can keep depends on where it was cut short.
    is_update: bool = False


def sample(i):
    if str(i) == os.environ.get("FAIL_AT"):
        raise ValueError("on purpose")
    if i >= int(os.environ.get("STOP_AT", 99)):
        raise Stopped
    return np.random.rand(20), "x" * i, i


def make(path, n, **options):
    build(indexed(sample), n, path, workers=1, shard_size=500, progress=False, **options)


def cohort(path, ids, failing="", **options):
    options = {"shard_size": 200, "on_stale": "rebuild", **options}
    with mock.patch.dict(os.environ, FAIL=" ".join(f"{name}=raise" for name in failing)):
        make_cohort(table(ids), path, **options)


def nothing(path):
    pass


def half_built(path, **options):
    with mock.patch.dict(os.environ, FAIL_AT="5"), contextlib.suppress(SourceError):
        make(path, 8, **options)


def damaged(path, **options):
    make(path, 8, **options)
    flip(next(path.glob("shard-00001*.rows")))


def refresh(path, **options):
    options = {"workers": 1, "refresh": True, "progress": False, **options}
    with mock.patch.dict(os.environ, STOP_AT="4"), contextlib.suppress(Stopped):
        ensure(make_request(indexed(sample), WINDOW, path, **options))


def half_updated(path, **options):
    cohort(path, "abc", **options)
    with contextlib.suppress(SourceError):
        cohort(path, "xyzabc", failing="z")


def with_tags(path, **options):
    """One tag is on an earlier snapshot, and one on the present one, which has unused rows."""
    cohort(path, "abc", **options)
    load(path).tag("first")
    cohort(path, "xac")
    load(path).tag("second")


def untag(path):
    with contextlib.suppress(CacheNotFoundError):
        delete_tag(open_store(path), "first")
    # It may have been cut short once the tag was gone.
    compact(open_store(path))


def share_as(origin, ids, path):
    request = make_request(for_each(table(ids), crops_of, id="id"), None, origin)
    with mock.patch("materialize.maintenance.sharing._name_of", return_value=path.name):
        share(request, str(path.parent))


def in_parts(folder, **options):
    for index in range(2):
        make_cohort(table("abcd"), folder / str(index), 10, part=(index, 2), **options)


def slowly(path, **options):
    """Each sample is a chunk of its own, and they are merged at every chance."""
    with (
        mock.patch("materialize.building.drawing._CHUNK_ROWS", 1),
        mock.patch.multiple(merger, MERGE_SECONDS=0, _TIERS=(2, 4)),
    ):
        build(indexed(sample), 8, path, workers=1, progress=False, **options)


def scenarios(format, origin):
    """`origin` is a place for a second cache, which is only read."""
    own, other = {"format": format}, {"format": "tf" if format == "hdf5" else "hdf5"}
    exact = {"0": "zlib"}

    def before_upload(path):
        make(origin, 8, **own)
        new_mirror(path)

    def before_upload_of_update(path):
        cohort(origin, "abcde", **own)
        copy(origin, new_mirror(path))
        cohort(origin, "aexcd")

    def before_mending(path):
        before_upload(path)
        copy(origin, path)
        flip(min(path.glob("*/shard-*")))

    def outdated_local_copy(path):
        make(new_mirror(origin), 5, seed=1, **own)
        load(origin, local=path)
        make(origin, 8, on_stale="rebuild")

    def before_sharing(path):
        cohort(path, "abcde", shard_size=None, **own)
        cohort(origin, "abxde", shard_size=None, **own)

    def before_merge_into_bucket(path):
        in_parts(origin, **own)
        new_mirror(path)

    return {
        "build": Scenario(nothing, lambda p: make(p, 8, **own)),
        "resume": Scenario(lambda p: half_built(p, **own), lambda p: make(p, 8)),
        "extend": Scenario(lambda p: make(p, 4, **own), lambda p: make(p, 8)),
        "rebuild": Scenario(
            lambda p: make(p, 5, seed=1, **own), lambda p: make(p, 8, on_stale="rebuild")
        ),
        "repair": Scenario(lambda p: damaged(p, **own), lambda p: make(p, 8)),
        "refresh": Scenario(nothing, lambda p: refresh(p, **own)),
        "slow": Scenario(nothing, lambda p: slowly(p, **own)),
        "reformat": Scenario(lambda p: make(p, 8, **other), lambda p: make(p, 8, **own)),
        "recode": Scenario(lambda p: make(p, 4, **own), lambda p: make(p, 8, codecs=exact)),
        "recode-unfinished": Scenario(
            lambda p: half_built(p, **own), lambda p: make(p, 8, codecs=exact)
        ),
        "convert": Scenario(
            lambda p: make(origin, 8, **other),
            lambda p: convert(origin, p, format),
            has_no_journal=True,
        ),
        "convert-lossy": Scenario(
            lambda p: make(p, 8, **own), lambda p: convert(p, p, codecs={"0": "float16"})
        ),
        "update": Scenario(
            lambda p: cohort(p, "abcde", **own), lambda p: cohort(p, "aexcd"), is_update=True
        ),
        "update-again": Scenario(
            lambda p: half_updated(p, **own), lambda p: cohort(p, "yxab"), is_update=True
        ),
        "skip": Scenario(nothing, lambda p: cohort(p, "abcd", "b", skip_errors=1, **own)),
        "retry": Scenario(
            lambda p: cohort(p, "abcd", "b", skip_errors=1, **own),
            lambda p: cohort(p, "abcd", retry_skipped=True),
            is_update=True,
        ),
        "part": Scenario(nothing, lambda p: make(p, 12, part=(1, 2), **own)),
        "merge": Scenario(
            lambda p: in_parts(origin, **own),
            lambda p: merge(origin.iterdir(), p),
            has_no_journal=True,
        ),
        "copy": Scenario(
            lambda p: make(origin, 8, **own), lambda p: copy(origin, p), has_no_journal=True
        ),
        "upload": Scenario(before_upload, lambda p: copy(origin, p), has_no_journal=True),
        "upload-update": Scenario(before_upload_of_update, lambda p: copy(origin, p)),
        "mend": Scenario(before_mending, lambda p: copy(origin, p)),
        "update-bucket": Scenario(
            lambda p: cohort(new_mirror(p), "abc", **own),
            lambda p: cohort(p, "axc"),
            is_update=True,
        ),
        "merge-into-bucket": Scenario(
            before_merge_into_bucket, lambda p: merge(origin.iterdir(), p), has_no_journal=True
        ),
        "tag": Scenario(lambda p: cohort(p, "ab", **own), lambda p: load(p).tag("first")),
        "untag": Scenario(lambda p: with_tags(p, **own), untag),
        "compact": Scenario(lambda p: with_tags(p, **own), lambda p: compact(open_store(p))),
        "compact-bucket": Scenario(
            lambda p: with_tags(new_mirror(p), **own), lambda p: compact(open_store(p))
        ),
        "update-tagged": Scenario(
            lambda p: with_tags(p, **own), lambda p: cohort(p, "cy"), is_update=True
        ),
        "rebuild-tagged": Scenario(
            lambda p: with_tags(p, **own), lambda p: make(p, 4, on_stale="rebuild")
        ),
        "copy-tagged": Scenario(
            lambda p: with_tags(origin, **own), lambda p: copy(origin, p), has_no_journal=True
        ),
        "fetch": Scenario(
            lambda p: cohort(origin, "abcde", **own),
            lambda p: cohort(p, "xbcda", cache_from=origin),
            is_update=True,
        ),
        "share": Scenario(before_sharing, lambda p: share_as(origin, "abxde", p), is_update=True),
        "local-copy": Scenario(outdated_local_copy, lambda p: load(origin, local=p)),
    }
