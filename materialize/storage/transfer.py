"""Copies a cache between stores: verified, resumable, and with the manifest last.

A shard is cut into packs on its way to a bucket, and joined on its way back.
"""

import contextlib
import functools
import io
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from materialize.errors import CorruptCacheError
from materialize.storage.block import Block, File
from materialize.storage.files import checksum, replacing
from materialize.storage.folder import (
    DAMAGE_NOTE,
    Folder,
    as_folder,
    locked_if_local,
    refuse_foreign,
)
from materialize.storage.manifest import Manifest, read_manifest, readable_manifest
from materialize.storage.packed import PackedStore, rest_of
from materialize.storage.packs import (
    PACK_BYTES,
    Packing,
    encode_pack,
    plan_packs,
    rows_for_a_pack,
    values_in,
)
from materialize.storage.places import empty, remove_if_empty, staging_folder
from materialize.storage.publish import publish
from materialize.storage.stores import LocalStore, Store, in_threads
from materialize.storage.table import Columns, Table
from materialize.storage.verify import damage_error

# Up to this size, a cache stays in whole files, which the first release can read too.
_UNPACKED_BYTES = 16 << 20


def transfer(
    manifest: Manifest,
    source: Store,
    target: Store,
    *,
    trust_listed: bool = False,
    is_copy: bool = True,
) -> int:
    """Makes `target` hold the cache. Returns the bytes sent; files already there are kept.

    With `trust_listed`, a file that the target's own manifest lists is not read again, unless
    damage was noted there. Many processes can then share one local copy.
    """
    refuse_foreign(target)
    with locked_if_local(target):
        trusted = _listed_files(target) if trust_listed else {}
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
    if (
        isinstance(source, PackedStore)
        and source.packing(shard.table)
        and isinstance(target, LocalStore)
    ):
        unpack(source, shard, names, target)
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
    if isinstance(store, PackedStore) and file.size <= PACK_BYTES:
        # No manifest there may list it yet, so the store cannot know that it is small.
        return checksum(io.BytesIO(store.objects.read(name))) == file.crc32c
    with store.open(name) as content:
        return checksum(content) == file.crc32c


@contextlib.contextmanager
def workspace(store: Store, while_waiting: Callable[[], None] = lambda: None) -> Iterator[Folder]:
    """The store's own folder, or else a staging folder: object stores have no locks or renames.

    A staging folder is deleted at the end of the block. After an error it stays, to resume.
    """
    if folder := as_folder(store):
        with folder.locked(while_waiting):
            yield folder
        return
    refuse_foreign(store)
    staging = staging_folder(store)
    with staging.locked(while_waiting):
        yield staging
        empty(staging)
    remove_if_empty(staging)


def deliver(manifest: Manifest, folder: Folder, store: Store, *, is_copy: bool = False) -> None:
    """Uploads a cache that was published in a staging folder."""
    if folder.url != store.url:
        transfer(read_manifest(folder) or manifest, folder, store, is_copy=is_copy)


class _Object(NamedTuple):
    store: Store
    name: str
    content: bytes
    is_present: bool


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
        objects = (one for shard in shards for one in self._objects(source, shard))
        return sum(in_threads(_send_object, objects))

    def _objects(self, source: Store, shard: Block) -> Iterator[_Object]:
        with as_local_files(source, shard) as folder, contextlib.ExitStack() as stack:
            files = {
                name: stack.enter_context(_checked(folder, shard, name)) for name in shard.files
            }
            data = _read(files[shard.table], 0, shard.rows * self._columns.row_bytes)
            table = np.frombuffer(data, np.int64).reshape(shard.rows, -1)
            packing = self._packing(shard, table)
            self._target.uploaded[shard.table] = packing
            for name, pack in zip(packing.names(), _packs(packing, table, files), strict=True):
                yield _Object(self._target.packs, name, pack, name in self._present_packs)
            for file, content in files.items():
                extents = rest_of(packing, file, shard.files[file].size)
                rest = b"".join(_read(content, extent.start, extent.stop) for extent in extents)
                name = packing.stored_name(file)
                yield _Object(self._target.objects, name, rest, name in self._present_files)

    def _packing(self, shard: Block, table: Table) -> Packing:
        """Where the values lie is never taken from the target, which this upload may be mending."""
        listed = self._target.packing(shard.table)
        if listed and listed.rows == shard.rows:
            rows_per_pack = listed.rows_per_pack
        else:
            rows_per_pack = rows_for_a_pack(shard, table, self._by_input)
        packing = plan_packs(shard, self._columns, table, rows_per_pack, self._by_input)
        try:
            packing.validate(shard, self._columns)
        except ValueError as error:
            raise CorruptCacheError(
                f"{shard.table} cannot be uploaded: {error}. Build the cache again in a new place."
            ) from None
        return packing


def _packs(packing: Packing, table: Table, files: dict[str, IO[bytes]]) -> Iterator[bytes]:
    edges = [strip.edges() for strip in packing.strips]
    for number in range(packing.count):
        first_row = number * packing.rows_per_pack
        starts = [of_field[number] for of_field in edges]
        values = [
            _read(files[strip.file], of_field[number], of_field[number + 1])
            for strip, of_field in zip(packing.strips, edges, strict=True)
        ]
        yield encode_pack(table[first_row : first_row + packing.rows_per_pack], starts, values)


def _read(file: IO[bytes], start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _checked(
    source: Store, shard: Block, name: str
) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Packs get checksums of their own, which must not vouch for a damaged source."""
    try:
        with source.open(name) as file:
            if checksum(file) != shard.files[name].crc32c:
                raise damage_error(source, {name: "fails its checksum"})
    except FileNotFoundError:
        raise damage_error(source, {name: "is missing"}) from None
    return source.open(name)


def _send_object(one: _Object) -> int:
    if one.is_present and one.store.read(one.name) == one.content:
        return 0
    one.store.put(one.name, io.BytesIO(one.content))
    if one.store.read(one.name) != one.content:
        one.store.remove(one.name)
        raise CorruptCacheError(f"{one.store.url}/{one.name} arrived damaged. Copy again.")
    return len(one.content)


@contextlib.contextmanager
def as_local_files(source: Store, shard: Block) -> Iterator[Store]:
    """A packed shard is joined in a temporary folder, so that each pack is fetched once."""
    if not isinstance(source, PackedStore) or not source.packing(shard.table):
        yield source
        return
    with tempfile.TemporaryDirectory() as name:
        folder = LocalStore(Path(name))
        unpack(source, shard, shard.files, folder)
        yield folder


def unpack(source: PackedStore, shard: Block, names: Collection[str], folder: LocalStore) -> None:
    """Writes those files of a packed shard. Each is checked before it gets its name."""
    packing = source.packing(shard.table)
    assert packing
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context(replacing(folder.path / name)) for name in names}
        for name, file in files.items():
            _write_rest(source, shard, packing, name, file)
        if packing.cut_files & files.keys():
            _write_strips(source, shard, packing, files)
        for name, file in files.items():
            file.flush()
            with open(file.name, "rb") as written:
                if checksum(written) != shard.files[name].crc32c:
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
    fetch = functools.partial(source.fetch_pack, shard, packing)
    with contextlib.closing(in_threads(fetch, range(packing.count))) as packs:
        for number, pack in enumerate(packs):
            for field, file, edges in wanted:
                start, stop = edges[number : number + 2]
                file.seek(start)
                file.write(values_in(pack, field, start, stop - start))
