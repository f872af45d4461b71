"""Copies a cache between stores: verified, resumable, and with the manifest last.

A shard is cut into packs on its way to a bucket, and joined on its way back.
"""

import bisect
import contextlib
import functools
import io
import itertools
import tempfile
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import google_crc32c
import numpy as np

from materialize.errors import CorruptCacheError
from materialize.storage.block import Block, File
from materialize.storage.files import checksum, flushing_meanwhile, replacing
from materialize.storage.folder import (
    DAMAGE_NOTE,
    refuse_foreign,
)
from materialize.storage.manifest import Manifest, read_manifest, readable_manifest
from materialize.storage.packed import Extent, PackedStore, rest_of
from materialize.storage.packs import Packing, encode_pack, new_cutting, plan_packs, values_in
from materialize.storage.publish import publish
from materialize.storage.stores import LocalStore, Store, in_threads, request_ranges
from materialize.storage.table import Columns, Table
from materialize.storage.turns import as_bucket, writers_lock
from materialize.storage.verify import damage_error

# Up to this size, a cache stays in whole files, which the first release can read too.
_UNPACKED_BYTES = 16 << 20
# What one request fetches. Many are under way at once, since a store limits each connection.
_RANGE_BYTES = 8 << 20


def transfer(
    manifest: Manifest,
    source: Store,
    target: Store,
    *,
    trust_listed: bool = False,
    trusted: Mapping[str, File] | None = None,
    is_copy: bool = True,
) -> int:
    """Makes `target` hold the cache. Returns the bytes sent; files already there are kept.

    With `trust_listed`, a file that the target's own manifest lists is not read again, unless
    damage was noted there. Many processes can then share one local copy. Nor is a `trusted` one.
    """
    refuse_foreign(target)
    with writers_lock(target):
        trusted = _listed_files(target) if trust_listed else trusted
        sent = send_shards(manifest, source, target, trusted)
        publish(target, manifest, is_copy=is_copy)
        # Raises if it arrived damaged.
        read_manifest(target)
    return sent


def send_shards(
    manifest: Manifest, source: Store, target: Store, trusted: Mapping[str, File] | None = None
) -> int:
    """Copies and checks the files that `target` lacks. Returns their bytes."""
    whole, sent, trusted = list(manifest.shards), 0, trusted or {}
    if isinstance(target, PackedStore):
        packed, whole = _packed_and_whole(manifest, target)
        if packed:
            sent += _send_packs(manifest, packed, source, target, trusted)
    present = target.sizes()

    def is_there(name: str, file: File) -> bool:
        is_trusted = trusted.get(name) == file
        return present.get(name) == file.size and (is_trusted or _matches(target, name, file))

    for shard in whole:
        lacking = [name for name, file in shard.files.items() if not is_there(name, file)]
        if lacking:
            _send_files(shard, lacking, source, target)
        sent += sum(shard.files[name].size for name in lacking)
    return sent


def present_shards(manifest: Manifest, store: Store) -> list[Block]:
    """Those of the store's own cache of which a listing shows every object."""
    packed = PackUpload(manifest, store) if isinstance(store, PackedStore) else None
    sizes = store.sizes()

    def is_there(shard: Block) -> bool:
        if packed and isinstance(store, PackedStore) and store.packing(shard.table):
            return packed.is_there(shard)
        return all(sizes.get(name) == file.size for name, file in shard.files.items())

    return [*filter(is_there, manifest.shards)]


def _send_packs(
    manifest: Manifest,
    shards: list[Block],
    source: Store,
    target: PackedStore,
    trusted: Mapping[str, File],
) -> int:
    upload = PackUpload(manifest, target)
    trusted = {**trusted, **target.downloaded}

    def is_kept(shard: Block) -> bool:
        return shard.files.items() <= trusted.items() and upload.is_there(shard)

    return upload.send(source, [shard for shard in shards if not is_kept(shard)])


def _packed_and_whole(manifest: Manifest, target: PackedStore) -> tuple[list[Block], list[Block]]:
    """A shard that the bucket holds already keeps its form, so that it is not sent again."""
    is_large = sum(shard.bytes for shard in manifest.shards) > _UNPACKED_BYTES
    packed: list[Block] = []
    whole: list[Block] = []
    for shard in manifest.shards:
        if shard.table in target.listed.shard_of_file:
            is_packed = target.packing(shard.table) is not None
        else:
            is_packed = is_large or manifest.inputs is not None
        (packed if is_packed else whole).append(shard)
    return packed, whole


def _send_files(shard: Block, names: list[str], source: Store, target: Store) -> None:
    if isinstance(target, LocalStore) and not source.is_local:
        download(source, shard, names, target)
        return
    with as_local_files(source, shard) as files:
        for name in names:
            _send(name, shard.files[name], files, target)


def _listed_files(store: Store) -> dict[str, File]:
    manifest = readable_manifest(store)
    return manifest.files if manifest and DAMAGE_NOTE not in store.sizes() else {}


