"""The commands that take a source: `warm` and `key`."""

import contextlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import click
from humanfriendly import format_size

from materialize.building.builder import carry_out, examined, plan_for
from materialize.building.options import place_of
from materialize.building.planning.plan import (
    Hit,
    changes_of,
    decide,
    has_enough,
    needs_other_codecs,
)
from materialize.building.planning.survey import Found, Stored, describe, survey
from materialize.building.planning.updates import compare
from materialize.building.reports import warn_if_reused, warn_if_short, warn_of_skips
from materialize.building.request import Request
from materialize.building.stopping import Stopped, check_stop, stoppable
from materialize.cache import finished_manifest, mark_used
from materialize.cli.jobs import Job, build_parameters, jobs_of
from materialize.cli.terminal import Exit, duration, note, report
from materialize.errors import CacheNotFoundError, CorruptCacheError, MaterializeError, UsageError
from materialize.keys.code import short_hash
from materialize.maintenance.sharing import share
from materialize.storage.places import open_store
from materialize.storage.stores import Store
from materialize.text import counted


@click.command(short_help="Build, resume, extend or repair caches.")
@build_parameters
@click.option(
    "--check",
    is_flag=True,
    help="Build nothing, and exit with 3 if there is work to do. Only `verify` reads every byte.",
)
@click.option("--refresh", is_flag=True, help="Keep renewing a window of N samples until stopped.")
@click.option(
    "--time-limit",
    metavar="TIME",
    help="Stop after this long, in seconds or as 50m, and exit with 4. The next run goes on.",
)
@click.option(
    "--cache-to",
    metavar="FOLDER_OR_URL",
    help="Then put each cache where --cache-from finds it. Only what is lacking there is sent.",
)
def warm(
    check: bool, refresh: bool, time_limit: str | None, cache_to: str | None, **parameters: Any
) -> None:
    """Make sure that the first N samples of SOURCE are on disk. On a hit the source does not run.

    SOURCE is package.module:name or file.py:name. Without one, this warms the named caches of the
    config file, or all of them. Flags override the file.

    \b
      materialize warm data.py:crops -n 10000 --path cache/crops --independent
      materialize warm --time-limit 50m
    """
    seconds = None if time_limit is None else duration("--time-limit", time_limit)
    if seconds == 0:
        raise UsageError("--time-limit must be more than 0. Leave it out for no limit.")
    jobs = jobs_of(**parameters)
    if refresh and (check or len(jobs) > 1):
        raise UsageError("--refresh runs until stopped, so it takes one cache, and no --check.")
    if cache_to is not None and (check or refresh):
        raise UsageError("--cache-to shares a finished build. Leave out --check or --refresh.")
    place = None if cache_to is None else place_of("--cache-to", cache_to)
    if place:
        # A missing driver should not wait behind hours of building.
        open_store(place, for_copy=True)
    statuses: list[int] = []
    try:
        with stoppable(seconds) as stop:
            in_turn = _in_order(
                jobs, lambda job, later: _status_of(job, later, check, refresh, place, stop)
            )
            for status in in_turn:
                statuses.append(status)
    except Stopped:
        if refresh and _has_full_window(jobs[0]):
            note("Stopped refreshing.")
            return
        note("Stopped early. Finished samples are kept: run the same command again to go on.")
        statuses.append(Exit.STOPPED)
    if any(statuses):
        # A failure counts for more than a cold cache or a stop, which have the higher numbers.
        sys.exit(min(filter(None, statuses)))


class _WaitsFor(Exception):
    """A source reads another of the config's caches, which is not warm yet."""

    def __init__(self, job: Job) -> None:
        self.job = job


def _in_order(jobs: list[Job], run: Callable[[Job, list[Job]], int]) -> Iterator[int]:
    """Runs each job after those whose caches it reads. `run` also gets those that are not warm."""
    statuses: dict[str, int] = {}
    waiting = jobs[::-1]
    # Those that another has gone before. In a circle, none of them is waited for again.
    passed: set[str] = set()
    while waiting:
        job = waiting[-1]
        others = [one for one in jobs if statuses.get(one.name, one.name not in passed)]
        try:
            status = run(job, [one for one in others if one is not job])
        except _WaitsFor as wait:
            if wait.job.name not in statuses:
                passed.add(job.name)
                waiting.remove(wait.job)
                waiting.append(wait.job)
                continue
            click.echo(f"{job.name}: waits for {wait.job.name}")
            status = statuses[wait.job.name]
        statuses[waiting.pop().name] = status
        yield status


@contextlib.contextmanager
def _opened(job: Job, not_warm: list[Job], refresh: bool = False) -> Iterator[Request]:
    places = {open_store(one.place).url: one for one in not_warm if one.place}
    with contextlib.ExitStack() as stack:
        try:
            request = stack.enter_context(job.opened(refresh))
        except MaterializeError as error:
            for url, other in places.items():
                if re.search(rf"cache at {re.escape(url)}\.? ", str(error)):
                    raise _WaitsFor(other) from None
            raise
        for url in sorted(places.keys() & request.scope.held_caches):
            raise _WaitsFor(places[url])
        yield request


