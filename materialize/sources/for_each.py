"""A source that takes inputs one by one, and yields any number of samples from each."""

import itertools
import math
import numbers
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Protocol

from materialize.errors import UsageError
from materialize.limits import MAX_INPUTS
from materialize.text import counted, valid_unicode

# A column's name or position, or a function of the input.
Picker = str | int | Callable[[Any], Any]
# Inputs of these types are their own ids.
_NAMES = (str, numbers.Integral, os.PathLike)


_NO_FILES = "none"


@dataclass(frozen=True, repr=False)
class ForEach:
    inputs: Sequence[Any]
    fn: Callable[..., Any]
    # None where an input has no name but its value.
    ids: Sequence[int | str | None]
    files: Sequence[tuple[str, ...]]
    # Filled in by a request: the text that seeds each input, the hashes of its files, and whether
    # passes follow the first.
    seeds: Sequence[str] = ()
    file_hashes: Sequence[str] = ()
    cycles: bool = False

    def __repr__(self) -> str:
        return f"for_each({counted(len(self.inputs), 'input')}, {self.fn!r})"


class Feed(Protocol):
    """The other cache of a `derive` source."""

    batch_size: int | None
    snapshot: str
    # Where its files lie, a hash of the structure of its samples, and details for the key.
    places: tuple[str, ...]
    layout: str
    details: dict[str, str]

    def samples(self, position: int) -> Any:
        """A view of one input's samples."""

    def batch_reader(self) -> Callable[[int], Iterator[tuple[Any, int]]]:
        """A function from an input's position to its batches, each with its number of samples."""


@dataclass(frozen=True, repr=False, kw_only=True)
class Derived(ForEach):
    """An input has no value but its id. Its samples in the feed count as a listed file would."""

    feed: Feed

    def __repr__(self) -> str:
        return f"derive({counted(len(self.inputs), 'input')} of {self.feed.places[0]}, {self.fn!r})"


def for_each(
    inputs: Iterable[Any],
    fn: Callable[..., Iterable[Any]],
    *,
    id: Picker | None = None,
    files: Picker | Sequence[Picker] | None = None,
) -> ForEach:
    """Makes a source of what `fn(input)` or `fn(input, rng)` yields, input after input.

    Inputs are made on every core, and only the new and changed ones are ever made again. `inputs`
    is a sequence, or a data frame whose rows arrive as dicts. `id` names an input and seeds it,
    and `files` gives the path or paths that it reads. Each is a column or a function, and `files`
    may be a list of those.

        source = for_each(slides, crops_of, id="slide_id", files="path")
    """
    if not callable(fn):
        raise UsageError(
            f"for_each(inputs, fn) takes a function of one input second, got {type(fn).__name__}."
        )
    rows = _rows(inputs, id)
    if id is None:
        ids = [as_id(row) if isinstance(row, _NAMES) else None for row in rows]
    else:
        ids = [_checked_id(value, at) for at, value in enumerate(_picked(rows, "id", id))]
    refuse_repeated(ids, ids)
    pickers: Any = files if isinstance(files, list | tuple) else [] if files is None else [files]
    paths: list[tuple[str, ...]] = [()] * len(rows)
    for picker in pickers:
        for at, value in enumerate(_picked(rows, "files", picker)):
            paths[at] += _as_paths(value, at)
    # Files that come later must not pass for ones that were there, and only now are listed.
    hashes = [_NO_FILES] * len(rows) if pickers and not any(paths) else ()
    return ForEach(rows, fn, ids, paths, file_hashes=hashes)


def _rows(inputs: Any, id: Picker | None) -> list[Any]:
    if isinstance(inputs, str | bytes | os.PathLike | Mapping | Set) or not _is_iterable(inputs):
        raise UsageError(
            f"for_each takes a list or a data frame of inputs, got a {type(inputs).__name__}. "
            "Pass something with an order, such as sorted(folder.glob('*.svs'))."
        )
    if hasattr(inputs, "__len__") and len(inputs) > MAX_INPUTS:
        raise _too_many()
    rows = list(itertools.islice(each_row(inputs, id), MAX_INPUTS + 1))
    if len(rows) > MAX_INPUTS:
        raise _too_many()
    if not rows:
        raise UsageError("for_each was given no inputs. Check the table or the list of files.")
    return rows