def _send(name: str, file: File, source: Store, target: Store) -> None:
    try:
        with source.open(name) as content:
            target.put(name, content)
    except FileNotFoundError:
        if name in source.sizes():
            raise
        raise damage_error(source, {name: "is missing"}) from None
    if not _matches(target, name, file):
        target.remove(name)
        if _matches(source, name, file):
            raise CorruptCacheError(f"{target.url}/{name} arrived damaged. Copy again.")
        raise damage_error(source, {name: "fails its checksum"})


def _matches(store: Store, name: str, file: File) -> bool:
    # No manifest there may list it yet.
    objects = store.objects if isinstance(store, PackedStore) else store
    with contextlib.closing(_ranges(objects, name, file.size)) as parts:
        return functools.reduce(google_crc32c.extend, parts, 0) == file.crc32c


def _ranges(store: Store, name: str, size: int) -> Generator[bytes, None, None]:
    """A file that should have this size. If it is longer, so is what comes."""
    ranges = request_ranges(size, _RANGE_BYTES)
    each = map if store.is_local or len(ranges) == 1 else in_threads
    yield from each(lambda one: store.read_range(name, *one), ranges)


class _Object(NamedTuple):
    """What to upload. Its parts are made as they are needed, since it may be large."""

    store: Store
    name: str
    is_present: bool
    sizes: Sequence[int]
    part: Callable[[int], bytes]


