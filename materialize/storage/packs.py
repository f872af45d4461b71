"""How a shard lies in a bucket: cut into packs of neighbouring samples, and those into bundles.

A pack is what Python fetches, by range. It is:

    one int64 for each field: what to add to an offset in the field's file to find it here
    its rows of the table
    each field's values for those rows
    the CRC-32C of all that

A bundle is what a graph fetches: a TFRecord file with a pack in each record. TensorFlow's client
takes at least 64 MiB of each object that it opens, and on a TPU 512 MiB, so objects must be large
and few. To mix well even so, a bundle has packs from all over its shard, in a scattered order.
Release 0.2 made no bundles: each of its packs is an object.

The large fields are cut out of the shard's own files, and what remains of such a file is stored
as `NAME.rest`. The table and the small fields stay whole too, so that a column is cheap to read.

The entry `packs` of a bucket's manifest says how each shard is cut. It describes one place and
not the cache, so `Manifest` leaves it out, and no copy takes it along.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import google_crc32c
import msgspec
import numpy as np

from materialize.errors import UsageError
from materialize.limits import MAX_PACKS, MAX_PACKS_OF_SHARD
from materialize.schema.checksums import GOLDEN
from materialize.storage.block import Block, Count, FileName
from materialize.storage.envelope import unwrapped, wrap
from materialize.storage.formats import masked
from materialize.storage.manifest import Manifest, manifest_from
from materialize.storage.table import GUARD, SIZE, START, Columns, Table, guards

# The folder that holds them.
PACKS = "materialize.packs"
PACK_FILE = r"shard-\d+-[0-9a-f]{12}-\d+-\d+(-of-\d+)?"
REST = ".rest"
# A batch draws on as many inputs as there are packs in memory, so packs are small. Those of a small
# shard are smaller still, so that each host has enough of them.
PACK_BYTES = 1 << 20
_LEAST_PACK_BYTES, _ENOUGH_PACKS = 64 << 10, 512
# A set of bundles shares out one stretch of a shard, which is all of one of the default size.
SET_BUNDLES = 8
SET_BYTES = 2200 << 20
LEAST_BUNDLE_BYTES = 16 << 20
# Fields stay whole as long as they add up to no more than the table, or this share of the shard.
_WHOLE_SHARE = 0.02
_SHIFT_BYTES, _CRC_BYTES = 8, 4
# What TFRecord puts before and after a record.
_RECORD_HEAD, _RECORD_TAIL = 12, 4
# The CRC-32C of any bytes that end with their own, as a pack does.
_CRC_OF_CHECKED = 0x48674BC7

_Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]


class Strip(msgspec.Struct, frozen=True):
    """One field's values in its file, and how they fall to the packs."""

    file: FileName
    start: Count
    # The bytes in each pack, as pairs of a size and how many packs in a row have it.
    sizes: tuple[tuple[Count, _Positive], ...]
    # Whether the packs alone hold them.
    is_cut_out: bool

    @property
    def size(self) -> int:
        return sum(size * packs for size, packs in self.sizes)

    @property
    def stop(self) -> int:
        return self.start + self.size

    @property
    def count(self) -> int:
        return sum(packs for _, packs in self.sizes)

    def pack_sizes(self) -> Table:
        sizes, packs = zip(*self.sizes, strict=True)
        return np.repeat(np.array(sizes, np.int64), packs)

    def edges(self) -> list[int]:
        """Where each pack's values begin in the file, and where the last one's end."""
        return [*itertools.accumulate(self.pack_sizes().tolist(), initial=self.start)]


