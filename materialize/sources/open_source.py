"""A running copy of a source: starts it, draws and encodes items, and names them in its errors."""

import contextlib
import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from materialize.errors import MaterializeError, SampleError, SourceError, UsageError, warn
from materialize.limits import BATCH_BITS
from materialize.schema.samples import Encoded, encode
from materialize.schema.tree import Unstorable, flatten
from materialize.sources.adapters import (
    Adapter,
    ByIndex,
    EachInput,
    Epochs,
    Exhausted,
    History,
    ImageFlow,
    Independent,
    Ordered,
    Rows,
    history_of,
)
from materialize.sources.kinds import Kind, is_image_flow, kind_of, name_of, wants_rng
from materialize.sources.recipe import Recipe
from materialize.sources.seeding import Seeder, Unseeded
from materialize.text import counted

WORK_IS_KEPT = "\nFinished samples are kept."
_NOTHING = object()
_Open = TypeVar("_Open", bound="OpenSource")


@contextlib.contextmanager
def _blamed(when: str) -> Iterator[None]:
    try:
        yield
    except MaterializeError:
        raise
    except Exception as error:
        raise _source_error(when, error) from error


def _source_error(when: str, error: BaseException) -> SourceError:
    summary = "".join(traceback.format_exception_only(error)).strip()
    return SourceError(f"The source raised {when}: {summary}{WORK_IS_KEPT}")


def _raising(error: Exception) -> Iterator[Encoded]:
    yield from ()
    raise error


def prepare_process(recipe: Recipe) -> None:
    """Runs the user's `worker_setup`, which comes before any copy of the source."""
    if recipe.worker_setup:
        try:
            recipe.worker_setup()
        except Exception as error:
            raise SourceError(f"worker_setup raised {error!r}.") from error