class _Content(io.RawIOBase):
    """An object as a file."""

    def __init__(self, one: _Object) -> None:
        self._part = functools.lru_cache(1)(one.part)
        self._edges = [*itertools.accumulate(one.sizes, initial=0)]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._edges[-1]}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._edges[-1]:
            return 0
        number = bisect.bisect_right(self._edges, self._position) - 1
        data = memoryview(self._part(number))[self._position - self._edges[number] :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class PackUpload:
    """Sends shards of one cache. An object that is there already, and is right, is kept."""

    def __init__(self, manifest: Manifest, target: PackedStore) -> None:
        assert manifest.schema
        self._columns, self._by_input = Columns(manifest.schema), bool(manifest.inputs)
        self._target = target
        self._present_files = target.objects.sizes().keys()
        self._present_packs = target.packs.sizes().keys()

    def is_there(self, shard: Block) -> bool:
        """Whether the target lists the shard, and has an object under each of its names."""
        packing = self._target.packing(shard.table)
        if packing is None:
            return False
        has_files = all(packing.stored_name(file) in self._present_files for file in shard.files)
        return has_files and all(name in self._present_packs for name in packing.names())

    def send(self, source: Store, shards: list[Block]) -> int:
        """Returns the bytes sent."""
        if source.is_local:
            objects = (one for shard in shards for one in self._objects(source, shard))
            return sum(in_threads(_send_object, objects))
        sent = 0
        for shard in shards:
            with as_local_files(source, shard) as folder:
                sent += self.send(folder, [shard])
        return sent

    def _objects(self, source: Store, shard: Block) -> Iterator[_Object]:
        for name in shard.files:
            _check(source, shard, name)
        data = source.read_range(shard.table, 0, shard.rows * self._columns.row_bytes)
        table = np.frombuffer(data, np.int64).reshape(shard.rows, -1)
        packing = self._target.uploaded[shard.table] = self._packing(shard, table)
        make_pack = _pack_maker(source, packing, table)
        for name, numbers in zip(packing.names(), packing.objects, strict=True):
            sizes = np.diff(packing.places[numbers, 1:]).ravel().tolist()
            part = functools.partial(make_pack, numbers)
            yield _Object(self._target.packs, name, name in self._present_packs, sizes, part)
        for file in shard.files:
            extents = rest_of(packing, file, shard.files[file].size)
            sizes = [extent.stop - extent.start for extent in extents]
            name, part = (
                packing.stored_name(file),
                functools.partial(_extent, source, file, extents),
            )
            yield _Object(self._target.objects, name, name in self._present_files, sizes, part)

    def _packing(self, shard: Block, table: Table) -> Packing:
        """Where the values lie is never taken from the target, which this upload may be mending."""
        listed = self._target.packing(shard.table)
        is_listed = listed and listed.rows == shard.rows
        cutting = listed.cutting if listed and is_listed else new_cutting(shard, table)
        packing = plan_packs(shard, self._columns, table, cutting, self._by_input)
        try:
            packing.validate(shard, self._columns)
        except ValueError as error:
            raise CorruptCacheError(
                f"{shard.table} cannot be uploaded: {error}. Build the cache again in a new place."
            ) from None
        return packing


def _pack_maker(source: Store, packing: Packing, table: Table) -> Callable[[Table, int], bytes]:
    edges, row_edges = [strip.edges() for strip in packing.strips], packing.row_edges()

    def make(numbers: Table, at: int) -> bytes:
        number = int(numbers[at])
        values = [
            source.read_range(strip.file, of_field[number], of_field[number + 1])
            for strip, of_field in zip(packing.strips, edges, strict=True)
        ]
        rows = table[row_edges[number] : row_edges[number + 1]]
        return packing.as_stored(encode_pack(rows, [one[number] for one in edges], values))

    return make


def _extent(source: Store, file: str, extents: list[Extent], at: int) -> bytes:
    return source.read_range(file, extents[at].start, extents[at].stop)


def _check(source: Store, shard: Block, name: str) -> None:
    """Packs get checksums of their own, which must not vouch for a damaged source."""
    try:
        if not _matches(source, name, shard.files[name]):
            raise damage_error(source, {name: "fails its checksum"})
    except FileNotFoundError:
        raise damage_error(source, {name: "is missing"}) from None


def _send_object(one: _Object) -> int:
    if one.is_present and _has_arrived(one):
        return 0
    one.store.put(one.name, io.BufferedReader(_Content(one)))
    if not _has_arrived(one):
        one.store.remove(one.name)
        raise CorruptCacheError(f"{one.store.url}/{one.name} arrived damaged. Copy again.")
    return sum(one.sizes)


def _has_arrived(one: _Object) -> bool:
    """One range at a time, since many objects are under way."""
    content = io.BufferedReader(_Content(one))
    return all(
        one.store.read_range(one.name, start, stop) == content.read(stop - start)
        for start, stop in request_ranges(sum(one.sizes), _RANGE_BYTES)
    )


@contextlib.contextmanager
def as_local_files(source: Store, shard: Block) -> Iterator[Store]:
    """A remote shard is put in a temporary folder, so that each byte is fetched once."""
    if source.is_local:
        yield source
        return
    with tempfile.TemporaryDirectory() as name:
        folder = LocalStore(Path(name))
        download(source, shard, shard.files, folder)
        yield folder


def download(source: Store, shard: Block, names: Collection[str], folder: LocalStore) -> None:
    """Writes those files of a shard. Each is checked before it gets its name."""
    if isinstance(source, PackedStore) and (packing := source.packing(shard.table)):
        _unpack(source, shard, packing, names, folder)
        return
    for name in names:
        with replacing(folder.path / name) as file, flushing_meanwhile([Path(file.name)]):
            try:
                _fetch_whole(source, name, shard.files[name].size, file)
            except FileNotFoundError:
                raise damage_error(source, {name: "is missing"}) from None
            if _checksum_so_far(file) != shard.files[name].crc32c:
                raise damage_error(source, {name: "fails its checksum"})


def _fetch_whole(source: Store, name: str, size: int, file: IO[bytes]) -> None:
    if bucket := as_bucket(source):
        bucket.copy_to(name, size, file)
        return
    with contextlib.closing(_ranges(source, name, size)) as parts:
        file.writelines(parts)


def _checksum_so_far(file: IO[bytes]) -> int:
    file.flush()
    with open(file.name, "rb") as written:
        return checksum(written)


def _unpack(
    source: PackedStore, shard: Block, packing: Packing, names: Collection[str], folder: LocalStore
) -> None:
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context(replacing(folder.path / name)) for name in names}
        stack.enter_context(flushing_meanwhile([Path(file.name) for file in files.values()]))
        for name, file in files.items():
            _write_rest(source, shard, packing, name, file)
        if packing.cut_files & files.keys():
            _write_strips(source, shard, packing, files)
        for name, file in files.items():
            if _checksum_so_far(file) != shard.files[name].crc32c:
                raise source.damaged(packing.stored_name(name), "fails its checksum")
    source.downloaded.update({name: shard.files[name] for name in names})


def _write_rest(
    source: PackedStore, shard: Block, packing: Packing, name: str, file: IO[bytes]
) -> None:
    rest = io.BytesIO(source.fetch_rest(shard, packing, name))
    for extent in rest_of(packing, name, shard.files[name].size):
        file.seek(extent.start)
        file.write(rest.read(extent.stop - extent.start))


def _write_strips(
    source: PackedStore, shard: Block, packing: Packing, files: dict[str, IO[bytes]]
) -> None:
    wanted = [
        (field, files[strip.file], strip.edges())
        for field, strip in enumerate(packing.strips)
        if strip.is_cut_out and strip.file in files
    ]
    at_once = max(_RANGE_BYTES // int(packing.pack_sizes().mean()), 1)
    requests = [
        numbers[first : first + at_once].tolist()
        for numbers in packing.objects
        for first in range(0, len(numbers), at_once)
    ]
    fetch = functools.partial(source.fetch_packs, shard, packing)
    with contextlib.closing(in_threads(fetch, requests)) as fetched:
        packs = itertools.chain.from_iterable(fetched)
        for number, pack in zip(itertools.chain(*requests), packs, strict=True):
            for field, file, edges in wanted:
                start, stop = edges[number : number + 2]
                file.seek(start)
                file.write(values_in(pack, field, start, stop - start))
