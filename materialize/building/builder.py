"""Makes sure that a path holds what was asked for: makes a plan, and carries it out."""

import sys
import threading
from collections.abc import Callable

from materialize.building.checks.remaking import spot_checked
from materialize.building.origin import warn_of_removed_bytes, with_origin
from materialize.building.planning.plan import Hit, Refusal, Work, decide, needs_other_codecs
from materialize.building.planning.survey import Found, survey
from materialize.building.recoding import recode
from materialize.building.reports import (
    warn_if_record_is_full,
    warn_if_reused,
    warn_of_absent_files,
    warn_of_empty_inputs,
    warn_of_skips,
    warn_of_unseen_reads,
    warn_of_varying_shapes,
)
from materialize.building.request import Request
from materialize.building.run import Run
from materialize.building.shared import with_later_versions, with_time_checked
from materialize.building.shares import with_share
from materialize.building.stopping import check_stop
from materialize.errors import CorruptCacheError, MaterializeError, each_warning_once, warn
from materialize.storage.assembly import assembled, is_update, tidied
from materialize.storage.files import NotWritableError
from materialize.storage.folder import Folder, as_folder
from materialize.storage.manifest import Manifest, read_manifest
from materialize.storage.objects import OvertakenError
from materialize.storage.places import open_store
from materialize.storage.publish import begin, publish, put_manifest, tidy
from materialize.storage.records import ABSENT
from materialize.storage.staging import Staging, deliver, workspace
from materialize.storage.stores import Store
from materialize.storage.turns import turn


def examined(request: Request, store: Store) -> Found:
    """What the path holds, with every sign that it is stale."""
    return spot_checked(request, store, with_later_versions(request, store, survey(store, request)))


def plan_for(request: Request, store: Store) -> Hit | Work:
    """Raises a refusal. Takes no lock and writes nothing, so a read-only cache is a hit too."""
    plan = decide(request, examined(request, store))
    if isinstance(plan, Refusal):
        raise plan.error
    return plan


def ensure(request: Request, stop: threading.Event | None = None) -> Manifest:
    """Returns the manifest of a finished cache. Raises `Stopped` soon after `stop` is set."""
    store = open_store(request.url)
    return carry_out(request, store, plan_for(request, store), stop or threading.Event())


def carry_out(request: Request, store: Store, plan: Hit | Work, stop: threading.Event) -> Manifest:
    while isinstance(plan, Work):
        try:
            with workspace(store, _waiter(request, stop)) as folder:
                # Another process may have done the work while this one waited for the lock.
                plan = plan_for(request, store)
                if isinstance(plan, Work):
                    return _build_in(folder, request, store, plan, stop)
        except OvertakenError:
            # The samples stay staged, and go on top of the other writer's cache if it lacks them.
            plan = plan_for(request, store)
        except NotWritableError:
            # That process may be another user's, in a folder that this one can only read.
            plan = plan_for(request, store)
            if isinstance(plan, Work):
                raise
    tidy(store)
    if plan.as_written:
        _restate(store, plan.as_written, plan.cache)
    warn_if_reused(request, plan)
    warn_of_skips(request.url, plan.cache)
    return plan.cache


def _restate(store: Store, old: Manifest, new: Manifest) -> None:
    """Until the cache holds the hashes of newly listed files, it cannot notice a change to them."""
    assert old.inputs and new.inputs
    is_newly_listed = old.inputs.files != new.inputs.files
    if is_newly_listed and any(ABSENT in hashes for hashes in new.inputs.files):
        # This machine lacks the data. One that has it will do this.
        return
    folder = as_folder(store)
    try:
        with folder.locked() if folder else turn(store, lambda: None, waits=False):
            if read_manifest(store) == old:
                put_manifest(store, new)
    except (OSError, MaterializeError) as error:
        if is_newly_listed:
            warn(
                f"The cache at {store.url} was built without files=, and cannot be written now "
                f"({error}). A change to those files may go unnoticed until a call can write there."
            )


def _build_in(
    folder: Folder, request: Request, store: Store, work: Work, stop: threading.Event
) -> Manifest:
    if folder.url == store.url:
        cache = _made(request, folder, work, stop)
    else:
        staging = Staging(folder.path, store)
        cache = _staged(request, staging, work, stop)
        deliver(cache, staging, store)
    warn_if_record_is_full(cache)
    warn_of_absent_files(cache)
    warn_of_removed_bytes(store, work.finished, cache)
    warn_of_skips(request.url, cache)
    if cache.schema and not work.finished and not request.options.signature:
        warn_of_varying_shapes(cache.schema)
    return cache


def _staged(request: Request, staging: Staging, work: Work, stop: threading.Event) -> Manifest:
    """An earlier run may have left work there too, so the plan is made again."""
    if work.finished:
        staging.build_on(work.finished)
        if not is_update(work.draft):
            # It is checked, and may then be copied into a longer one.
            staging.fetch(work.finished.shards[-1:])
    try:
        return _made(request, staging, plan_for(request, staging), stop)
    except CorruptCacheError:
        if not work.finished or not staging.remote_files():
            raise
    # Rows that had to be read where they lie are damaged.
    staging.fetch_all()
    return _made(request, staging, plan_for(request, staging), stop)


def _made(request: Request, folder: Folder, plan: Hit | Work, stop: threading.Event) -> Manifest:
    if isinstance(plan, Work) and recode(request, folder, plan):
        plan = plan_for(request, folder)
    warn_if_reused(request, plan)
    return plan.cache if isinstance(plan, Hit) else _build(request, folder, plan, stop)


@each_warning_once()
def _build(request: Request, folder: Folder, work: Work, stop: threading.Event) -> Manifest:
    with request.running():
        work = with_share(request, work, stop)
        work = with_origin(request, work)
        begin(folder, work.draft, work.unfinished)
        with Run(request, folder, work, stop) as run:
            cache = run.make_samples()
            if is_update(work.draft) and not request.refresh:
                cache = tidied(cache, work.finished, folder)
    cache = with_time_checked(request, folder, work.finished, cache)
    publish(folder, cache, ends_build=not run.leaves_work())
    warn_of_empty_inputs(cache, folder, run.drawn_inputs if work.finished else None)
    warn_of_unseen_reads(request.scope, cache)
    if run.suspect:
        with request.running():
            run.suspect.warn_if_unseeded()
    if needs_other_codecs(request, cache):
        cache = assembled(cache, cache.shard_spans(folder), folder, request.recipe.codecs)
        publish(folder, cache)
    return cache


def _waiter(request: Request, stop: threading.Event) -> Callable[[], None]:
    """What to do, a few times a second, while another process holds the lock."""
    told = request.options.progress is False

    def while_waiting() -> None:
        nonlocal told
        check_stop(stop)
        if not told:
            print(f"Waiting for another process that is building {request.url}", file=sys.stderr)
            told = True

    return while_waiting