def _status_of(
    job: Job,
    not_warm: list[Job],
    check: bool,
    refresh: bool,
    place: str | None,
    stop: threading.Event,
) -> int:
    """Reports an error at once, and lets the other caches have their turn."""
    try:
        if check:
            return 0 if _check(job, not_warm) else Exit.COLD
        _warm(job, not_warm, refresh, place, stop)
    except BrokenPipeError:
        raise
    except (MaterializeError, OSError) as error:
        check_stop(stop)
        return report(error)
    return 0


def _has_full_window(job: Job) -> bool:
    with job.opened(refresh=True) as request:
        found = survey(open_store(request.url), request).cache
    if not isinstance(found, Stored) or changes_of(request, found):
        return False
    return found.manifest.count >= (request.n or 0) or found.manifest.ended


def _warm(
    job: Job, not_warm: list[Job], refresh: bool, place: str | None, stop: threading.Event
) -> None:
    with _opened(job, not_warm, refresh) as request:
        store = open_store(request.url)
        plan = plan_for(request, store)
        if place and plan.reused_despite:
            raise UsageError(
                f"The cache at {store.url} is stale, and is not shared. Leave out --cache-to, or "
                "pass --on-stale rebuild."
            )
        outcome = "already warm" if isinstance(plan, Hit) else "warmed"
        cache = carry_out(request, store, plan, stop)
    mark_used(store)
    warn_if_short(request, cache)
    click.echo(f"{job.name}: {outcome}, {counted(cache.count, 'sample')} at {request.url}")
    if place:
        url, sent = share(request, place)
        click.echo(f"{job.name}: shared at {url}, {format_size(sent)} sent")


def _check(job: Job, not_warm: list[Job]) -> bool:
    with _opened(job, not_warm) as request:
        state = _state_of(request, open_store(request.url))
    click.echo(f"{job.name}: {state.text}")
    return state.is_warm


@click.command(short_help="Print one line to use as a CI cache key.")
@build_parameters
def key(**parameters: Any) -> None:
    """Print DIGEST-FORMAT-N for what `warm` would build from the same arguments.

    DIGEST changes only when the samples would, so `DIGEST-` is a restore key that finds the same
    samples at any N. With a config file, the line covers all the named caches. An edit to a file
    that the source opens leaves it the same: `warm --check` sees that.
    """
    digests, formats, counts = [], [], []
    for job in sorted(jobs_of(**parameters), key=lambda job: job.name):
        with job.opened() as request:
            digests.append(request.digest)
            formats.append(request.options.format or "tf")
            counts.append(str(request.n or "all"))
    digest = digests[0] if len(digests) == 1 else short_hash(" ".join(digests))
    click.echo(f"{digest}-{'_'.join(formats)}-{'_'.join(counts)}")


class _State(NamedTuple):
    is_warm: bool
    text: str


def _state_of(request: Request, store: Store) -> _State:
    found = examined(request, store)
    plan = decide(request, found)
    if isinstance(plan, Hit):
        warn_if_reused(request, plan)
        warn_of_skips(store.url, plan.cache)
        return _State(True, f"warm, {counted(plan.cache.count, 'sample')} at {store.url}")
    if isinstance(found.cache, Stored):
        return _State(False, _why_not_enough(request, found.cache, store))
    return _State(False, _why_no_cache(found, store))


def _why_no_cache(found: Found, store: Store) -> str:
    try:
        finished_manifest(store)
    except CacheNotFoundError as error:
        return f"{'unfinished' if found.draft else 'missing'}. {error}"
    except CorruptCacheError as error:
        return f"damaged. {error}"
    return f"finished just now at {store.url}. Check again."


def _why_not_enough(request: Request, stored: Stored, store: Store) -> str:
    cache, options = stored.manifest, request.options
    changes = changes_of(request, stored)
    if changes and options.on_stale != "reuse":
        return f"stale at {store.url}:{describe(changes)}"
    if (update := compare(request, stored)).is_needed:
        return (
            f"{'stale' if update.is_stale else 'short'} at {store.url}:{describe(update.lines())}"
        )
    if options.retry_skipped and cache.skipped:
        return f"short, {len(cache.skipped):,} skipped at {store.url}"
    if options.format not in (None, cache.format):
        return f"stored as {cache.format}, not {options.format}, at {store.url}"
    if needs_other_codecs(request, cache):
        return f"stored with other codecs at {store.url}"
    if not has_enough(request, cache):
        wanted = f"{request.n:,}" if request.n else "all"
        return f"short, {cache.count:,} of {wanted} samples at {store.url}"
    return f"damaged at {store.url}. `materialize verify` names the files."