class OpenSource:
    """One running copy of a source.

    Several may be open in one process, in any threads: each draws what it would draw alone.
    Until `close`, or the end of a `with` block, the process's random generators are the source's.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._warned: set[str] = set()
        self.unseeded: Unseeded | None = None
        self._has_drawn = False
        # Items that `peek` has begun.
        self._held: dict[int, Iterator[Encoded]] = {}
        # Items that are in the middle of a batch.
        self._ready: set[int] = set()
        with _blamed("while starting"):
            self._seeder = Seeder(recipe.seed, recipe.mentions, recipe.modules)
            try:
                with self._seeder.turn:
                    self._seeder.start()
                    self.adapter = _adapter_for(recipe, self._seeder)
            except BaseException:
                self.close()
                raise
        self.batched = self.adapter.yields_batches if recipe.batched is None else recipe.batched

    def __enter__(self: _Open) -> _Open:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def each_sample(self, item: int) -> Iterator[Encoded]:
        """Yields an item's samples as they are made. Past an ordered source's end: `Exhausted`."""
        held = self._held.pop(item, None)
        if held is not None:
            return held
        self._ready.discard(item)
        return self._draw(item)

    def has_sample_ready(self, item: int) -> bool:
        """Whether the next of `each_sample(item)` comes without running the source."""
        return item in self._ready

    def peek(self, item: int) -> Encoded | None:
        """An item's first sample. The next `each_sample(item)` goes on from this draw."""
        samples = self.each_sample(item)
        try:
            first = list(itertools.islice(samples, 1))
        except Exception as error:
            self._held[item] = _raising(error)
            raise
        self._held[item] = itertools.chain(first, samples)
        return first[0] if first else None

    def holds(self, item: int) -> bool:
        return item in self._held

    def _draw(self, item: int) -> Iterator[Encoded]:
        if not self.adapter.lazy:
            yield from self._step(item, lambda: self._encode(self.adapter.draw(item)))
            return
        made = self._guarded(item, lambda: self.adapter.draw(item))

        def encode_next() -> list[Encoded]:
            drawn = next(made, _NOTHING)
            if drawn is _NOTHING:
                raise Exhausted
            return self._encode(drawn)

        count = 0
        with contextlib.suppress(Exhausted):
            while True:
                samples = self._step(item, encode_next)
                count += len(samples)
                if count >> BATCH_BITS:
                    raise SampleError(
                        f"Cannot store {self.name(item)}: it gives more than "
                        f"{2**BATCH_BITS - 1:,} samples. Make the function end, or split the input."
                    )
                for taken, sample in enumerate(samples, 1):
                    if taken < len(samples):
                        self._ready.add(item)
                    else:
                        self._ready.discard(item)
                    yield sample

    def _step(self, item: int, make: Callable[[], list[Encoded]]) -> list[Encoded]:
        samples: list[Encoded] = self._guarded(item, make)
        self._pass_on_warnings(samples)
        self._look_for_unseeded()
        return samples

    def _guarded(self, item: int, run: Callable[[], Any]) -> Any:
        """Runs the user's code in this copy's turn, and names the item in any error."""
        try:
            with self._seeder.turn:
                return run()
        except Unstorable as problem:
            raise SampleError(f"Cannot store {self.name(item)}: {problem}") from None
        except (Exhausted, MaterializeError):
            raise
        except (Exception, SystemExit) as error:
            raise _source_error(f"at {self.name(item)}", error) from error

    def _encode(self, drawn: Any) -> list[Encoded]:
        if type(drawn) is Rows:
            return self._encode_rows(drawn)
        if drawn is None and self.adapter.may_give_none:
            return []
        if self.batched and not self.adapter.yields_batches and not self.recipe.signature:
            _refuse_list_of_samples(drawn)
        return encode(drawn, self.recipe.signature, self.batched, self.recipe.codecs)

    def _encode_rows(self, rows: Rows) -> list[Encoded]:
        returned, signature, codecs = rows.returned, self.recipe.signature, self.recipe.codecs
        if isinstance(returned, list | Iterator):
            samples = [one for row in returned for one in encode(row, signature, False, codecs)]
        else:
            samples = [] if returned is None else encode(returned, signature, True, codecs)
        if len(samples) != rows.count:
            raise Unstorable(
                f"{name_of(self.recipe.source)}() returned {counted(len(samples), 'row')} for a "
                f"batch of {rows.count:,}. With batch_size=, return a row for each sample. Without "
                "it, the function gets all of an input's samples, and may yield any number."
            )
        return samples

    def _pass_on_warnings(self, samples: list[Encoded]) -> None:
        for sample in samples:
            for text in sample.warnings:
                if text not in self._warned:
                    self._warned.add(text)
                    warn(text)

    def _look_for_unseeded(self) -> None:
        is_first_draw, self._has_drawn = not self._has_drawn, True
        if (found := self._seeder.take_unseeded()) and not self.unseeded:
            self.unseeded = found
            # The checks make a first sample twice, and so can name its fields as well.
            if found.is_a_librarys or not is_first_draw:
                warn(found.warning)

    def close(self) -> None:
        """Puts the caller's random state, and the source's own generators, back as they were."""
        self._held.clear()
        self._seeder.close()

    def name(self, item: int) -> str:
        """The item, as a message calls it."""
        if self.adapter.lazy:
            return f"input {self.adapter.id_of(item)!r}"
        return f"{'batch' if self.batched else 'sample'} {item}"


def _adapter_for(recipe: Recipe, seeder: Seeder) -> Adapter:
    """Runs the user's code, so call it in the seeder's turn."""
    opened = _call(recipe, seeder)
    kind = _kind_returned(recipe.source, opened)
    if kind is Kind.FOR_EACH:
        return _for_inputs(recipe, opened, seeder)
    if kind.has_index:
        seeder.take_over(opened, recipe.args, recipe.kwargs)
        return _by_index(recipe, opened, kind, seeder)
    if recipe.independent:
        # The first start uses what was just opened, so that set-up is not paid twice.
        return Independent(
            iter(opened), lambda: iter(_call(recipe, seeder)), seeder, recipe.may_skip
        )
    if kind is Kind.ITERATOR and opened is recipe.source:
        history = history_of(opened)
        # With the same seed again, a generator that goes on would repeat its first samples.
        seeder.reseed("set-up", history.drawn)
        seeder.seed_the_unseeded(opened)
        return Ordered(opened, history, recipe.start)
    seeder.seed_the_unseeded(opened, recipe.source, recipe.args, recipe.kwargs)
    return Ordered(iter(opened), History(), 0)