class Cutting(NamedTuple):
    """Where a shard is cut: into packs of one size, or into as even ones as can be, in bundles."""

    rows: int
    rows_per_pack: int
    packs: int
    bundles: int

    def row_edges(self) -> Table:
        """Each pack's first row, and then the number of rows."""
        numbers = np.arange(self.packs + 1)
        if not self.bundles:
            return np.minimum(numbers * self.rows_per_pack, self.rows)
        # The first packs have a row more. So the bundles of a set differ by one row at most, and
        # hosts can share them out whole.
        each, longer = divmod(self.rows, self.packs)
        return numbers * each + np.minimum(numbers, longer)

    @property
    def is_possible(self) -> bool:
        if not self.bundles:
            return self.rows_per_pack <= self.rows
        has_whole_sets = self.bundles < SET_BUNDLES or self.bundles % SET_BUNDLES == 0
        is_even = 0 < self.packs <= self.rows and self.packs % self.bundles == 0
        return has_whole_sets and is_even and self.rows_per_pack == -(-self.rows // self.packs)


def dealt(packs: int, bundles: int) -> list[Table]:
    """The numbers of each bundle's packs, in the order in which they lie there."""
    in_a_set = min(bundles, SET_BUNDLES)
    sets = np.array_split(np.arange(packs), bundles // in_a_set)
    hands = [numbers[first::in_a_set] for numbers in sets for first in range(in_a_set)]
    return [hand[np.argsort(hand.astype(np.uint64) * GOLDEN)] for hand in hands]


class Packing(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """How one shard is cut."""

    table: FileName
    rows: Count
    rows_per_pack: _Positive
    table_row_bytes: Count
    # Whether neighbouring samples come from the same input.
    by_input: bool
    strips: tuple[Strip, ...]
    # How many packs lie in how many bundles. Without bundles, each pack is an object.
    packs: Count = 0
    bundles: Count = 0

    @property
    def count(self) -> int:
        return self.packs if self.bundles else -(-self.rows // self.rows_per_pack)

    @property
    def cutting(self) -> Cutting:
        return Cutting(self.rows, self.rows_per_pack, self.count, self.bundles)

    def row_edges(self) -> Table:
        return self._row_edges

    @functools.cached_property
    def _row_edges(self) -> Table:
        return self.cutting.row_edges()

    @functools.cached_property
    def objects(self) -> list[Table]:
        """The numbers of each object's packs, in the order in which they lie there."""
        if self.bundles:
            return dealt(self.count, self.bundles)
        return list(np.arange(self.count)[:, None])

    @functools.cached_property
    def places(self) -> Table:
        """For each pack: its object's number, and where it starts and stops there."""
        sizes = self.pack_sizes() + (_RECORD_HEAD + _RECORD_TAIL if self.bundles else 0)
        places = np.empty((self.count, 3), np.int64)
        for number, packs in enumerate(self.objects):
            stops = sizes[packs].cumsum()
            places[packs, 0] = number
            places[packs, 1] = stops - sizes[packs]
            places[packs, 2] = stops
        return places

    def as_stored(self, pack: bytes) -> bytes:
        """In a bundle, that is a TFRecord record."""
        if not self.bundles:
            return pack
        return b"".join([_record_head(len(pack)), pack, masked(_CRC_OF_CHECKED)])

    @property
    def prefix(self) -> str:
        """An object's name is this, its number, and the suffix."""
        size = self.packs if self.bundles else self.rows_per_pack
        return f"{self.table.removesuffix('.rows')}-{size}-"

    @property
    def suffix(self) -> str:
        return f"-of-{self.bundles}" if self.bundles else ""

    @property
    def header_bytes(self) -> int:
        return _SHIFT_BYTES * len(self.strips)

    @property
    def cut_files(self) -> set[str]:
        return {strip.file for strip in self.strips if strip.is_cut_out}

    def cut_fields(self, file: str) -> list[int]:
        """The fields whose values are cut out of a file, in the file's order."""
        starts = {
            field: strip.start
            for field, strip in enumerate(self.strips)
            if strip.is_cut_out and strip.file == file and strip.size
        }
        return sorted(starts, key=starts.__getitem__)

    def bytes_cut_from(self, file: str) -> int:
        return sum(self.strips[field].size for field in self.cut_fields(file))

    def name(self, number: int) -> str:
        """Of an object."""
        return f"{self.prefix}{number}{self.suffix}"

    def names(self) -> list[str]:
        return [self.name(number) for number in range(self.bundles or self.count)]

    def stored_name(self, file: str) -> str:
        return file + REST if file in self.cut_files else file

    def pack_sizes(self) -> Table:
        rows = np.diff(self.row_edges())
        values = sum(strip.pack_sizes() for strip in self.strips)
        sizes: Table = self.header_bytes + rows * self.table_row_bytes + values + _CRC_BYTES
        return sizes

    def validate(self, shard: Block, columns: Columns) -> None:
        """Raises `ValueError` unless the shard could be cut like this."""
        files = tuple(strip.file for strip in self.strips)
        claimed = self.rows, self.table_row_bytes, files
        if claimed != (shard.rows, columns.row_bytes, shard.fields) or self.table in files:
            raise ValueError(f"the packs of {self.table} are those of another shard")
        if self.count > MAX_PACKS_OF_SHARD:
            raise ValueError(f"{self.table} has more than {MAX_PACKS_OF_SHARD:,} packs")
        if not self.cutting.is_possible or any(one.count != self.count for one in self.strips):
            raise ValueError(f"the packs of {self.table} contradict each other")
        for strip in self.strips:
            is_rising = strip.start >= 0 and all(size >= 0 for size, _ in strip.sizes)
            if not is_rising or strip.stop > shard.files[strip.file].size:
                raise ValueError(f"the packs of {self.table} point outside {strip.file}")
        for file in self.cut_files:
            cut_out = [self.strips[field] for field in self.cut_fields(file)]
            if any(one.stop > later.start for one, later in itertools.pairwise(cut_out)):
                raise ValueError(f"two fields overlap in {file}")


def new_cutting(shard: Block, table: Table) -> Cutting:
    size = shard.bytes + table.nbytes
    bundles = min(SET_BUNDLES * -(-size // SET_BYTES), max(shard.rows, SET_BUNDLES))
    most_packs = min(shard.rows, MAX_PACKS_OF_SHARD)
    bundles -= bundles % SET_BUNDLES
    while bundles > 1 and (bundles > most_packs or size < bundles * LEAST_BUNDLE_BYTES):
        bundles = min(bundles // 2, SET_BUNDLES)
    wanted = max(size // PACK_BYTES, min(size // _LEAST_PACK_BYTES, _ENOUGH_PACKS))
    packs = max(min(wanted, most_packs) // bundles, 1) * bundles
    return Cutting(shard.rows, -(-shard.rows // packs), packs, bundles)


def plan_packs(
    shard: Block, columns: Columns, table: Table, cutting: Cutting, by_input: bool
) -> Packing:
    starts, last_sizes = table[:, columns.every(START)], table[-1, columns.every(SIZE)]
    edges = np.vstack([starts[cutting.row_edges()[:-1]], starts[-1] + last_sizes])
    small = _small_fields(edges[-1] - edges[0], max(table.nbytes, shard.bytes * _WHOLE_SHARE))
    strips = []
    for field, file in enumerate(shard.fields):
        sizes = np.diff(edges[:, field]).tolist()
        runs = tuple((size, len([*same])) for size, same in itertools.groupby(sizes))
        strips.append(Strip(file, int(edges[0, field]), runs, is_cut_out=field not in small))
    return Packing(
        table=shard.table,
        rows=shard.rows,
        rows_per_pack=cutting.rows_per_pack,
        table_row_bytes=columns.row_bytes,
        by_input=by_input,
        strips=tuple(strips),
        packs=cutting.packs if cutting.bundles else 0,
        bundles=cutting.bundles,
    )


def _small_fields(sizes: Table, budget: float) -> list[int]:
    """The smallest fields that fit in the budget together. The largest is never one of them."""
    rising = np.argsort(sizes, kind="stable")[:-1]
    return [int(field) for field in rising[sizes[rising].cumsum() <= budget]]


def encode_pack(table: Table, starts: list[int], values: list[bytes]) -> bytes:
    """`starts` says where each field's `values` begin in its own file."""
    first = _SHIFT_BYTES * len(values) + table.nbytes
    places = np.cumsum([first, *map(len, values[:-1])])
    shifts = (places - starts).astype(np.int64)
    body = b"".join([shifts.tobytes(), table.tobytes(), *values])
    return body + _crc(body)


def checked_pack(stored: bytes, packing: Packing, number: int, salt: int) -> bytes:
    """The pack, out of what was fetched for it. A `ValueError` says what is wrong with that."""
    _, start, stop = packing.places[number].tolist()
    if len(stored) != stop - start:
        raise ValueError("is cut short" if len(stored) < stop - start else "is too long")
    pack = stored[_RECORD_HEAD:-_RECORD_TAIL] if packing.bundles else stored
    if google_crc32c.value(pack) != _CRC_OF_CHECKED or not _is_framed(stored, packing):
        raise ValueError("fails its checksum")
    # Another pack would pass all that. A row's guard holds only in its own place.
    row = np.frombuffer(pack, np.int64, packing.table_row_bytes // 8, packing.header_bytes)
    if row[GUARD] != guards(row[None], salt, int(packing.row_edges()[number]))[0]:
        raise ValueError("holds other samples")
    return pack


def _is_framed(stored: bytes, packing: Packing) -> bool:
    if not packing.bundles:
        return True
    head = _record_head(len(stored) - _RECORD_HEAD - _RECORD_TAIL)
    return stored.startswith(head) and stored.endswith(masked(_CRC_OF_CHECKED))


def _record_head(size: int) -> bytes:
    length = size.to_bytes(8, "little")
    return length + masked(google_crc32c.value(length))


def _crc(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(_CRC_BYTES, "little")


def values_in(pack: bytes, field: int, start: int, size: int) -> memoryview:
    """The bytes that lie at `start` in the field's own file."""
    shift = int(np.frombuffer(pack, np.int64, 1, _SHIFT_BYTES * field)[0])
    return memoryview(pack)[start + shift : start + shift + size]


# A release that knows only format 1 would look for the whole files, and format 2 for the packs.
_PACKED_VERSION, _BUNDLED_VERSION = 2, 3


class _Entry(msgspec.Struct):
    packs: tuple[Packing, ...] = ()


class PackList:
    """Which objects a cache consists of. With no arguments, there are none."""

    def __init__(self, shards: Iterable[Block] = (), packings: Iterable[Packing] = ()) -> None:
        self.shard_of_file = {name: shard for shard in shards for name in shard.files}
        self.packing_of_table = {packing.table: packing for packing in packings}

    def packing(self, file: str) -> Packing | None:
        shard = self.shard_of_file.get(file)
        return self.packing_of_table.get(shard.table) if shard else None

    def stored_name(self, file: str) -> str:
        packing = self.packing(file)
        return packing.stored_name(file) if packing else file

    def object_names(self) -> set[str]:
        """Of the objects beside the manifest."""
        return {self.stored_name(file) for file in self.shard_of_file}

    def pack_names(self) -> set[str]:
        return {name for packing in self.packing_of_table.values() for name in packing.names()}


def decode_pack_list(text: bytes, url: str) -> PackList:
    """Reads a manifest's file. Raises `CorruptCacheError` unless it is safe to act on."""
    with unwrapped(text, url) as body:
        manifest = manifest_from(body, finished=True)
        listed = PackList(manifest.shards, msgspec.json.decode(body, type=_Entry).packs)
        _validate(listed, manifest)
    return listed


def _validate(listed: PackList, manifest: Manifest) -> None:
    assert manifest.schema
    if listed.packing_of_table.keys() - {shard.table for shard in manifest.shards}:
        raise ValueError("it lists packs that belong to no shard")
    columns, count = Columns(manifest.schema), 0
    for shard in manifest.shards:
        if any(listed.shard_of_file[name].files != shard.files for name in shard.files):
            raise ValueError(f"another shard has a file of {shard.table}")
        if packing := listed.packing_of_table.get(shard.table):
            packing.validate(shard, columns)
            count += packing.count
    if count > MAX_PACKS:
        raise ValueError(f"it lists more than {MAX_PACKS:,} packs")


def encode_with_packs(
    manifest: Manifest, packings: Sequence[Packing], least_version: int = 1
) -> bytes:
    if not packings:
        return manifest.encode(least_version)
    if sum(packing.count for packing in packings) > MAX_PACKS:
        raise UsageError(
            f"The cache would pass the limit of {MAX_PACKS:,} packs. Build it as several caches, "
            "and read them as one with concat()."
        )
    has_bundles = any(packing.bundles for packing in packings)
    of_layout = _BUNDLED_VERSION if has_bundles else _PACKED_VERSION
    version = max(manifest.version, least_version, of_layout)
    # Indented, the size of each pack would take four lines.
    return wrap(version, {**manifest.written_fields(), "packs": packings}, indent=False)