def _is_iterable(value: Any) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _too_many() -> UsageError:
    return UsageError(
        f"for_each takes up to {MAX_INPUTS:,} inputs. Group them, or use indexed(fn, length)."
    )


def each_row(inputs: Any, id: Picker | None) -> Any:
    """Knows the data frames of pandas, Polars and Arrow by their methods."""
    if hasattr(inputs, "to_dicts"):
        return inputs.to_dicts()
    if hasattr(inputs, "to_pylist"):
        return inputs.to_pylist()
    if not (hasattr(inputs, "columns") and hasattr(inputs, "to_dict")):
        return inputs
    if inputs.columns.has_duplicates:
        repeated = inputs.columns[inputs.columns.duplicated()][0]
        raise UsageError(f"The inputs have two columns named {repeated!r}. Rename or drop one.")
    if id is not None and id in inputs.index.names and id not in inputs.columns:
        inputs = inputs.reset_index()
    return inputs.to_dict("records")


def _picked(rows: list[Any], option: str, picker: Picker) -> list[Any]:
    if not callable(picker) and not isinstance(picker, str | int):
        raise UsageError(f"{option} must be a column's name or a function, got {picker!r}.")
    values = []
    for at, row in enumerate(rows):
        if not callable(picker):
            values.append(_column(row, at, option, picker))
            continue
        try:
            values.append(picker(row))
        except Exception as error:
            raise UsageError(f"{option}= raised {error!r} for input {at}: {row!r:.200}") from error
    return values


def _column(row: Any, at: int, option: str, name: str | int) -> Any:
    if isinstance(row, str | bytes | os.PathLike):
        raise UsageError(
            f"{option}={name!r} names a column, but input {at} is just {row!r}. "
            f"Pass a function, such as {option}=str."
        )
    try:
        if isinstance(name, str) and not isinstance(row, Mapping) and hasattr(row, name):
            return getattr(row, name)
        return row[name]
    except (LookupError, TypeError, ValueError):
        if isinstance(row, Mapping):
            remedy = f"It has {list(row)}. Check the spelling."
        else:
            remedy = f"It is a {type(row).__name__}. Pass the data frame itself, or a function."
        raise UsageError(
            f"{option}={name!r}, but input {at} has no such column. {remedy}"
        ) from None


def is_blank(value: Any) -> bool:
    """Whether it is what a table has for an empty cell."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def _checked_id(value: Any, at: int) -> int | str:
    if is_blank(value) or (isinstance(value, str) and not value):
        raise UsageError(f"Input {at} has no id: it is {value!r}. Fill it in, or drop the row.")
    name = as_id(value)
    if " at 0x" in str(name):
        raise UsageError(f"The id of input {at} is {name}. Give text or a whole number.")
    return name


def as_id(value: Any) -> int | str:
    if isinstance(value, numbers.Integral) and abs(operator.index(value)) < 2**63:
        return operator.index(value)
    if isinstance(value, float) and value.is_integer():
        # pandas turns a column of ints to floats as soon as one of its cells is empty.
        return as_id(int(value))
    if isinstance(value, tuple):
        return "/".join(str(as_id(part)) for part in value)
    text = os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
    return valid_unicode(text)


def refuse_repeated(keys: Sequence[Any], ids: Sequence[Any]) -> None:
    """Raises if two inputs have the same key, unless it is None. The error shows their id."""
    if len(set(keys)) == len(keys):
        return
    first_at: dict[Any, int] = {}
    for at, key in enumerate(keys):
        if key is not None and first_at.setdefault(key, at) != at:
            raise UsageError(
                f"Inputs {first_at[key]} and {at} have the same id, {ids[at]!r}, so they would "
                "give the same samples. Drop one, or pass an id= that tells them apart."
            )


def _as_paths(value: Any, at: int) -> tuple[str, ...]:
    if is_blank(value):
        return ()
    try:
        listed = [value] if isinstance(value, str | bytes | os.PathLike) else value
        ordered = sorted(listed) if isinstance(listed, Set) else listed
        return tuple(
            os.path.expanduser(os.fsdecode(path)) for path in ordered if not is_blank(path)
        )
    except TypeError:
        raise UsageError(
            f"files= must give a path or a list of them, got {value!r:.200} for input {at}."
        ) from None
