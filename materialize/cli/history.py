"""The commands for a cache's snapshots: `log`, `tag` and `compact`."""

import json
from collections.abc import Iterator
from typing import Any

import click
from humanfriendly import format_size

from materialize.building.planning.updates import list_inputs
from materialize.cache.cache import Cache
from materialize.cache.stored import finished_manifest
from materialize.cli.describe import harmless
from materialize.cli.jobs import config_option, find_place, place_argument
from materialize.maintenance import history
from materialize.text import counted


@click.command(short_help="List a cache's snapshots.")
@place_argument
@config_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def log(path: str, config: str | None, as_json: bool) -> None:
    """List the snapshots that a cache has had, newest first: when and how each was made.

    Give its PATH, or its NAME in the config file.
    """
    entries = [_facts(one) for one in history.log_of(find_place(path, config).store)]
    if as_json:
        click.echo(json.dumps(entries, indent=2))
    else:
        click.echo("\n\n".join("\n".join(map(harmless, _lines(entry))) for entry in entries))


def _facts(logged: history.Logged) -> dict[str, Any]:
    entry, origin = logged.entry, logged.entry.origin
    return {
        "snapshot": entry.snapshot,
        "made": origin.made or None,
        "samples": entry.samples,
        "changes": [str(change) for change in origin.changes],
        "tags": logged.tags,
        "kept": logged.is_kept,
        "commit": origin.commit or None,
        "libraries": origin.libraries,
        "derived_from": origin.derived_from,
    }


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    state = "" if facts["kept"] else ", no longer kept"
    yield f"{facts['snapshot']}  {counted(facts['samples'], 'sample')}{state}"
    rows = {
        "made": facts["made"],
        "tags": ", ".join(map(repr, facts["tags"])),
        "changes": "; ".join(facts["changes"]),
        "commit": facts["commit"],
        "libraries": ", ".join(map(" ".join, facts["libraries"].items())),
        "from": ", ".join(facts["derived_from"]),
    }
    yield from (f"  {name:10}{value}" for name, value in rows.items() if value)


@click.command(short_help="Keep a cache's snapshot under a name.")
@place_argument
@click.argument("name")
@config_option
@click.option("--delete", is_flag=True, help="Let the tag go, and delete what only it needed.")
def tag(path: str, name: str, config: str | None, delete: bool) -> None:
    """Keep the cache's present snapshot under NAME, through updates, rebuilds and `prune`.

    Open it with load(PATH, at=NAME). A tag does not move.
    """
    store = find_place(path, config).store
    if delete:
        history.delete_tag(store, name)
        click.echo(f"Deleted the tag {name!r} of {store.url}.")
    else:
        cache = Cache(store, finished_manifest(store))
        cache.tag(name)
        click.echo(f"Tagged snapshot {cache.snapshot} of {store.url} as {name!r}.")


@click.command(short_help="Rewrite a cache tightly, and erase what was removed.")
@place_argument
@config_option
def compact(path: str, config: str | None) -> None:
    """Rewrite a cache as a build from nothing would lie, and delete what no tag or reader needs.

    It names whatever still holds other samples. In a bucket it cannot see readers, and deletes
    replaced snapshots at once.
    """
    store = find_place(path, config).store
    done = history.compact(store)
    click.echo(f"Compacted {store.url} to {format_size(done.bytes)}.")
    for one in done.remains:
        tags = ", ".join(map(repr, one.tags))
        holder = f"The {'tags' if one.tags[1:] else 'tag'} {tags}" if tags else "An open cache"
        removed = one.removed_inputs and f", with removed {list_inputs(tuple(one.removed_inputs))}"
        size = format_size(one.bytes)
        verb = "hold" if one.tags[1:] else "holds"
        click.echo(f"{holder} still {verb} {size} more, of snapshot {one.snapshot}{removed or ''}.")
    if done.pinned:
        click.echo(f"A running reader still holds {counted(len(done.pinned), 'older file')}.")
    if done.remains or done.pinned:
        click.echo("To erase those too, delete the tags, end the readers, and compact again.")
