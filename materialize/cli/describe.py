"""The commands that look at one cache: `info` and `verify`."""

import contextlib
import json
from typing import Any

import click
from humanfriendly import format_size

from materialize.building.planning.survey import Stored, survey
from materialize.building.planning.updates import compare
from materialize.cache import finished_manifest, note_damage
from materialize.cache.stored import inspected_manifest
from materialize.cli.jobs import Job, config_option, find_place, opened_quietly, place_argument
from materialize.cli.terminal import note
from materialize.errors import CorruptCacheError, MaterializeError
from materialize.preview.labels import label_counts
from materialize.reading.arrays import ArrayReader
from materialize.schema.fields import Field
from materialize.storage.block import Span, cut
from materialize.storage.folder import DAMAGE_NOTE
from materialize.storage.kept import holds_in, version_of
from materialize.storage.manifest import Manifest
from materialize.storage.records import InputId
from materialize.storage.segment import empty_inputs
from materialize.storage.sizes import field_sizes
from materialize.storage.snapshots import rows_to_read, snapshot_of
from materialize.storage.stores import Store
from materialize.storage.verify import any_damage, damage_error, evident_damage, wrong_bytes
from materialize.text import counted

# A bucket sends far more than is asked of it, so a larger cache there is only described.
_LARGEST_REMOTE_READ = 64 << 20
_MOST_ROWS_MEASURED = 500_000
_RUNS, _RUN_LENGTH = 200, 100
_MOST_VALUES_SHOWN = 10
_NEXT_LINE = "\n" + " " * 9

_MOST_SKIPS_SHOWN = 10
_LONGEST_ERROR = 200


@click.command(short_help="Describe a cache.")
@place_argument
@config_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the key's ingredients.")
def info(path: str, config: str | None, as_json: bool) -> None:
    """Describe a cache: its samples, fields, labels, size and key.

    Give its PATH, or its NAME in the config file.
    """
    store, job = find_place(path, config)
    manifest = finished_manifest(store)
    facts = _facts(store, manifest) | _input_facts(store, manifest, job)
    try:
        if damage := evident_damage(store, manifest):
            raise damage_error(store, damage)
        tables = sum(shard.files[shard.table].size for shard in manifest.shards)
        if store.is_local or tables <= _LARGEST_REMOTE_READ:
            facts["empty_inputs"] = empty_inputs(manifest, store)
        is_cheap = store.is_local or manifest.stored_bytes <= _LARGEST_REMOTE_READ
        if is_cheap and manifest.count:
            _add_what_must_be_read(facts, store, manifest)
    except CorruptCacheError:
        _show(facts, as_json)
        raise
    _show(facts, as_json)


def _show(facts: dict[str, Any], as_json: bool) -> None:
    click.echo(json.dumps(facts, indent=2) if as_json else _as_text(facts))


def _add_what_must_be_read(facts: dict[str, Any], store: Store, manifest: Manifest) -> None:
    assert manifest.schema
    schema, spans = manifest.schema, manifest.spans(store)
    facts["snapshot"] = snapshot_of(schema, spans)
    facts["counts"], facts["samples_counted"] = label_counts(ArrayReader(schema, spans))
    if schema.codecs:
        measured = _spread_rows(spans)
        facts["samples_measured"] = sum(span.rows for span in measured)
        scale = manifest.count / facts["samples_measured"]
        for field, size in zip(facts["fields"], field_sizes(schema, measured), strict=True):
            field.update(bytes=round(size.stored * scale), raw_bytes=round(size.raw * scale))


