"""What is asked for, what is on disk, and the plan that follows. No cache is read or written."""

import msgspec
import pytest

from materialize import CorruptCacheError, for_each, indexed
from materialize.building.planning.plan import Hit, Refusal, decide, first_draft
from materialize.building.planning.survey import Found, Stored
from materialize.building.planning.updates import Move
from materialize.building.request import make_request
from materialize.storage.block import Block
from materialize.storage.records import Skip
from materialize.storage.table import cursor_of

BROKEN = CorruptCacheError("unreadable")


def ask(n=10, inputs=None, **options):
    source = for_each(list(inputs), iter) if inputs else indexed(abs)
    return make_request(source, n, "nowhere", **options)


def stored(rows=10, request=None, changes=(), damaged=False, **fields):
    draft = first_draft(request or ask(), Found(), "tf")
    shards = (Block("tf", rows, 0, 0, cursor_of(rows), 0, "shard-0", 0, (), {}),) if rows else ()
    manifest = msgspec.structs.replace(draft, shards=shards, **fields)
    return Stored(manifest, changes, damaged, has_samples=rows > 0)


def other(rows=10):
    return stored(rows, ask(seed=1))


def cohort(inputs, **fields):
    count = len(inputs)
    return stored(count, ask(None, inputs), total=count, ended=True, **fields)


def in_words(plan):
    if isinstance(plan, Refusal):
        return f"refuse: {type(plan.error).__name__}"
    kept = [name for name in ("finished", "unfinished") if getattr(plan, name, None)]
    verb = "hit" if isinstance(plan, Hit) else f"keep {' and '.join(kept) or 'nothing'}"
    return verb + (", stale" if plan.reused_despite else "")


STALE = "refuse: StaleCacheError"
SKIPPED = {"skipped": (Skip(1, 1, "failed"),)}
TABLE = {
    "nothing there": (ask(), Found(), "keep nothing"),
    "enough": (ask(), Found(stored()), "hit"),
    "more than enough": (ask(3), Found(stored()), "hit"),
    "too few": (ask(11), Found(stored()), "keep finished"),
    "too few, but the source ended": (ask(11), Found(stored(ended=True)), "hit"),
    "all, of an unknown total": (ask(None, "ab"), Found(stored(1, ask(1, "ab"))), "keep finished"),
    "other format": (ask(format="hdf5"), Found(stored()), "keep finished"),
    "damaged": (ask(), Found(stored(damaged=True)), "keep finished"),
    "refresh": (ask(refresh=True), Found(stored()), "keep finished"),
    "a window": (ask(3), Found(stored(replaced=4)), STALE),
    "resume": (ask(), Found(None, stored(4)), "keep unfinished"),
    "resume an extension": (ask(20), Found(stored(), stored(14)), "keep finished and unfinished"),
    "a hit beside an extension": (ask(), Found(stored(), stored(14)), "hit"),
    "another source": (ask(), Found(other()), STALE),
    "another source, rebuilt": (ask(on_stale="rebuild"), Found(other()), "keep nothing"),
    "another source, reused": (ask(on_stale="reuse"), Found(other()), "hit, stale"),
    "reused and extended": (ask(11, on_stale="reuse"), Found(other()), "keep finished, stale"),
    "a rebuild resumed": (ask(on_stale="rebuild"), Found(other(), stored(4)), "keep unfinished"),
    "a rebuild wins": (ask(11, on_stale="reuse"), Found(other(), stored(4)), "keep unfinished"),
    "another's work": (ask(), Found(None, other(4)), STALE),
    "another's empty start": (ask(), Found(None, other(0)), "keep nothing"),
    "a data file changed": (ask(), Found(stored(changes=("labels.csv changed",))), STALE),
    "unreadable": (ask(), Found(BROKEN), "refuse: CorruptCacheError"),
    "unreadable, rebuilt": (ask(on_stale="rebuild"), Found(BROKEN, BROKEN), "keep nothing"),
    "a hit beside an unreadable draft": (ask(), Found(stored(), BROKEN), "hit"),
    "skips stand": (ask(), Found(stored(**SKIPPED)), "hit"),
    "skips retried": (ask(retry_skipped=True), Found(stored(**SKIPPED)), "keep finished"),
    "nothing to retry": (ask(retry_skipped=True), Found(stored()), "hit"),
    "the same part": (ask(part=(1, 2)), Found(stored(5, ask(part=(1, 2)))), "hit"),
    "another part": (ask(part=(0, 2)), Found(stored(5, ask(part=(1, 2)))), STALE),
    "a part for the whole": (ask(5), Found(stored(5, ask(5, part=(0, 2)))), STALE),
    "a part over the whole": (
        ask(part=(0, 2), on_stale="rebuild"),
        Found(stored()),
        "refuse: UsageError",
    ),
    "the same inputs": (ask(None, "abc"), Found(cohort("abc")), "hit"),
    "a new input": (ask(None, "abcd"), Found(cohort("abc")), "keep finished"),
    "reordered inputs": (ask(None, "cab"), Found(cohort("abc")), "keep finished"),
    "a removed input": (ask(None, "ac"), Found(cohort("abc")), STALE),
    "a removed input, rebuilt": (
        ask(None, "ac", on_stale="rebuild"),
        Found(cohort("abc")),
        "keep finished",
    ),
    "removed from an unfinished build": (
        ask(None, "ac"),
        Found(None, cohort("abc")),
        "keep unfinished",
    ),
    "a window cannot follow its inputs": (
        ask(2, "abcd", refresh=True),
        Found(cohort("abc")),
        STALE,
    ),
}


@pytest.mark.parametrize("case", TABLE)
def test_the_plan(case):
    request, found, expected = TABLE[case]
    assert in_words(decide(request, found)) == expected


def test_an_update_says_where_each_kept_input_goes():
    old = cohort("abcde")
    work = decide(ask(None, "dexab", on_stale="rebuild"), Found(old))
    assert work.kept[0].moves == (Move(0, 2, 3), Move(3, 5, 0))
    assert work.draft.ancestors == (old.manifest.lineage,) != (work.draft.lineage,)
    assert work.draft.last_update == ("input 'c' was removed", "input 'x' is new")


def test_a_rebuild_under_the_same_key_starts_a_new_lineage():
    old = stored(changes=("labels.csv changed",))
    draft = decide(ask(on_stale="rebuild"), Found(old)).draft
    assert (draft.key, draft.lineage != old.manifest.lineage) == (old.manifest.key, True)


def test_a_smaller_request_keeps_the_larger_target():
    assert decide(ask(5), Found(None, stored(4, ask(50)))).draft.target == 50
