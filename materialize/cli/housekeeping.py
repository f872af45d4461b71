"""The commands that look after a folder of caches: `ls` and `prune`."""

import sys
import time
from pathlib import Path

import click
from humanfriendly import format_size

from materialize.building.options import size_in_bytes
from materialize.cli.reporting import Exit
from materialize.cli.values import age
from materialize.errors import UsageError
from materialize.maintenance import prune as pruning
from materialize.maintenance.catalog import Entry, find_caches
from materialize.storage.places import default_root
from materialize.text import counted

_HEADINGS = ("STATE", "SAMPLES", "SIZE", "FORMAT", "LAST USED", "SOURCE", "PATH")


def _root(given: str | None) -> Path:
    if given is None:
        return default_root()
    root = Path(given).expanduser().absolute()
    if not given or not root.is_dir():
        raise UsageError(f"ROOT must be a local folder that exists, got {given!r}.")
    return root


@click.command(short_help="List caches.")
@click.argument("root", required=False)
def ls(root: str | None) -> None:
    """List the caches at or under ROOT, finished or not.

    ROOT defaults to $MATERIALIZE_CACHE_DIR, or else your cache folder.
    """
    folder = _root(root)
    entries = find_caches(folder)
    if entries:
        rows = [_HEADINGS, *(_row(entry, folder) for entry in entries)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = zip(row, "<>><<<<", widths, strict=True)
            click.echo("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())
    size = format_size(sum(entry.bytes for entry in entries))
    click.echo(f"{counted(len(entries), 'cache')}, {size}, in {folder}")


def _row(entry: Entry, root: Path) -> tuple[str, ...]:
    manifest = entry.manifest
    samples = "?" if entry.samples is None else f"{entry.samples:,}"
    if manifest and manifest.target:
        samples += f" of {manifest.target:,}"
    return (
        entry.state,
        samples,
        format_size(entry.bytes),
        manifest.format if manifest else "?",
        time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)),
        manifest.source if manifest else "?",
        click.format_filename(entry.path.relative_to(root)),
    )


@click.command(short_help="Delete caches to free space.")
@click.argument("root", required=False)
@click.option("--older-than", metavar="TIME", help="Delete caches unused for this long, as 30d.")
@click.option(
    "--max-size",
    metavar="SIZE",
    help="Delete the least recently used until the rest fit in this, as 50GB.",
)
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
def prune(root: str | None, older_than: str | None, max_size: str | None, dry_run: bool) -> None:
    """Delete caches at or under ROOT, by age or to fit a total size.

    Caches that are being built or read stay, and so does every file that is not a cache's. ROOT
    defaults to $MATERIALIZE_CACHE_DIR, or else your cache folder.
    """
    if older_than is None and max_size is None:
        raise UsageError("Say what to delete: --older-than 30d, --max-size 50GB, or both.")
    freed, failed = 0, False
    for verdict in pruning.prune(
        _root(root),
        older_than=None if older_than is None else age("--older-than", older_than),
        max_size=None if max_size is None else size_in_bytes("--max-size", max_size),
        dry_run=dry_run,
    ):
        path, size = click.format_filename(verdict.entry.path), verdict.entry.bytes
        if verdict.spared:
            click.echo(f"Kept {path}: {verdict.spared}")
            failed = failed or verdict.failed
        else:
            click.echo(f"{'Would delete' if dry_run else 'Deleted'} {path} ({format_size(size)})")
            freed += size
    click.echo(f"{'Would free' if dry_run else 'Freed'} {format_size(freed)}.")
    if failed:
        sys.exit(Exit.FAILED)
