"""How a shard lies in a bucket: cut into packs, small objects that each hold some whole samples.

TensorFlow's client reads at least 64 MiB from any object that it opens, unless the object ends
first. So only an object that is read whole wastes nothing. A pack is:

    one int64 for each field: what to add to an offset in the field's file to find it here
    its rows of the table
    each field's values for those rows
    the CRC-32C of all that

The large fields are cut out of the shard's own files, and what remains of such a file is stored
as `NAME.rest`. The table and the small fields stay whole too, so that a column is cheap to read.

The entry `packs` of a bucket's manifest says how each shard is cut. It describes one place and
not the cache, so `Manifest` leaves it out, and no copy takes it along.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Annotated

import google_crc32c
import msgspec
import numpy as np

from materialize.errors import UsageError
from materialize.limits import MAX_PACKS, MAX_PACKS_OF_SHARD
from materialize.storage.block import Block, Count, FileName
from materialize.storage.envelope import unwrapped, wrap
from materialize.storage.manifest import Manifest, manifest_from
from materialize.storage.table import GUARD, SIZE, START, Columns, Table, guards

# The folder that holds them.
PACKS = "materialize.packs"
PACK_FILE = r"shard-\d+-[0-9a-f]{12}-\d+-\d+"
REST = ".rest"
PACK_BYTES = 8 << 20
# A batch has as many inputs as there are packs in memory, so a `for_each` cache has small ones.
INPUT_PACK_BYTES = 2 << 20
# Fields stay whole as long as they add up to no more than the table, or this share of the shard.
_WHOLE_SHARE = 0.02
_SHIFT_BYTES, _CRC_BYTES = 8, 4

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


class Packing(msgspec.Struct, frozen=True):
    """How one shard is cut."""

    table: FileName
    rows: Count
    rows_per_pack: _Positive
    table_row_bytes: Count
    # Whether neighbouring samples come from the same input.
    by_input: bool
    strips: tuple[Strip, ...]

    @property
    def count(self) -> int:
        return -(-self.rows // self.rows_per_pack)

    @property
    def prefix(self) -> str:
        """A pack's name is this and its number."""
        return f"{self.table.removesuffix('.rows')}-{self.rows_per_pack}-"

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
        return f"{self.prefix}{number}"

    def names(self) -> list[str]:
        return [self.name(number) for number in range(self.count)]

    def stored_name(self, file: str) -> str:
        return file + REST if file in self.cut_files else file

    def pack_sizes(self) -> Table:
        first_rows = np.arange(0, self.rows, self.rows_per_pack)
        rows = np.minimum(self.rows - first_rows, self.rows_per_pack)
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
        if self.rows_per_pack > self.rows or any(one.count != self.count for one in self.strips):
            raise ValueError(f"the packs of {self.table} contradict each other")
        for strip in self.strips:
            is_rising = strip.start >= 0 and all(size >= 0 for size, _ in strip.sizes)
            if not is_rising or strip.stop > shard.files[strip.file].size:
                raise ValueError(f"the packs of {self.table} point outside {strip.file}")
        for file in self.cut_files:
            cut_out = [self.strips[field] for field in self.cut_fields(file)]
            if any(one.stop > later.start for one, later in itertools.pairwise(cut_out)):
                raise ValueError(f"two fields overlap in {file}")


def rows_for_a_pack(shard: Block, table: Table, by_input: bool) -> int:
    pack_bytes = INPUT_PACK_BYTES if by_input else PACK_BYTES
    packs = -(-(shard.bytes + table.nbytes) // pack_bytes)
    return -(-shard.rows // min(packs, MAX_PACKS_OF_SHARD))


def plan_packs(
    shard: Block, columns: Columns, table: Table, rows_per_pack: int, by_input: bool
) -> Packing:
    """Cuts a shard into packs that have the same number of rows."""
    starts, last_sizes = table[:, columns.every(START)], table[-1, columns.every(SIZE)]
    edges = np.vstack([starts[::rows_per_pack], starts[-1] + last_sizes])
    small = _small_fields(edges[-1] - edges[0], max(table.nbytes, shard.bytes * _WHOLE_SHARE))
    strips = []
    for field, file in enumerate(shard.fields):
        sizes = np.diff(edges[:, field]).tolist()
        runs = tuple((size, len([*same])) for size, same in itertools.groupby(sizes))
        strips.append(Strip(file, int(edges[0, field]), runs, is_cut_out=field not in small))
    row_bytes = columns.row_bytes
    return Packing(shard.table, shard.rows, rows_per_pack, row_bytes, by_input, tuple(strips))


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


def flaw_in(pack: bytes, packing: Packing, number: int, salt: int) -> str | None:
    """What is wrong with a pack that was fetched, if anything."""
    size = packing.pack_sizes()[number]
    if len(pack) != size:
        return f"has {len(pack):,} bytes instead of {size:,}"
    if _crc(pack[:-_CRC_BYTES]) != pack[-_CRC_BYTES:]:
        return "fails its checksum"
    # Another pack would pass all that. A row's guard holds only in its own place.
    row = np.frombuffer(pack, np.int64, packing.table_row_bytes // 8, packing.header_bytes)
    if row[GUARD] != guards(row[None], salt, number * packing.rows_per_pack)[0]:
        return "holds other samples"
    return None


def _crc(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(_CRC_BYTES, "little")


def values_in(pack: bytes, field: int, start: int, size: int) -> memoryview:
    """The bytes that lie at `start` in the field's own file."""
    shift = int(np.frombuffer(pack, np.int64, 1, _SHIFT_BYTES * field)[0])
    return memoryview(pack)[start + shift : start + shift + size]


# A release that knows only format 1 would look for the whole files.
_PACKED_VERSION = 2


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
    # Indented, the size of each pack would take four lines.
    version = max(manifest.version, _PACKED_VERSION)
    return wrap(version, {**manifest.written_fields(), "packs": packings}, indent=False)
