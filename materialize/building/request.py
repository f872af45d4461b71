"""Checks the arguments of a build, before anything runs."""

import contextlib
import os
import re
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import humanfriendly

from materialize.errors import UsageError
from materialize.keys.key import Key, SourceKey
from materialize.limits import flag, whole_number
from materialize.schema.signature import parse_signature
from materialize.sources.kinds import Kind, kind_of, name_of, wants_rng
from materialize.sources.recipe import Recipe
from materialize.storage.manifest import Format
from materialize.storage.stores import PathLike, default_root, open_store

OnStale = Literal["error", "rebuild", "reuse"]
SHARD_BYTES = 2 << 30


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    key: Key
    url: str
    n: int | None
    format: Format | None
    workers: int | None
    on_stale: OnStale
    progress: bool | None
    shard_bytes: int
    refresh: bool
    # Entered while the source runs in this process.
    running: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


def ordered_error(workers: int) -> UsageError:
    return UsageError(
        f"workers={workers} needs a source that can be split, and copies of an ordered one would "
        "all give the same samples. Pass independent=True if every sample is an independent "
        "random draw, or use indexed(fn) if sample i can be made on its own."
    )


def endless_error() -> UsageError:
    return UsageError("n=None means all of a finite source, and this one has no end. Give n.")


def one_of(name: str, value: Any, options: Any) -> Any:
    if value not in typing.get_args(options):
        raise UsageError(f"{name} must be one of {typing.get_args(options)}, got {value!r}.")
    return value


def size_in_bytes(name: str, size: int | str) -> int:
    if isinstance(size, str):
        with contextlib.suppress(humanfriendly.InvalidSize, ValueError):
            # humanfriendly would read any word that begins like a unit, such as "5 months".
            if re.fullmatch(r"\s*[\d.]+\s*([kmgt]i?)?b?\s*", size, re.IGNORECASE):
                return whole_number(name, humanfriendly.parse_size(size), 0, 2**62)
        raise UsageError(f"{name} must be a size such as 1000000 or '1.5GB', got {size!r}.")
    return whole_number(name, size, 0, 2**62)


def make_request(
    source: Any,
    n: int | None,
    path: PathLike | None = None,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    format: Format | None = None,
    seed: int = 0,
    independent: bool = False,
    workers: int | None = None,
    batched: bool | None = None,
    signature: Any = None,
    version: str | int | None = None,
    depends_on: PathLike | Iterable[PathLike] | None = None,
    on_stale: OnStale = "error",
    progress: bool | None = None,
    shard_size: int | str | None = None,
    refresh: bool = False,
) -> Request:
    n = None if n is None else whole_number("n", n, 1)
    workers = None if workers is None else whole_number("workers", workers, 1, 4096)
    args, kwargs = () if args is None else args, {} if kwargs is None else kwargs
    if not isinstance(args, tuple | list):
        raise UsageError(f"args must be a tuple, got {type(args).__name__}. Write args=(x,).")
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise UsageError(f"kwargs must be a dict of names to values, got {kwargs!r}.")
    if not isinstance(version, str | int | float | None):
        raise UsageError(f"version must be a label such as '2', got {version!r}.")
    recipe = Recipe(
        source=source,
        args=tuple(args),
        kwargs=dict(kwargs),
        seed=whole_number("seed", seed, 0, 2**128),
        independent=flag("independent", independent),
        batched=None if batched is None else flag("batched", batched),
        signature=None if signature is None else parse_signature(signature),
    )
    _check_source(recipe, n, workers)
    if flag("refresh", refresh) and n is None:
        raise UsageError("refresh=True needs n, the size of the window.")
    format = None if format is None else one_of("format", format, Format)
    on_stale = one_of("on_stale", on_stale, OnStale)
    progress = None if progress is None else flag("progress", progress)
    shard_bytes = SHARD_BYTES if shard_size is None else size_in_bytes("shard_size", shard_size)
    url = "" if path is None else open_store(path).url

    keyed = SourceKey(recipe, None if version is None else str(version), _paths(depends_on), url)
    name = re.sub(r"[^A-Za-z0-9_]", "", name_of(source))[:60] or "source"
    url = url or str(default_root() / f"{name}-{keyed.key.digest[:16]}")
    return Request(
        keyed.recipe,
        keyed.key,
        url,
        n,
        format,
        workers,
        on_stale,
        progress,
        shard_bytes,
        refresh,
        keyed.running,
    )


def _check_source(recipe: Recipe, n: int | None, workers: int | None) -> None:
    source, kind = recipe.source, kind_of(recipe.source)
    if kind.is_called:
        wants_rng(source, recipe.args, recipe.kwargs)
    elif kind is Kind.INDEXED:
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
        if not recipe.independent and workers is not None and workers > 1:
            raise ordered_error(workers)


def _paths(depends_on: Any) -> list[Path]:
    if isinstance(depends_on, str | os.PathLike):
        depends_on = [depends_on]
    try:
        # A set or a glob has no order of its own.
        ordered = depends_on if isinstance(depends_on, list | tuple) else sorted(depends_on or ())
        return [Path(path).expanduser() for path in ordered]
    except TypeError:
        raise UsageError(f"depends_on must be paths of files or folders: {depends_on!r}.") from None
