"""A running copy of a source, which draws and encodes items, and names them in its errors."""

import contextlib
import itertools
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from materialize.errors import MaterializeError, SampleError, SourceError, warn
from materialize.limits import BATCH_BITS
from materialize.schema.samples import Encoded, encode
from materialize.schema.tree import Unstorable
from materialize.sources.adapters import Exhausted
from materialize.sources.adapting import adapter_for
from materialize.sources.batches import refuse_list_of_samples
from materialize.sources.recipe import Recipe
from materialize.sources.seeding import Seeder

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
        # Items that `peek` has begun.
        self._held: dict[int, Iterator[Encoded]] = {}
        with _blamed("while starting"):
            self._seeder = Seeder(recipe.seed, recipe.mentions, recipe.modules)
            try:
                with self._seeder.turn:
                    self._seeder.start()
                    self.adapter = adapter_for(recipe, self._seeder)
            except BaseException:
                self.close()
                raise
        self.batched = self.adapter.yields_batches if recipe.batched is None else recipe.batched

    def __enter__(self: _Open) -> _Open:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def each_sample(self, item: int) -> Iterator[Encoded]:
        """Yields an item's samples, as they are made if the source is lazy."""
        held = self._held.pop(item, None)
        return self._draw(item) if held is None else held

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

    def samples(self, item: int) -> list[Encoded]:
        """Draws an item whole. Raises `Exhausted` past the end of an ordered source."""
        if self.adapter.lazy:
            return list(self._draw(item))
        return self._step(item, lambda: self._encode(self.adapter.draw(item)))

    def _draw(self, item: int) -> Iterator[Encoded]:
        if not self.adapter.lazy:
            yield from self.samples(item)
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
                yield from samples

    def _step(self, item: int, make: Callable[[], list[Encoded]]) -> list[Encoded]:
        samples: list[Encoded] = self._guarded(item, make)
        self._pass_on_warnings(samples)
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
        if drawn is None and self.adapter.may_give_none:
            return []
        if self.batched and not self.adapter.yields_batches and not self.recipe.signature:
            refuse_list_of_samples(drawn)
        return encode(drawn, self.recipe.signature, self.batched, self.recipe.codecs)

    def _pass_on_warnings(self, samples: list[Encoded]) -> None:
        for sample in samples:
            for text in sample.warnings:
                if text not in self._warned:
                    self._warned.add(text)
                    warn(text)

    def close(self) -> None:
        """Puts the caller's random state, and the source's own generators, back as they were."""
        self._held.clear()
        self._seeder.close()

    def name(self, item: int) -> str:
        """The item, as a message calls it."""
        if self.adapter.lazy:
            return f"input {self.adapter.id_of(item)!r}"
        return f"{'batch' if self.batched else 'sample'} {item}"
