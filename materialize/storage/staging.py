"""Writes a remote cache through a local folder, since object stores have no locks or renames.

The shards that stay as they are do not come down. So an update moves about its own size.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from materialize.errors import CorruptCacheError
from materialize.storage.block import Block, File
from materialize.storage.folder import Folder, as_folder, refuse_foreign
from materialize.storage.manifest import MANIFEST, Manifest, read_manifest, readable_manifest
from materialize.storage.places import empty, remove_if_empty, staging_folder
from materialize.storage.publish import publish
from materialize.storage.stores import Store
from materialize.storage.transfer import download, present_shards, send_shards, transfer
from materialize.storage.turns import planning_on


class Staging(Folder):
    """A folder that also shows the shards of a remote cache, and reads those where they lie."""

    def __init__(self, path: Path, origin: Store) -> None:
        super().__init__(path)
        self._origin, self._cache = origin, readable_manifest(origin)
        shards = present_shards(self._cache, origin) if self._cache else []
        self._shard_of_file = {name: shard for shard in shards for name in shard.files}

    def remote_files(self) -> dict[str, File]:
        """Those of the shards that lie only at the origin, but perhaps for their row tables."""
        own = super().sizes()
        return {
            name: shard.files[name]
            for name, shard in self._shard_of_file.items()
            if not shard.files.keys() <= own.keys()
        }

    def sizes(self) -> dict[str, int]:
        return {name: file.size for name, file in self.remote_files().items()} | super().sizes()

    def open(self, name: str) -> IO[bytes]:
        shard = self._shard_of_file.get(name)
        if shard is None or (self.path / name).exists():
            return super().open(name)
        if name != shard.table:
            return self._origin.open(name)  # type: ignore[return-value]
        # A table is read again and again.
        download(self._origin, shard, [name], self)
        return super().open(name)

    def fetch(self, shards: Sequence[Block]) -> None:
        """What is damaged there is missing here from then on, and so is made again."""
        for shard in shards:
            if self._cache and self._shard_of_file.get(shard.table):
                for name in shard.files:
                    del self._shard_of_file[name]
                with contextlib.suppress(CorruptCacheError):
                    send_shards(self._cache.with_only(shard), self._origin, self)

    def fetch_all(self) -> None:
        self.fetch(self._cache.shards if self._cache else ())

    def build_on(self, cache: Manifest) -> None:
        """Makes the remote cache the one to go on from, unless an earlier run has done so.

        If another writer came first, what that run made here counts as an unfinished build.
        """
        staged = readable_manifest(self)
        if staged and _goes_on_from(staged, cache):
            return
        if staged and not self.read_draft():
            self.write_draft(staged)
        self.remove(MANIFEST)
        publish(self, cache)


def _goes_on_from(staged: Manifest, cache: Manifest) -> bool:
    if staged.lineage == cache.lineage:
        return staged.stop >= cache.stop
    return cache.lineage in staged.ancestors


@contextlib.contextmanager
def workspace(store: Store, while_waiting: Callable[[], None] = lambda: None) -> Iterator[Folder]:
    """The store's own folder, or else a staging folder.

    A staging folder is deleted at the end of the block. After an error it stays, to resume.
    """
    if folder := as_folder(store):
        with folder.locked(while_waiting):
            yield folder
        return
    refuse_foreign(store)
    staging = staging_folder(store)
    with staging.locked(while_waiting), planning_on(store, while_waiting):
        yield staging
        empty(staging)
    remove_if_empty(staging)


def deliver(manifest: Manifest, folder: Folder, store: Store, *, is_copy: bool = False) -> None:
    """Uploads a cache that was published in a staging folder."""
    if folder.url != store.url:
        remote = folder.remote_files() if isinstance(folder, Staging) else {}
        transfer(read_manifest(folder) or manifest, folder, store, trusted=remote, is_copy=is_copy)
