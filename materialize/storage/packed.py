"""The packed layout, over any store: it shows a cache as the files that it was cut from."""

import bisect
import contextlib
import functools
import io
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NamedTuple

from materialize.errors import CorruptCacheError
from materialize.storage.block import Block, File, Span
from materialize.storage.folder import is_leftover
from materialize.storage.manifest import MANIFEST, Manifest
from materialize.storage.packs import (
    PACK_FILE,
    PACKS,
    REST,
    Packing,
    PackList,
    checked_pack,
    decode_pack_list,
    encode_with_packs,
    values_in,
)
from materialize.storage.stores import LazySizes, LocalStore, Store, in_threads, range_of

# Up to this size, a file is quickest to fetch whole.
_SMALL_FILE_BYTES = 8 << 20
# The fields of a sample share a pack, and a reader takes them in turn.
_REMEMBERED_BYTES, _LEAST_REMEMBERED = 32 << 20, 3
# A reader that goes through the packs in turn gets this share of those behind it fetched ahead.
_AHEAD_SHARE = 0.2


class DamagedObjectError(CorruptCacheError):
    # The object, and what is wrong with it.
    name = what = ""


class PackedStore:
    """A cache's own files, out of the `objects` that hold them packed or whole.

    It goes by the manifest that was last read or written through it.
    """

    is_local = False

    def __init__(self, objects: Store, manifest_file: str = MANIFEST) -> None:
        self.manifest_file = manifest_file
        self.objects, self.url, self.identity = objects, objects.url, objects.identity
        self.packs = objects.subfolder(PACKS)
        # Shards that were sent as packs, for the next manifest to list.
        self.uploaded: dict[str, Packing] = {}
        # Files that were downloaded and found whole, which an upload need not read again.
        self.downloaded: dict[str, File] = {}
        self._listed: PackList | None = None
        # By table and number, oldest first. Threads share it, so it is replaced and not changed.
        self._recent: dict[tuple[str, int], bytes] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedStore, (self.objects, self.manifest_file)

    @property
    def listed(self) -> PackList:
        """Empty if the manifest is missing or damaged, which `read_manifest` reports."""
        if self._listed is None:
            with contextlib.suppress(FileNotFoundError, CorruptCacheError):
                self._read_manifest()
        assert self._listed
        return self._listed

    def packing(self, file: str) -> Packing | None:
        """How the shard with this file is cut. None if it is stored whole."""
        return self.listed.packing(file)

    def sizes(self) -> Mapping[str, int]:
        stored = self.objects.sizes()
        files = [name.removesuffix(REST) for name in stored if name != PACKS]

        def size_of(file: str) -> int:
            packing = self.packing(file)
            if packing is None:
                return stored[file]
            return stored[packing.stored_name(file)] + packing.bytes_cut_from(file)

        return LazySizes(files, size_of)

    def open(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        if name == self.manifest_file:
            return io.BytesIO(self._read_manifest())
        shard, packing = self.listed.shard_of_file.get(name), self.packing(name)
        if shard is None:
            return self.objects.open(name)
        size = shard.files[name].size
        # A small file counts as a rest that has nothing cut out.
        if not self._is_cut(name) and size > _SMALL_FILE_BYTES:
            return self.objects.open(name)
        fetch_rest = functools.partial(self.fetch_rest, shard, packing, name)
        fetch_pack = functools.partial(self._recent_pack, shard, packing)
        return io.BufferedReader(_PackedFile(packing, name, size, fetch_rest, fetch_pack), 1)

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        if self._is_cut(name):
            return range_of(self, name, start, stop)
        return self.objects.read_range(name, start, stop)

    def _is_cut(self, file: str) -> bool:
        return self.listed.stored_name(file) != file

    def subfolder(self, name: str) -> Store:
        return self.objects.subfolder(name)

    def fetch_rest(self, shard: Block, packing: Packing | None, file: str) -> bytes:
        """The bytes of a file that no pack alone holds. Only their number is checked."""
        name, size = file, shard.files[file].size
        if packing:
            name, size = packing.stored_name(file), size - packing.bytes_cut_from(file)
        try:
            rest = self.objects.read(name)
        except FileNotFoundError:
            raise self.damaged(name, "is missing") from None
        if len(rest) != size:
            raise self.damaged(name, f"has {len(rest):,} bytes instead of {size:,}")
        return rest

    def fetch_pack(self, shard: Block, packing: Packing, number: int) -> bytes:
        return self.fetch_packs(shard, packing, [number])[0]

    def fetch_packs(self, shard: Block, packing: Packing, numbers: Sequence[int]) -> list[bytes]:
        """Checked packs, in one request. They must lie end to end in one object."""
        places = packing.places[numbers].tolist()
        (holder, start, _), stop = places[0], places[-1][-1]
        name = packing.name(holder)
        # Asking for a byte more shows if the object is too long.
        is_last = numbers[-1] == packing.objects[holder][-1]
        try:
            stored = self.packs.read_range(name, start, stop + is_last)
            edges = [low - start for _, low, _ in places] + [len(stored)]
            return [
                checked_pack(stored[low:high], packing, number, shard.salt)
                for number, (low, high) in zip(numbers, itertools.pairwise(edges), strict=True)
            ]
        except FileNotFoundError:
            raise self.damaged(f"{PACKS}/{name}", "is missing") from None
        except ValueError as flaw:
            raise self.damaged(f"{PACKS}/{name}", str(flaw)) from None

    def _recent_pack(
        self, shard: Block, packing: Packing | None, number: int, streak: int
    ) -> bytes:
        """`streak` is how many of the packs before it the reader has just been through."""
        assert packing
        recent = self._recent
        if (shard.table, number) not in recent:
            _, start, stop = packing.places[number].tolist()
            room = max(_REMEMBERED_BYTES // (stop - start), _LEAST_REMEMBERED)
            ahead = min(int(streak * _AHEAD_SHARE), room // 2)
            numbers = range(number, min(number + 1 + ahead, packing.count))
            packs = in_threads(functools.partial(self.fetch_pack, shard, packing), numbers)
            fetched = {(shard.table, number): next(packs)}
            # Damage ahead is for whoever reads that far to find.
            with contextlib.suppress(DamagedObjectError):
                for later, pack in enumerate(packs, number + 1):
                    fetched[shard.table, later] = pack
            recent = self._recent = dict([*recent.items()][len(fetched) - room :]) | fetched
        return recent[shard.table, number]

    def forget_packs(self) -> None:
        self._recent = {}

    def damaged(self, name: str, what: str) -> DamagedObjectError:
        error = DamagedObjectError(
            f"{self.url}/{name} {what}. Restore it with `materialize copy` from a whole copy, or "
            "build the cache again in a new place."
        )
        error.name, error.what = name, what
        return error

    def put(self, name: str, content: IO[bytes]) -> None:
        self.objects.put(name, content)

    def _packings(self, manifest: Manifest) -> list[Packing]:
        tables = [shard.table for shard in manifest.shards]
        of_shards = [self.uploaded.get(table) or self.packing(table) for table in tables]
        return [packing for packing in of_shards if packing]

    def encoded(self, manifest: Manifest, least_version: int = 1) -> bytes:
        """Its file, with the list of its packs."""
        return encode_with_packs(manifest, self._packings(manifest), least_version)

    def put_manifest(self, manifest: Manifest, least_version: int = 1) -> None:
        self.objects.put(self.manifest_file, io.BytesIO(self.encoded(manifest, least_version)))
        self._listed, self.uploaded = PackList(manifest.shards, self._packings(manifest)), {}

    def remove(self, name: str) -> None:
        self.objects.remove(self.listed.stored_name(name))

    def remove_unlisted(self, kept: Sequence[PackList] = ()) -> None:
        """Deletes the objects of replaced shards, and of uploads that were given up."""
        lists = [self.listed, *kept]
        unlisted = set(self.objects.sizes()).difference(*(one.object_names() for one in lists))
        ours = [name for name in unlisted if _is_shard_object(name)]
        list(in_threads(self.objects.remove, ours))
        unlisted = set(self.packs.sizes()).difference(*(one.pack_names() for one in lists))
        ours = [name for name in unlisted if _is_pack_object(name)]
        list(in_threads(self.packs.remove, ours))

    def _read_manifest(self) -> bytes:
        try:
            text = self.objects.read(self.manifest_file)
            self._listed = decode_pack_list(text, f"{self.url}/{self.manifest_file}")
        except (FileNotFoundError, CorruptCacheError):
            self._listed = PackList()
            raise
        return text


def laid_out(objects: Store) -> Store:
    """A place that has a folder of packs mirrors a bucket, however it came by its objects."""
    if isinstance(objects, LocalStore):
        # A listing would look up the size of every file.
        has_packs = os.path.isdir(objects.path / PACKS)
    else:
        has_packs = PACKS in objects.sizes()
    return PackedStore(objects) if has_packs else objects


def _is_shard_object(name: str) -> bool:
    """Whether an object beside the manifest is ours, and of no use unless that lists it."""
    return is_leftover(name.removesuffix(REST))


def _is_pack_object(name: str) -> bool:
    """The same, in the folder of packs."""
    return bool(re.fullmatch(PACK_FILE, name)) or is_leftover(name)


def packing_of(span: Span) -> Packing | None:
    return span.store.packing(span.block.table) if isinstance(span.store, PackedStore) else None


class Extent(NamedTuple):
    """A run of a file's bytes."""

    start: int
    stop: int
    # The field whose values it is, if only the packs hold it.
    field: int | None = None
    # Otherwise, where it lies in the file's rest.
    offset: int = 0


def _extents_of(packing: Packing | None, file: str, size: int) -> list[Extent]:
    """All of a file, in order."""
    if packing is None:
        return [Extent(0, size)]
    extents, position, offset = [], 0, 0
    for field in packing.cut_fields(file):
        strip = packing.strips[field]
        extents.append(Extent(position, strip.start, offset=offset))
        extents.append(Extent(strip.start, strip.stop, field))
        offset += strip.start - position
        position = strip.stop
    extents.append(Extent(position, size, offset=offset))
    return [extent for extent in extents if extent.start < extent.stop]


def rest_of(packing: Packing, file: str, size: int) -> list[Extent]:
    return [extent for extent in _extents_of(packing, file, size) if extent.field is None]


class _PackedFile(io.RawIOBase):
    """It fetches only the objects that a read touches."""

    def __init__(
        self,
        packing: Packing | None,
        name: str,
        size: int,
        fetch_rest: Callable[[], bytes],
        fetch_pack: Callable[[int, int], bytes],
    ) -> None:
        self._extents = _extents_of(packing, name, size)
        self._strips = packing.strips if packing else ()
        self._size, self._position = size, 0
        self._fetch_rest, self._fetch_pack = fetch_rest, fetch_pack
        self._edges_of_field: dict[int, list[int]] = {}
        # The packs that it has last read in turn.
        self._streak = range(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        at = bisect.bisect_right(self._extents, self._position, key=lambda extent: extent.stop)
        extent = self._extents[at]
        if extent.field is None:
            data = self._from_rest(extent, len(buffer))
        else:
            data = self._from_pack(extent.field, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _from_rest(self, extent: Extent, most: int) -> memoryview:
        start = extent.offset + self._position - extent.start
        size = min(most, extent.stop - self._position)
        return self._rest[start : start + size]

    def _from_pack(self, field: int, most: int) -> memoryview:
        if field not in self._edges_of_field:
            self._edges_of_field[field] = self._strips[field].edges()
        edges = self._edges_of_field[field]
        number = bisect.bisect_right(edges, self._position) - 1
        size = min(most, edges[number + 1] - self._position)
        goes_on = self._streak.start <= number <= self._streak.stop
        self._streak = range(self._streak.start if goes_on else number, number + 1)
        pack = self._fetch_pack(number, len(self._streak) - 1)
        return values_in(pack, field, self._position, size)

    @functools.cached_property
    def _rest(self) -> memoryview:
        return memoryview(self._fetch_rest())
