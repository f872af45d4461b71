"""Counts a cache's labels for `info`, and chooses samples by them for `preview`."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from materialize.errors import UsageError
from materialize.reading.arrays import ArrayReader, field_number
from materialize.sampling.indices import Indices, checked_indices
from materialize.schema.fields import Field, numpy_dtype

# Past this many values, of all fields together, counts are estimated from a part of the cache.
_MOST_VALUES_READ = 1_000_000
# That part is short runs of samples, spread evenly, since a cache may lie slide by slide.
_RUNS, _RUN_LENGTH = 1000, 20
_MOST_CLASSES = 2000
_LONGEST_TEXT = 200
_LONGEST_ONE_HOT = 64
_TRIAL_SAMPLES = 64

# The search stops when it has found enough, so it goes in steps.
_STEP_SAMPLES = 1 << 16
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


class Counts(NamedTuple):
    # By field, how many of the samples that were read have each value, the commonest first.
    of_field: dict[str, dict[str, int]]
    samples_read: int


def label_counts(reader: ArrayReader) -> Counts:
    total, names = reader.ends[-1], reader.schema.tree.names()
    candidates = [
        number
        for number, field in enumerate(reader.schema.fields)
        if _could_be_label(field) and _begins_like_labels(reader, number)
    ]
    positions = _positions(total, len(candidates))
    of_field = {}
    for number in candidates:
        column = reader.stacked(positions, [number])[0]
        has_rows = column[:1].size > 1
        if has_rows and not _is_one_hot(column):
            continue
        values = column.argmax(1) if has_rows else column.ravel()
        counter = collections.Counter(values.tolist())
        repeats = len(counter) < len(positions)
        if repeats and len(counter) <= _MOST_CLASSES and all(map(_is_label, counter)):
            ranked = sorted(counter.items(), key=lambda item: (-item[1], item[0]))
            of_field[names[number]] = {_text(value): count for value, count in ranked}
    return Counts(of_field, len(positions))


def _could_be_label(field: Field) -> bool:
    if field.dtype == "string":
        return not field.shape
    if field.dtype.startswith("complex") or field.varies or len(field.shape) > 1:
        return False
    return all(size and size <= _LONGEST_ONE_HOT for size in field.shape)


def _begins_like_labels(reader: ArrayReader, number: int) -> bool:
    """Rules out image files, measurements and embeddings, before many of them are read."""
    total = reader.ends[-1]
    spread = list(range(0, total, -(-total // _TRIAL_SAMPLES)))
    # One value first, since each may be large.
    for positions in ([0], spread):
        (values,) = reader.stacked(positions, [number])
        if values[:1].size > 1:
            could_be = _is_one_hot(values)
        else:
            could_be = all(map(_is_label, values.ravel().tolist()))
        if not could_be:
            return False
    return True


def _positions(total: int, fields: int) -> Indices:
    if total * fields <= _MOST_VALUES_READ or total <= _RUNS * _RUN_LENGTH:
        return np.arange(total if fields else 0)
    stretch = total // _RUNS
    # At random within each stretch, or a cache whose labels repeat in a cycle could mislead.
    offsets = np.random.default_rng(0).integers(0, stretch - _RUN_LENGTH + 1, _RUNS)
    starts = np.arange(_RUNS) * total // _RUNS + offsets
    return (starts[:, None] + np.arange(_RUN_LENGTH)).ravel()


def _is_one_hot(rows: Any) -> bool:
    return bool(((rows == 0) | (rows == 1)).all() and ((rows == 1).sum(1) == 1).all())


def _is_label(value: Any) -> bool:
    if isinstance(value, bytes):
        return len(value) <= _LONGEST_TEXT
    return float(value).is_integer()


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value if isinstance(value, bool) else int(value))


class _Condition(NamedTuple):
    field: int
    value: Any


def choose(
    reader: ArrayReader, count: int, *, indices: Sequence[int], where: Sequence[str], random: bool
) -> list[int]:
    """Up to `count` positions: of `indices` if there are any, that meet every FIELD=VALUE."""
    total = reader.ends[-1]
    conditions = [_condition(reader, text) for text in where]
    rng = np.random.default_rng()
    if indices:
        chosen = _matching(reader, conditions, checked_indices(indices, total))
    elif conditions:
        chosen = _search(reader, conditions, enough=total if random else count)
    elif random:
        chosen = np.sort(rng.choice(total, min(count, total), replace=False))
    else:
        chosen = np.arange(min(count, total))
    if not len(chosen):
        among = "None of those samples" if indices else "No sample"
        raise UsageError(
            f"{among} has {' and '.join(where)}. `materialize info` lists the labels' values."
        )
    if random and len(chosen) > count:
        chosen = np.sort(rng.choice(chosen, count, replace=False))
    positions: list[int] = chosen[:count].tolist()
    return positions


def _search(reader: ArrayReader, conditions: list[_Condition], enough: int) -> Indices:
    found, count = [], 0
    for positions in _steps(reader.ends[-1]):
        found.append(_matching(reader, conditions, positions))
        count += len(found[-1])
        if count >= enough:
            break
    return np.concatenate(found)


def _steps(total: int) -> Iterator[Indices]:
    for start in range(0, total, _STEP_SAMPLES):
        yield np.arange(start, min(start + _STEP_SAMPLES, total))


def _matching(reader: ArrayReader, conditions: list[_Condition], positions: Indices) -> Indices:
    for field, value in conditions:
        column = reader.stacked(positions, [field])[0]
        is_one_hot = column.ndim == 2 and column.shape[1] > 1
        matches = column[:, value] == 1 if is_one_hot else column.ravel() == value
        positions = positions[matches]
    return positions


def _condition(reader: ArrayReader, text: str) -> _Condition:
    name, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"--where takes FIELD=VALUE, such as label=1, got {text!r}.")
    number = field_number(reader.schema, name)
    field = reader.schema.fields[number]
    is_row_of_numbers = len(field.shape) == 1 and field.shape[0] and field.dtype != "string"
    if field.shape and not is_row_of_numbers:
        raise UsageError(
            f"--where needs a field with one value for each sample, or a one-hot label, and "
            f"{name!r} is {field}."
        )
    try:
        return _Condition(number, _parsed(field, value))
    except (KeyError, IndexError, ValueError, OverflowError):
        raise UsageError(
            f"--where {text}: {name!r} is {field} and cannot be {value!r}, so no sample can match. "
            "Give one value after one =, as in label=1."
        ) from None


def _parsed(field: Field, text: str) -> Any:
    """The value as the field would hold it, or for a one-hot label the number of the class."""
    if field.dtype == "string":
        return np.array(text.encode("utf-8", "surrogateescape"), object)
    if field.shape not in ((), (1,)):
        return range(field.shape[0] or 0)[int(text)]
    if field.dtype == "bool":
        return _TRUTH[text.lower()]
    if "int" in field.dtype:
        return int(text)
    return np.array(float(text), numpy_dtype(field.dtype))
