"""The commands that look at one cache: `info`, `verify` and `preview`."""

import contextlib
import itertools
import json
from pathlib import Path
from typing import Any

import click
from humanfriendly import format_size
from humanfriendly.text import pluralize

from materialize.cache import Cache, finished_manifest, note_damage
from materialize.errors import UsageError
from materialize.storage.folder import DAMAGE_NOTE
from materialize.storage.manifest import Manifest
from materialize.storage.stores import Store, open_store
from materialize.storage.verify import damage_error, evident_damage, wrong_bytes

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def _open(path: str) -> Store:
    # TensorFlow reads Google's store itself; any other needs fsspec.
    return open_store(path, for_copy=not path.startswith("gs://"))


def _bytes(manifest: Manifest) -> int:
    return sum(file.size for file in manifest.files.values())


@click.command(short_help="Describe a cache.")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the key's ingredients.")
def info(path: str, as_json: bool) -> None:
    """Describe the cache at PATH: its samples, fields, size and key."""
    store = _open(path)
    manifest = finished_manifest(store)
    facts = _facts(store, manifest)
    click.echo(json.dumps(facts, indent=2) if as_json else _as_text(facts))
    if damage := evident_damage(store, manifest):
        raise damage_error(store, damage)


def _facts(store: Store, manifest: Manifest) -> dict[str, Any]:
    assert manifest.schema
    fields = zip(manifest.schema.tree.names(), manifest.schema.fields, strict=True)
    return {
        "path": store.url,
        "source": manifest.source,
        "samples": manifest.count,
        "first_sample": manifest.replaced,
        "source_ended": manifest.ended,
        "format": manifest.format,
        "bytes": _bytes(manifest),
        "shards": len(manifest.shards),
        "fields": [{"name": name, "dtype": f.dtype, "shape": f.shape} for name, f in fields],
        "key": manifest.key,
        "ingredients": manifest.ingredients,
    }


def _as_text(facts: dict[str, Any]) -> str:
    samples = f"{facts['samples']:,}"
    if facts["first_sample"]:
        samples += f", a refreshed window from sample {facts['first_sample']:,}"
    elif facts["source_ended"]:
        samples += ", all that the source has"
    shards = pluralize(facts["shards"], "shard")
    fields = (f"{f['name']}: {f['dtype']} {f['shape']}" for f in facts["fields"])
    rows = {
        "path": facts["path"],
        "source": facts["source"],
        "samples": samples,
        "fields": f"\n{'':9}".join(fields),
        "format": facts["format"],
        "size": f"{format_size(facts['bytes'])} in {shards}",
        "key": facts["key"],
    }
    return "\n".join(f"{name:9}{value}" for name, value in rows.items())


@click.command(short_help="Check every byte of a cache.")
@click.argument("path")
def verify(path: str) -> None:
    """Read every byte of the cache at PATH, and name each damaged file.

    The next `warm` then remakes only the damaged samples.
    """
    store = _open(path)
    manifest = finished_manifest(store)
    while damage := wrong_bytes(store, manifest.shards):
        # A builder may have replaced the files while they were being read.
        earlier, manifest = manifest, finished_manifest(store)
        if manifest == earlier:
            raise note_damage(store, damage)
    size = format_size(_bytes(manifest))
    click.echo(f"{store.url} is intact: {manifest.count:,} samples, {size}.")
    if DAMAGE_NOTE in store.sizes():
        # The files have been restored since an earlier check.
        with contextlib.suppress(OSError):
            store.remove(DAMAGE_NOTE)


@click.command(short_help="Draw a contact sheet of samples.")
@click.argument("path")
@click.option("-o", "--output", metavar="FILE.png", default="preview.png", show_default=True)
@click.option(
    "-n",
    "--count",
    type=click.IntRange(1, 400),
    default=24,
    show_default=True,
    help="How many samples to draw.",
)
def preview(path: str, output: str, count: int) -> None:
    """Draw the first samples of the cache at PATH, with their masks, labels and other fields."""
    from materialize.preview.sheet import contact_sheet

    file = Path(output).expanduser()
    if file.suffix.lower() not in _PICTURE_SUFFIXES:
        raise UsageError(f"--output must end in {', '.join(_PICTURE_SUFFIXES)}, got {output!r}.")
    store = _open(path)
    manifest = finished_manifest(store)
    assert manifest.schema
    sheet = contact_sheet(manifest.schema, itertools.islice(Cache(store, manifest), count))
    file.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(file)
    click.echo(f"Drew {min(count, manifest.count):,} of {manifest.count:,} samples in {output}")
