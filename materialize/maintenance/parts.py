"""Checks that some folders hold every part of one build, each once and finished."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import msgspec

from materialize.building.planning.staleness import describe
from materialize.cache import finished_manifest
from materialize.cache.local_copy import open_for_python
from materialize.errors import UsageError
from materialize.keys.key import Key
from materialize.storage.manifest import Manifest
from materialize.storage.places import PathLike
from materialize.storage.records import Inputs, Part
from materialize.storage.stores import Store

_NAMED_PARTS = 20


@dataclass(frozen=True)
class StoredPart:
    store: Store
    manifest: Manifest
    part: Part

    def __str__(self) -> str:
        return f"{self.part} at {self.store.url}"


def checked_parts(paths: Iterable[PathLike]) -> list[StoredPart]:
    """The parts in their order."""
    if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable):
        raise UsageError(f"merge takes a list of the parts' folders, got {paths!r}.")
    parts = sorted(map(_open, paths), key=lambda stored: stored.part.index)
    if not parts:
        raise UsageError("merge was given no parts. Check the list of their folders.")
    for earlier, later in itertools.pairwise(parts):
        if differences := _differences(parts[0], later):
            raise UsageError(
                f"The {later} is of another build than the {parts[0]}:{describe(differences)}\n"
                "Build every part from the same source, inputs and options."
            )
        if later.part.index == earlier.part.index:
            raise UsageError(
                f"{later.part} is given twice: at {earlier.store.url} and at {later.store.url}. "
                "Leave one out."
            )
    _refuse_missing(parts)
    _refuse_gaps(parts)
    return parts


def _open(path: PathLike) -> StoredPart:
    store = open_for_python(path)
    manifest = finished_manifest(store)
    if manifest.part is None:
        raise UsageError(
            f"{store.url} holds a whole cache, not a part. Give only folders that were built "
            "with part=. To read whole caches as one, use concat()."
        )
    return StoredPart(store, manifest, manifest.part)


def _differences(one: StoredPart, other: StoredPart) -> list[str]:
    first, second = one.manifest, other.manifest
    changes = Key(second.ingredients, second.details).changes_since(
        first.ingredients, first.details
    )
    if one.part.count != other.part.count:
        changes.append(f"it is one of {other.part.count} parts, not of {one.part.count}")
    if one.part.n != other.part.n:
        changes.append(f"it was built for n={other.part.n}, not n={one.part.n}")
    if (first.inputs and first.inputs.values) != (second.inputs and second.inputs.values):
        changes.append("its list of inputs differs")
    if first.count and second.count and first.schema and second.schema:
        changes += ["its codecs differ"] * (first.schema.codecs != second.schema.codecs)
    return changes


def _refuse_missing(parts: Sequence[StoredPart]) -> None:
    count = parts[0].part.count
    present = {stored.part.index for stored in parts}
    missing = (f"{index}/{count}" for index in range(count) if index not in present)
    named = list(itertools.islice(missing, _NAMED_PARTS))
    if named:
        which = f"part {named[0]} is" if len(named) == 1 else f"parts {', '.join(named)} are"
        raise UsageError(
            f"Only {len(parts)} of {count} parts were given: {which} missing. "
            "Build what is missing, and give every part's folder."
        )


def _refuse_gaps(parts: Sequence[StoredPart]) -> None:
    """Parts of a source whose length or batches differ between machines do not meet."""
    for earlier, later in itertools.pairwise(parts):
        if (earlier.part.stop, earlier.part.length) != (later.part.first, later.part.length):
            raise UsageError(
                f"The {later} does not begin where the {earlier} ends. The source's length or "
                "batch size differed between them. Build them again from the same data."
            )


def joined_inputs(parts: Sequence[StoredPart]) -> Inputs | None:
    """Each part has hashed the files of its own share."""
    files: list[str] = []
    for stored in parts:
        if stored.manifest.inputs:
            files += stored.manifest.inputs.files[stored.part.first : stored.part.stop]
    inputs = parts[0].manifest.inputs
    if inputs and len(files) != len(inputs.ids):
        raise UsageError("The parts do not cover their inputs. Build them again.")
    return inputs and msgspec.structs.replace(inputs, files=tuple(files))


def joined_reads(
    parts: Sequence[StoredPart], record_of: Callable[[Manifest], dict[str, str]]
) -> dict[str, str]:
    """The files that any part read. They must all have read the same content."""
    joined: dict[str, str] = {}
    for stored in parts:
        for name, content in record_of(stored.manifest).items():
            if joined.setdefault(name, content) != content:
                raise UsageError(
                    f"The {stored} read another version of {name} than an earlier part did. "
                    "Build every part from the same files."
                )
    return dict(sorted(joined.items()))