def _call(recipe: Recipe, seeder: Seeder) -> Any:
    source, args, kwargs = recipe.source, recipe.args, recipe.kwargs
    if recipe.unseeded:
        # The set-up and the first sample draw from these before the rest are taken over.
        found = enumerate(recipe.own_generators())
        seeder.take_over(*(own.generator for place, own in found if place in recipe.unseeded))
        seeder.reseed("set-up")
    if not kind_of(source).is_called:
        return source
    if wants_rng(source, args, kwargs):
        kwargs = {**kwargs, "rng": seeder.rng}
    return source(*args, **kwargs)


def _for_inputs(recipe: Recipe, opened: Any, seeder: Seeder) -> Adapter:
    if opened is not recipe.source:
        raise UsageError(
            f"{name_of(recipe.source)}() returned for_each(...), whose inputs must be known "
            "before a build starts. Call it yourself, and pass what it returns."
        )
    seeder.take_over(opened.fn, recipe.args, recipe.kwargs)
    return EachInput(opened, _bound(opened.fn, recipe.args, recipe.kwargs, seeder), seeder)


def _by_index(recipe: Recipe, opened: Any, kind: Kind, seeder: Seeder) -> Adapter:
    if kind is Kind.KERAS:
        return (ImageFlow if is_image_flow(opened) else Epochs)(opened, seeder)
    if kind is Kind.SEQUENCE:
        adapter = ByIndex(opened.__getitem__, len(opened), seeder)
        adapter.in_memory = isinstance(opened, list | tuple | range | np.ndarray)
        return adapter
    # If a function returned this source, the arguments were that function's.
    args, kwargs = (recipe.args, recipe.kwargs) if opened is recipe.source else ((), {})
    adapter = ByIndex(_bound(opened.fn, args, kwargs, seeder), opened.length, seeder)
    adapter.may_give_none = True
    return adapter


def _bound(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], seeder: Seeder
) -> Callable[[Any], Any]:
    """`fn` as a function of its first argument alone."""
    if not wants_rng(fn, (0, *args), kwargs):
        return lambda first: fn(first, *args, **kwargs)

    def with_rng(first: Any) -> Any:
        # A new generator, since `rng.spawn` ignores a reseeding in place.
        rng = np.random.default_rng(seeder.rng.bit_generator.random_raw(2))
        return fn(first, *args, **kwargs, rng=rng)

    return with_rng


def _kind_returned(source: Any, opened: Any) -> Kind:
    with contextlib.suppress(UsageError):
        kind = kind_of(opened)
        # A function that returns one sample would otherwise have its fields taken for samples.
        if not kind.is_called and (opened is source or not isinstance(opened, tuple)):
            return kind
    raise UsageError(
        f"{name_of(source)}() returned a {type(opened).__name__}, not a source of samples. "
        "Make it yield samples; if it makes one sample, pass indexed(lambda i: ...)."
    )


def _refuse_list_of_samples(drawn: Any) -> None:
    if isinstance(drawn, list) and drawn and _holds_samples(drawn):
        raise Unstorable(
            f"it is a list of {counted(len(drawn), 'sample')}, and batched=True expects one "
            "sample's fields, each with a batch dimension. To store every sample of the list, use "
            "for_each(inputs, fn), where fn returns the list. If it is a batch, yield a tuple."
        )


def _holds_samples(parts: list[Any]) -> bool:
    if all(isinstance(part, Mapping) for part in parts):
        return all(part.keys() == parts[0].keys() for part in parts)
    # Two tuples may well be a batch's inputs and its targets.
    if len(parts) > 2 and all(isinstance(part, tuple) for part in parts):
        # Tuples of numbers or of text make up one field, whose rows are the samples.
        is_one_field = flatten(parts)[0].kind == "field"
        return not is_one_field and len({len(part) for part in parts}) == 1
    return False
