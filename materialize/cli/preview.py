"""The `preview` command. It draws an unfinished build too, and does not disturb one that runs."""

import contextlib
import itertools
from pathlib import Path
from typing import NamedTuple

import click

from materialize.cache import finished_manifest
from materialize.cli.jobs import config_option, find_place, place_argument
from materialize.errors import CacheNotFoundError, CorruptCacheError, UsageError
from materialize.preview.labels import choose
from materialize.reading.arrays import ArrayReader
from materialize.schema.fields import Schema
from materialize.schema.tree import Unstorable
from materialize.storage.block import BlockReader, Span
from materialize.storage.folder import Folder, as_folder
from materialize.storage.journal import readable_chunks
from materialize.storage.manifest import Manifest, read_manifest
from materialize.storage.stores import Store
from materialize.storage.table import AFTER
from materialize.text import counted

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_USUAL_COUNT, _LARGEST_COUNT = 24, 400
_ATTEMPTS = 5


class _Samples(NamedTuple):
    reader: ArrayReader
    is_unfinished: bool


@click.command(short_help="Draw a contact sheet of samples.")
@place_argument
@config_option
@click.option("-o", "--output", metavar="FILE.png", default="preview.png", show_default=True)
@click.option(
    "-n",
    "--count",
    type=click.IntRange(1, _LARGEST_COUNT),
    help=f"How many samples to draw [default: {_USUAL_COUNT}, or all that --index names].",
)
@click.option("--random", is_flag=True, help="Draw random samples, not the first.")
@click.option(
    "--index", "index_texts", metavar="I[,I...]", multiple=True, help="Draw these samples. Repeats."
)
@click.option(
    "--where",
    metavar="FIELD=VALUE",
    multiple=True,
    help="Draw only samples with this value. Repeats, and all must hold.",
)
def preview(
    path: str,
    config: str | None,
    output: str,
    count: int | None,
    random: bool,
    index_texts: tuple[str, ...],
    where: tuple[str, ...],
) -> None:
    """Draw samples of a cache, with their masks, labels and other fields.

    Give its PATH, or its NAME in the config file. A build need not be finished.
    """
    from materialize.preview.drawing import contact_sheet

    file = Path(output).expanduser()
    if file.suffix.lower() not in _PICTURE_SUFFIXES:
        raise UsageError(f"--output must end in {', '.join(_PICTURE_SUFFIXES)}, got {output!r}.")
    indices = _indices(index_texts)
    count = count or len(indices) or _USUAL_COUNT
    store = find_place(path, config).store
    for attempt in itertools.count(1):
        reader, is_unfinished = _find_samples(store)
        try:
            chosen = choose(reader, count, indices=indices, where=where, random=random)
            samples = map(reader.sample, chosen)
            sheet = contact_sheet(reader.schema, samples, chosen)
            break
        except CorruptCacheError:
            # A running build moves samples from its journal into shards.
            if attempt == _ATTEMPTS:
                raise
    file.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(file)
    state = " of an unfinished build" if is_unfinished else ""
    click.echo(f"Drew {len(chosen):,} of {counted(reader.ends[-1], 'sample')}{state} in {output}")


def _indices(texts: tuple[str, ...]) -> list[int]:
    try:
        indices = [int(number) for text in texts for number in text.split(",")]
    except ValueError:
        raise UsageError(
            f"--index takes whole numbers, such as 3,17,-1, got {','.join(texts)!r}."
        ) from None
    if len(indices) > _LARGEST_COUNT:
        raise UsageError(f"--index takes up to {_LARGEST_COUNT} samples, got {len(indices):,}.")
    return indices


def _find_samples(store: Store) -> _Samples:
    """A build that is making other samples, or more, comes before the finished cache."""
    folder = as_folder(store)
    draft = folder.read_draft() if folder else None
    if folder and draft:
        reader, finished = _samples_so_far(folder, draft), read_manifest(folder)
        if reader and reader.ends[-1] > _samples_in_common(finished, draft):
            return _Samples(reader, is_unfinished=True)
        if not finished:
            raise CacheNotFoundError(
                f"The build at {store.url} has stored no sample yet. Let it run, and try again."
            )
    manifest = finished_manifest(store)
    if not manifest.count:
        raise CacheNotFoundError(f"{store.url} is a part with no samples. Preview another part.")
    assert manifest.schema
    return _Samples(ArrayReader(manifest.schema, manifest.spans(store)), is_unfinished=False)


def _samples_in_common(finished: Manifest | None, draft: Manifest) -> int:
    if finished and (finished.key, finished.lineage) == (draft.key, draft.lineage):
        return finished.count
    return 0


def _samples_so_far(folder: Folder, draft: Manifest) -> ArrayReader | None:
    """In the source's order, with gaps where a worker is behind the others."""
    schema, spans, cursor = draft.schema, draft.spans(folder), draft.stop
    for chunk in sorted(readable_chunks(folder, draft.lineage), key=lambda one: one.block.first):
        if chunk.schema is None or chunk.block.stop <= cursor:
            continue
        # The build is about to stop at a chunk that does not fit the others, or has moved it.
        with contextlib.suppress(Unstorable, CorruptCacheError):
            span = _rows_after(cursor, chunk.span(folder.journal.path), chunk.schema)
            schema = schema.widened(chunk.schema) if schema else chunk.schema
            spans.append(span)
            cursor = chunk.block.stop
    return ArrayReader(schema, spans) if schema and spans else None


def _rows_after(cursor: int, span: Span, schema: Schema) -> Span:
    """A shard may have closed in the middle of a chunk, and so hold its first rows already."""
    if span.block.first >= cursor:
        return span
    with BlockReader(span, schema) as reader:
        earlier = sum(int((table[:, AFTER] <= cursor).sum()) for _, table in reader.tables())
    return span._replace(low=earlier)
