"""The commands that need no source: `ls`, `prune`, `convert`, `copy` and `merge`."""

import sys
import time
from pathlib import Path
from typing import Literal

import click
from humanfriendly import format_size

from materialize.cli.terminal import Exit, age, codec_pairs
from materialize.errors import UsageError
from materialize.limits import size_in_bytes
from materialize.maintenance.catalog import Entry, find_caches
from materialize.maintenance.catalog import prune as prune_caches
from materialize.maintenance.convert import convert as convert_cache
from materialize.maintenance.copy import copy as copy_cache
from materialize.maintenance.merge import merge as merge_parts
from materialize.maintenance.tfrecord import export_tfrecord
from materialize.storage.manifest import Format
from materialize.storage.places import default_root, open_store
from materialize.storage.turns import as_bucket
from materialize.text import counted

_HEADINGS = ("STATE", "SAMPLES", "SIZE", "FORMAT", "LAST USED", "SOURCE", "PATH")


def _root(given: str | None) -> Path | str:
    if given is None:
        return default_root()
    if "://" in given and (bucket := as_bucket(open_store(given))):
        return bucket.url
    root = Path(given).expanduser().absolute()
    if not given or not root.is_dir():
        raise UsageError(
            f"ROOT must be a local folder that exists, or a bucket's URL, got {given!r}."
        )
    return root


@click.command(short_help="List caches.")
@click.argument("root", required=False)
def ls(root: str | None) -> None:
    """List the caches at or under ROOT, finished or not.

    ROOT is a folder or a bucket's URL. It defaults to $MATERIALIZE_CACHE_DIR, or else your cache
    folder.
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


def _row(entry: Entry, root: Path | str) -> tuple[str, ...]:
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
        click.format_filename(Path(entry.path).relative_to(root)),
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

    Caches that are tagged, or being built or read, stay, and so does every file that is not a
    cache's. ROOT defaults to $MATERIALIZE_CACHE_DIR, or else your cache folder.

    ROOT may be a bucket's URL. Reading leaves no trace there, so only writing counts as a use.
    """
    if older_than is None and max_size is None:
        raise UsageError("Say what to delete: --older-than 30d, --max-size 50GB, or both.")
    freed, failed = 0, False
    for verdict in prune_caches(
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


@click.command(short_help="Change a cache's format or codecs, or export TFRecords.")
@click.argument("path")
@click.argument("dst")
@click.option("--format", type=click.Choice(["tf", "hdf5", "tfrecord"]))
@click.option(
    "--codec",
    multiple=True,
    metavar="FIELD=CODEC",
    help="Store FIELD with this codec, or with `none`. May be repeated.",
)
def convert(
    path: str, dst: str, format: Format | Literal["tfrecord"] | None, codec: tuple[str, ...]
) -> None:
    """Write the cache at PATH to DST in another format, or with other codecs, without its source.

    A tf or hdf5 result is a hit for the same source with the result's codecs, and DST may be PATH
    itself. A tfrecord result is a folder of tf.train.Example files for other tools, with
    features.json as its guide.

    \b
      materialize convert cache/crops cache/small --codec image=jpeg:90 --codec mask=zlib
    """
    if format is None and not codec:
        raise click.UsageError("Say what to change: give --format, --codec or both.")
    if format == "tfrecord":
        if codec:
            raise click.UsageError("A TFRecord export holds decoded values. Leave out --codec.")
        files = export_tfrecord(path, dst)
        click.echo(f"Exported {counted(len(files), 'TFRecord file')} to {files[0].parent}")
    else:
        cache = convert_cache(path, dst, format, codec_pairs(codec))
        click.echo(f"Wrote {counted(len(cache), 'sample')} as {cache.format} to {cache.path}")


@click.command(short_help="Copy a cache to or from an object store.")
@click.argument("src")
@click.argument("dst")
@click.option("--overwrite", is_flag=True, help="Replace a different cache at DST.")
def copy(src: str, dst: str, overwrite: bool) -> None:
    """Copy the cache at SRC to DST. Each is a folder, or the URL of a bucket or another store.

    Every file is read back and checked, and DST becomes a cache only when all have arrived. Run it
    again to resume.

    \b
      materialize copy cache/crops s3://bucket/crops
    """
    sent = copy_cache(src, dst, overwrite=overwrite)
    click.echo(f"Copied {format_size(sent)} to {dst}" if sent else f"{dst} is up to date.")


@click.command(short_help="Join the parts that `warm --part` built.")
@click.argument("places", nargs=-1, required=True, metavar="PART... DST")
@click.option("--path", metavar="DST", help="The merged cache, in place of the last argument.")
@click.option("--overwrite", is_flag=True, help="Replace a different cache at DST.")
def merge(places: tuple[str, ...], path: str | None, overwrite: bool) -> None:
    """Join every PART, a folder or a URL, into one cache at DST. No source runs.

    The result has the samples of a single build, and is a hit for `warm` without --part.

    \b
      materialize merge parts/* cache/crops
    """
    if path is None:
        *parts, path = places
    else:
        parts = list(places)
    cache = merge_parts(parts, path, overwrite=overwrite)
    click.echo(f"Merged {counted(len(cache), 'sample')} into {cache.path}")