def _spread_rows(spans: list[Span]) -> list[Span]:
    """All the rows, or short runs from all over a large cache."""
    total = sum(span.rows for span in spans)
    if total <= _MOST_ROWS_MEASURED:
        return spans
    starts = (run * total // _RUNS for run in range(_RUNS))
    return [span for start in starts for span in cut(spans, start, start + _RUN_LENGTH)]


def _facts(store: Store, manifest: Manifest) -> dict[str, Any]:
    assert manifest.schema
    spans = manifest.spans(store)
    fields = zip(manifest.schema.tree.names(), manifest.schema.fields, strict=True)
    return {
        "path": store.url,
        "source": manifest.source,
        "samples": manifest.count,
        "first_sample": manifest.replaced,
        "source_ended": manifest.ended,
        "format": manifest.format,
        "bytes": manifest.stored_bytes,
        "shards": len(manifest.shards),
        "fields": [_field_facts(name, field) for name, field in fields],
        "counts": {},
        # A released cache's comes from its row tables, once they are known to be there.
        "snapshot": None if rows_to_read(spans) else snapshot_of(manifest.schema, spans),
        "samples_counted": 0,
        "key": manifest.key,
        "ingredients": manifest.ingredients,
    }


def _field_facts(name: str, field: Field) -> dict[str, Any]:
    facts = {"name": name, "dtype": field.dtype, "shape": field.shape}
    return {**facts, "codec": field.codec} if field.codec else facts


def _as_text(facts: dict[str, Any]) -> str:
    samples = f"{facts['samples']:,}"
    if facts["first_sample"]:
        samples += f", a refreshed window from sample {facts['first_sample']:,}"
    elif facts["source_ended"]:
        samples += ", all that the source has"
    shards = counted(facts["shards"], "shard")
    is_estimate = facts.get("samples_measured", 0) < facts["samples"]
    fields = (_field_line(field, is_estimate) for field in facts["fields"])
    rows = {
        "path": facts["path"],
        "source": facts["source"],
        "samples": samples,
        "fields": _NEXT_LINE.join(fields),
        "counts": _NEXT_LINE.join(_count_lines(facts)),
        **{heading: _NEXT_LINE.join(lines) for heading, lines in _input_rows(facts).items()},
        "format": facts["format"],
        "size": f"{format_size(facts['bytes'])} in {shards}",
        "key": facts["key"],
        "snapshot": facts["snapshot"],
    }
    return "\n".join(f"{name:9}{value}" for name, value in rows.items() if value)


def _field_line(field: dict[str, Any], is_estimate: bool) -> str:
    line = f"{harmless(field['name'])}: {field['dtype']} {field['shape']}"
    if "codec" in field:
        line += f" as {field['codec']}"
    if "bytes" in field:
        line += f", {'about ' if is_estimate else ''}{format_size(field['bytes'])}"
        if "codec" in field:
            line += f" ({format_size(field['raw_bytes'])} raw)"
    return line


def _count_lines(facts: dict[str, Any]) -> list[str]:
    total = facts["samples_counted"]
    is_estimate = total < facts["samples"]
    lines = []
    for name, counts in facts["counts"].items():
        shown = []
        for value, count in list(counts.items())[:_MOST_VALUES_SHOWN]:
            share = f"{100 * count / total:.3g}%"
            label = harmless(value) or "''"
            shown.append(f"{label}: {share}" if is_estimate else f"{label}: {count:,} ({share})")
        if rest := len(counts) - len(shown):
            shown.append(f"and {rest:,} more")
        lines.append(f"{harmless(name)} = {', '.join(shown)}")
    if lines and is_estimate:
        lines.append(f"(estimated from {counted(total, 'sample')}, so rare values may be missing)")
    return lines


def _input_facts(store: Store, manifest: Manifest, job: Job | None) -> dict[str, Any]:
    part = manifest.part
    return {
        "inputs": len(manifest.inputs.ids) if manifest.inputs else None,
        "part": [part.index, part.count] if part else None,
        "skipped": [{"id": skip.id, "error": skip.error} for skip in manifest.skipped],
        "empty_inputs": None,
        "last_update": list(manifest.last_update),
        "input_changes": _input_changes(store, job) if job and manifest.inputs else None,
    }


def _input_changes(store: Store, job: Job) -> list[str] | None:
    """How the inputs that the config's source has now differ, or None if that is not known."""
    try:
        with opened_quietly(job) as request:
            stored = survey(store, request).cache
            if request.inputs is None or not isinstance(stored, Stored):
                return None
            return compare(request, stored).lines()
    except (MaterializeError, OSError) as error:
        note(f"Note: the inputs were not compared with the source's. {harmless(str(error))}")
        return None


def _input_rows(facts: dict[str, Any]) -> dict[str, list[str]]:
    """The lines to show, by their heading."""
    rows = {}
    if facts["part"]:
        index, count = facts["part"]
        rows["part"] = [f"{index}/{count}, for `materialize merge`"]
    if facts["inputs"] is not None:
        rows["inputs"] = [f"{facts['inputs']:,}"]
    rows["skipped"] = _skip_lines(facts["skipped"])
    rows["empty"] = _empty_lines(facts["empty_inputs"])
    rows["updated"] = [harmless(line) for line in facts["last_update"]]
    if facts["input_changes"] is not None:
        changes = [harmless(line) for line in facts["input_changes"]]
        rows["now"] = changes or ["the source has the same inputs"]
    return rows


def _empty_lines(ids: list[InputId] | None) -> list[str]:
    if not ids:
        return []
    names = ", ".join(map(repr, ids[:_MOST_SKIPS_SHOWN]))
    if len(ids) > _MOST_SKIPS_SHOWN:
        names += f" and {len(ids) - _MOST_SKIPS_SHOWN:,} more, which --json lists"
    return [f"{counted(len(ids), 'input')} gave no sample: {names}"]


def _skip_lines(skipped: list[dict[str, Any]]) -> list[str]:
    if not skipped:
        return []
    ways = "build(..., retry_skipped=True) or `materialize warm --retry-skipped`"
    lines = [f"{len(skipped):,}; once mended, try again with {ways}"]
    for skip in skipped[:_MOST_SKIPS_SHOWN]:
        lines.append(f"{skip['id']!r}: {harmless(skip['error'][:_LONGEST_ERROR])}")
    if len(skipped) > _MOST_SKIPS_SHOWN:
        lines.append(f"and {len(skipped) - _MOST_SKIPS_SHOWN:,} more, which --json lists")
    return lines


def harmless(text: str) -> str:
    """The user's text on one line, with nothing that a terminal would take for a command."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


@click.command(short_help="Check every byte of a cache.")
@place_argument
@config_option
def verify(path: str, config: str | None) -> None:
    """Read every byte of a cache, and name each damaged file.

    Give its PATH, or its NAME in the config file. In a local folder, the next `warm` remakes
    only what is damaged. In a bucket, `copy` an undamaged cache over it.
    """
    store = find_place(path, config).store
    manifest, damage = inspected_manifest(store, any_damage)
    if damage:
        raise note_damage(store, damage)
    _verify_tags(store, manifest)
    size = format_size(manifest.stored_bytes)
    click.echo(f"{store.url} is intact: {counted(manifest.count, 'sample')}, {size}.")
    if DAMAGE_NOTE in store.sizes():
        # The files have been restored since an earlier check.
        with contextlib.suppress(OSError):
            store.remove(DAMAGE_NOTE)


def _verify_tags(store: Store, current: Manifest) -> None:
    checked, lines = set(current.files), []
    for hold in holds_in(store):
        shown, kept, _ = version_of(store, hold)
        damage = wrong_bytes(shown, tuple(one for one in kept.shards if one.table not in checked))
        checked.update(kept.files)
        needs = f"The tag {hold.tag!r} needs it."
        lines += [f"{store.url}/{name} {what}. {needs}" for name, what in damage.items()]
    if lines:
        remedy = "No build remakes a tag's samples. Restore them from a copy, or delete the tag."
        raise CorruptCacheError("\n".join([*lines, remedy]))
