"""The commands that take a source: `warm` and `key`."""

import sys
import threading
from typing import Any

import click

from materialize.building.builder import ensure, find_hit
from materialize.building.request import Request
from materialize.building.run import Stopped
from materialize.building.staleness import describe, differences, has_enough
from materialize.cache import finished_manifest, mark_used
from materialize.cli.jobs import Job, build_parameters, plan
from materialize.cli.reporting import Exit, note
from materialize.cli.stopping import stoppable
from materialize.cli.values import duration
from materialize.errors import (
    CacheNotFoundError,
    CorruptCacheError,
    StaleCacheError,
    UsageError,
    warn,
)
from materialize.keys.code import short_hash
from materialize.storage.stores import Store, open_store


@click.command(short_help="Build, resume, extend or repair caches.")
@build_parameters
@click.option("--check", is_flag=True, help="Build nothing. Exit with 3 if there is work to do.")
@click.option("--refresh", is_flag=True, help="Keep renewing a window of N samples until stopped.")
@click.option(
    "--time-limit",
    metavar="TIME",
    help="Stop after this long, in seconds or as 50m, and exit with 4. The next run goes on.",
)
def warm(check: bool, refresh: bool, time_limit: str | None, **parameters: Any) -> None:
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
    jobs = plan(**parameters)
    if refresh and (check or len(jobs) > 1):
        raise UsageError("--refresh runs until stopped, so it takes one cache, and no --check.")
    try:
        with stoppable(seconds) as stop:
            ready = [_check(job) if check else _warm(job, refresh, stop) for job in jobs]
    except Stopped:
        if refresh:
            note("Stopped refreshing.")
            return
        note("Stopped early. Finished samples are kept: run the same command again to go on.")
        sys.exit(Exit.STOPPED)
    if not all(ready):
        sys.exit(Exit.COLD)


def _warm(job: Job, refresh: bool, stop: threading.Event) -> bool:
    with job.opened(refresh) as request:
        store = open_store(request.url)
        outcome = "already warm" if find_hit(request, store) else "warmed"
        count = ensure(request, stop).count
    mark_used(store)
    if request.n is not None and count < request.n:
        warn(f"The source ended after {count:,} samples, short of n={request.n:,}.")
    click.echo(f"{job.name}: {outcome}, {count:,} samples at {request.url}")
    return True


def _check(job: Job) -> bool:
    with job.opened() as request:
        store = open_store(request.url)
        try:
            hit = find_hit(request, store)
        except (StaleCacheError, CorruptCacheError):
            hit = None
    state = f"warm, {hit.count:,} samples at {store.url}" if hit else _why_cold(request, store)
    click.echo(f"{job.name}: {state}")
    return hit is not None


def _why_cold(request: Request, store: Store) -> str:
    try:
        stored = finished_manifest(store)
    except CacheNotFoundError as error:
        return f"missing. {error}"
    except CorruptCacheError as error:
        return f"damaged. {error}"
    if request.on_stale != "reuse" and (changes := differences(request, stored)):
        return f"stale at {store.url}:{describe(changes)}"
    if request.format not in (None, stored.format):
        return f"stored as {stored.format}, not {request.format}, at {store.url}"
    if not has_enough(request, stored):
        wanted = f"{request.n:,}" if request.n else "all"
        return f"short, {stored.count:,} of {wanted} samples at {store.url}"
    return f"damaged at {store.url}. `materialize verify` names the files."


@click.command(short_help="Print one line to use as a CI cache key.")
@build_parameters
def key(**parameters: Any) -> None:
    """Print DIGEST-FORMAT-N for what `warm` would build from the same arguments.

    DIGEST changes only when the samples would, so `DIGEST-` is a restore key that finds the same
    samples at any N. With a config file, the line covers all the named caches.
    """
    digests, formats, counts = [], [], []
    for job in sorted(plan(**parameters), key=lambda job: job.name):
        with job.opened() as request:
            digests.append(request.key.digest)
            formats.append(request.format or "tf")
            counts.append(str(request.n or "all"))
    digest = digests[0] if len(digests) == 1 else short_hash(" ".join(digests))
    click.echo(f"{digest}-{'_'.join(formats)}-{'_'.join(counts)}")
