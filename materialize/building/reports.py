"""What the user is told of a cache that is served, though not quite as it was asked for."""

from collections.abc import Collection, Sequence

from materialize.building.planning.plan import Hit, Work
from materialize.building.planning.survey import describe
from materialize.building.planning.updates import inputs_made, list_inputs
from materialize.building.request import Request
from materialize.errors import warn
from materialize.keys.scope import ReadScope, accounts_for, unseen_reads
from materialize.schema.fields import Schema
from materialize.sources.kinds import Kind, kind_of
from materialize.storage.manifest import Manifest
from materialize.storage.records import ABSENT, MOST_READS, Skip
from materialize.storage.segment import empty_inputs
from materialize.storage.stores import Store
from materialize.text import counted


def warn_if_reused(request: Request, plan: Hit | Work) -> None:
    if plan.reused_despite:
        warn(f"Reusing the stale cache at {request.url}:{describe(plan.reused_despite)}")


def warn_if_short(request: Request, cache: Manifest) -> None:
    if request.n is not None and cache.count < request.n and not cache.part:
        made = counted(cache.count, "sample")
        warn(f"The source ended after {made}, short of n={request.n:,}.{_on_passes(request)}")


def _on_passes(request: Request) -> str:
    if kind_of(request.recipe.source) is not Kind.SEQUENCE:
        return ""
    return (
        " If it augments at random, go through it again by passing "
        "indexed(lambda i: dataset[i % len(dataset)]) as the source."
    )


def warn_of_varying_shapes(schema: Schema) -> None:
    for name, field in zip(schema.tree.names(), schema.fields, strict=True):
        if field.varies:
            warn(
                f"The shape of field {name!r} varies, so it is {field.shape} and its batches are "
                "ragged. pad_to= makes them dense; declaring it in signature= silences this."
            )


def warn_of_absent_files(cache: Manifest) -> None:
    """An input that could be made without a listed file has most likely listed the wrong one."""
    if inputs := cache.inputs:
        lacking = tuple(inputs.ids[at] for at in inputs_made(cache) if ABSENT in inputs.files[at])
        if lacking:
            warn(
                f"files= gives a path that does not exist for {list_inputs(lacking)}, so a change "
                "to the real file would go unnoticed. Give the same path that the function opens."
            )


def warn_of_empty_inputs(cache: Manifest, store: Store, among: Collection[int] | None) -> None:
    if empty := tuple(empty_inputs(cache, store, among)):
        warn(
            f"The function gave no sample for {list_inputs(empty)}, and no error. If that is not "
            "as meant, check the data: some readers give nothing for a file that they cannot read. "
            "cache.empty_inputs and `materialize info` list all such inputs."
        )


def warn_of_unseen_reads(scope: ReadScope, cache: Manifest) -> None:
    if scope.reader and not accounts_for(scope.reader, (*cache.reads, *cache.input_reads)):
        warn(unseen_reads(scope.reader))


def warn_if_record_is_full(manifest: Manifest) -> None:
    if max(len(manifest.reads), len(manifest.input_reads)) >= MOST_READS:
        warn(
            f"The source reads more than {MOST_READS:,} files, and a change to the later ones "
            "would go unnoticed. Put their folder in depends_on=."
        )


def warn_of_skips(url: str, cache: Manifest) -> None:
    if cache.skipped:
        noun = "input" if cache.inputs else "item"
        count = counted(len(cache.skipped), noun)
        verb = "was" if len(cache.skipped) == 1 else "were"
        warn(
            f"{count} {verb} skipped in the cache at {url}:{list_skips(cache.skipped)}\n"
            f"Once the {noun} is mended, pass retry_skipped=True to try again."
        )


def list_skips(skipped: Sequence[Skip]) -> str:
    return describe([skip.error for skip in skipped])
