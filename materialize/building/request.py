"""What a build was asked for. Its arguments are checked here, before anything runs."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from materialize.building.inputs import columns_among, identify, restated
from materialize.building.options import BuildOptions, checked_options
from materialize.errors import MaterializeError, SourceError, UsageError
from materialize.keys.code import short_hash
from materialize.keys.key import Key
from materialize.keys.scope import ReadScope
from materialize.keys.source_key import SIGNATURE, SourceKey, signature_ingredient
from materialize.limits import flag, whole_number
from materialize.schema.codecs import lossy_ingredients
from materialize.schema.fields import codec_of_each_field
from materialize.schema.samples import Signature, Spec
from materialize.sources.for_each import ForEach
from materialize.sources.kinds import Kind, core_of, kind_of, name_of, wants_rng
from materialize.sources.recipe import Recipe
from materialize.storage.folder import Folder
from materialize.storage.manifest import Manifest, read_manifest
from materialize.storage.places import PathLike, default_root, open_store
from materialize.storage.records import Inputs, Part, share_of


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    key: Key
    url: str
    n: int | None
    options: BuildOptions
    refresh: bool
    # Which of the files that the source reads are its data.
    scope: ReadScope
    # What a `for_each` source's inputs are now.
    inputs: Inputs | None = None
    # Gives a cache's inputs as they would be with this request's `ignore=` and `files=`.
    restate: Callable[[Inputs], Inputs] | None = None
    # The snapshots of the caches that the source holds, for the log.
    derived_from: tuple[str, ...] = ()
    # "holds" or "names", if the source seems to want a GPU.
    gpu_use: str = ""
    # Whether a trainer reads the samples as they come.
    is_live: bool = False
    # Entered while the source runs in this process.
    running: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    # Is told, from another thread, how many newly drawn samples have just been put in place.
    count_new_samples: Callable[[int], None] | None = None

    @property
    def window(self) -> int | None:
        """How many samples a refreshing build keeps."""
        return self.n if self.refresh else None

    @property
    def part(self) -> Part | None:
        return Part(*self.options.part, self.n) if self.options.part else None

    @property
    def digest(self) -> str:
        """A hash of all that decides the samples: the key, the inputs and the part."""
        if not self.inputs and not self.part:
            return self.key.digest
        inputs = self.inputs and (self.inputs.values, self.inputs.files)
        return short_hash(msgspec.json.encode((self.key.digest, inputs, self.part)))


def refuse_for_ordered_source(options: BuildOptions) -> None:
    """Raises if an option needs a source whose items can be made one without another."""
    needs_splitting = {
        f"workers={options.workers}": (options.workers or 1) > 1,
        "skip_errors=": options.skip_errors,
        "sample_timeout=": options.sample_timeout,
        "part=": options.part,
        "devices=": options.devices,
    }
    for option, is_given in needs_splitting.items():
        if is_given:
            raise UsageError(
                f"{option} needs a source that can be split, and copies of an ordered one would "
                "all start at its first sample. Pass independent=True if every sample is an "
                "independent random draw, use indexed(fn) if sample i can be made on its own, "
                "or use for_each(inputs, fn) if it goes through files or slides."
            )


def endless_error() -> UsageError:
    return UsageError("n=None means all of a finite source, and this one has no end. Give n.")


def make_request(
    source: Any,
    n: int | None,
    path: PathLike | None = None,
    *,
    refresh: bool = False,
    is_live: bool = False,
    **given: Any,
) -> Request:
    """`given` are build options, as the user gave them."""
    n = _checked_n(n)
    options = checked_options(given)
    recipe = _recipe_of(source, options)
    if options.signature:
        codec_of_each_field(options.signature.tree, recipe.codecs)
    _check_source(recipe, n, options)
    if flag("refresh", refresh) and n is None:
        raise UsageError("refresh=True needs n, the size of the window.")
    if refresh and options.part:
        raise UsageError("A part has an end and a refreshing window has none. Leave one out.")
    url = "" if path is None else open_store(path).url
    lossy = lossy_ingredients(recipe.codecs)
    if made := _for_each_made_by(recipe):
        recipe = replace(recipe, source=made, args=(), kwargs={})
        _check_source(recipe, n, options)
    columns = columns_among(recipe.source, options.ignore)
    ignore = [name for name in options.ignore if name not in columns]
    keyed = SourceKey(recipe, options.version, options.depends_on, url, ignore, lossy)
    recipe, inputs, restate = keyed.recipe, None, None
    if isinstance(recipe.source, ForEach):
        share = share_of(len(recipe.source.inputs), *(options.part or (0, 1)))
        named, inputs = identify(recipe.source, keyed, share, columns)
        recipe = replace(recipe, source=replace(named, cycles=refresh))
        restate = functools.partial(
            restated, wanted=inputs, source=named, digests=keyed.value_digests, ignored=columns
        )
    return Request(
        recipe=recipe,
        key=keyed.key,
        url=url or _default_url(recipe.source, keyed.key, options.part),
        n=n,
        options=options,
        refresh=refresh,
        scope=keyed.scope,
        inputs=inputs,
        restate=restate,
        derived_from=keyed.derived_from,
        gpu_use=keyed.gpu_use,
        is_live=is_live,
        running=keyed.running,
    )


def _checked_n(n: Any) -> int | None:
    if n is None:
        return None
    if not hasattr(n, "__index__"):
        raise UsageError(
            f"n must be a whole number, or None for all of a finite source, got {n!r}. "
            "The arguments go in the order source, n, path."
        )
    return whole_number("n", n, 1)


def _recipe_of(source: Any, options: BuildOptions) -> Recipe:
    return Recipe(
        source=source,
        args=options.args,
        kwargs=dict(options.kwargs),
        seed=options.seed,
        independent=options.independent,
        batched=options.batched,
        signature=options.signature,
        worker_setup=options.worker_setup,
        codecs=options.codecs or {},
    )


def _for_each_made_by(recipe: Recipe) -> ForEach | None:
    """Calls a function that returns `for_each(...)` now, since a plan needs to know its inputs."""
    source = recipe.source
    code = getattr(core_of(source), "__code__", None)
    names = getattr(code, "co_names", ())
    if kind_of(source) is not Kind.FACTORY or not {"for_each", "derive"}.intersection(names):
        return None
    if wants_rng(source, recipe.args, recipe.kwargs):
        return None
    try:
        made = source(*recipe.args, **recipe.kwargs)
    except MaterializeError:
        raise
    except Exception as error:
        raise SourceError(f"{name_of(source)}() raised {error!r}.") from error
    return made if isinstance(made, ForEach) else None


def default_name(source: Any, key: Key, part: tuple[int, int] | None) -> str:
    return f"{_stem(source, part)}-{key.digest[:16]}"


def _stem(source: Any, part: tuple[int, int] | None) -> str:
    name = re.sub(r"[^A-Za-z0-9_]", "", name_of(source))[:60] or "source"
    return f"{name}-part-{part[0]}-of-{part[1]}" if part else name


def _default_url(source: Any, key: Key, part: tuple[int, int] | None) -> str:
    folder = default_root() / default_name(source, key, part)
    if folder.exists():
        return str(folder)
    undeclared = Key({name: one for name, one in key.ingredients.items() if name != SIGNATURE})
    digests = itertools.chain([undeclared.digest], key.released_digests())
    others = (default_root() / f"{_stem(source, part)}-{digest[:16]}" for digest in digests)
    return str(next((one for one in others if _holds_source(Folder(one), key)), folder))


def _holds_source(folder: Folder, key: Key) -> bool:
    with contextlib.suppress(MaterializeError):
        if stored := read_manifest(folder) or folder.read_draft():
            return not key.changes_since(ingredients_of(stored, key), stored.details)
    return False


def ingredients_of(stored: Manifest, key: Key) -> Mapping[str, str]:
    """To compare with `key`. Declaring the signature that was inferred changes no sample."""
    if SIGNATURE not in key.ingredients or SIGNATURE in stored.ingredients or not stored.schema:
        return stored.ingredients
    specs = tuple(Spec(field.dtype, field.shape) for field in stored.schema.fields)
    inferred = signature_ingredient(Signature(stored.schema.tree, specs))
    return {**stored.ingredients, SIGNATURE: inferred}


def _check_source(recipe: Recipe, n: int | None, options: BuildOptions) -> None:
    source, kind = recipe.source, kind_of(recipe.source)
    if kind.is_called:
        wants_rng(source, recipe.args, recipe.kwargs)
    elif kind in (Kind.INDEXED, Kind.FOR_EACH):
        wants_rng(source.fn, (0, *recipe.args), recipe.kwargs)
    elif recipe.args or recipe.kwargs:
        raise UsageError(f"args= and kwargs= need a function to call, got {type(source).__name__}.")
    if kind is Kind.ITERATOR and recipe.independent:
        raise UsageError(
            "independent=True needs to start the generator in each worker. Pass the generator "
            "function without calling it, and its arguments as args= or kwargs=."
        )
    if kind is Kind.INDEXED and n is None and source.length is None:
        raise endless_error()
    if not kind.has_index and kind is not Kind.FACTORY:
        if recipe.independent and n is None:
            raise endless_error()
        if not recipe.independent:
            refuse_for_ordered_source(options)
