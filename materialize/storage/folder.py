"""A cache's local folder: which names are ours, who may write, and what may be deleted."""

import contextlib
import io
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from materialize.errors import CorruptCacheError, UsageError
from materialize.storage.block import CHUNK_FILE, SHARD_FILE
from materialize.storage.files import (
    TEMPORARY,
    check_replaceable,
    check_writable,
    make_shared_folder,
)
from materialize.storage.locks import exclusive, is_pinned
from materialize.storage.manifest import MANIFEST, Manifest, read_manifest
from materialize.storage.stores import LocalStore, Store

JOURNAL = "materialize.journal"
LOCK = "materialize.lock"
# Left by a verify that found damage, so that the next build looks at every byte too.
DAMAGE_NOTE = "materialize.damaged"
# Says that the folder is a copy that `load(local=)` keeps, and may replace.
COPY_NOTE = "materialize.copy"
# A folder with the pieces that `load(local=, local_limit=)` keeps. It is no part of any cache.
MIRROR = "materialize.pieces"
# The starts of the names of a kept manifest, and of the holds on one (see storage.kept).
KEPT, TAG, UNTIL = "materialize.snapshot-", "materialize.tag-", "materialize.until-"
KEPT_NAME = r"[0-9a-f]{16}(-[0-9a-f]{16})?"
DRAFT, STATUS = "draft.json", "status.json"
# In the journal: release 0.2's notes, and a draft that a later one, of other inputs, took over.
NOTES, EARLIER_DRAFT = ".notes", ".draft"

_LEFTOVER = re.compile(rf"{SHARD_FILE}|{TEMPORARY}[0-9a-f]{{32}}(\.[\w-]+)?")
_KEEPING = re.compile(rf"({KEPT}|{UNTIL}){KEPT_NAME}|{TAG}[0-9a-f]{{32}}")
HARMLESS = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", ".gitignore", ".gitkeep"}


def is_leftover(name: str) -> bool:
    """Whether a file is ours, and of no use unless a manifest lists it."""
    return bool(_LEFTOVER.fullmatch(name))


def is_journal_file(name: str) -> bool:
    is_work = name.endswith((NOTES, EARLIER_DRAFT)) or bool(re.fullmatch(CHUNK_FILE, name))
    return is_work or name in (DRAFT, STATUS) or is_leftover(name)


def is_ours(name: str) -> bool:
    is_fixed = name in (MANIFEST, JOURNAL, LOCK, DAMAGE_NOTE, COPY_NOTE)
    return is_fixed or is_leftover(name) or bool(_KEEPING.fullmatch(name))


def names_with(start: str, store: Store) -> set[str]:
    """Of one kind of the files that keep snapshots."""
    # In a local folder, `sizes` looks up every file, and each hit comes here.
    names = os.listdir(store.url) if store.is_local and os.path.isdir(store.url) else store.sizes()
    return {name for name in names if name.startswith(start) and _KEEPING.fullmatch(name)}


def refuse_foreign(store: Store) -> None:
    names = store.sizes().keys()
    foreign = sorted(name for name in names - HARMLESS if not is_ours(name))
    if foreign and not names & {MANIFEST, JOURNAL}:
        raise UsageError(
            f"{store.url} holds files that are not a cache's, such as {foreign[0]!r}. "
            "Give the cache a new or empty folder of its own."
        )


class Folder(LocalStore):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.journal = LocalStore(path / JOURNAL)

    @contextlib.contextmanager
    def locked(self, while_waiting: Callable[[], None] | None = None) -> Iterator[None]:
        """Holds the writers' lock, which dies with its process.

        `while_waiting` is called a few times a second, and may raise to give up. Without it, a
        lock that is held raises `BlockingIOError` at once.
        """
        refuse_foreign(self)
        if self.journal.path.is_symlink() or (self.path / LOCK).is_symlink():
            raise CorruptCacheError(f"{JOURNAL} or {LOCK} in {self.url} is a link. Delete it.")
        with exclusive(self.path / LOCK, while_waiting):
            check_writable(self.journal.path)
            check_replaceable(self.path / MANIFEST)
            yield

    def read_draft(self) -> Manifest | None:
        return read_manifest(self.journal, DRAFT)

    def write_draft(self, draft: Manifest) -> None:
        make_shared_folder(self.journal.path)
        self.journal.put(DRAFT, io.BytesIO(draft.encode_as_draft()))

    def set_aside(self, draft: Manifest) -> None:
        """Keeps a draft's shards and chunks for the one that is about to replace it."""
        self.journal.put(draft.lineage + EARLIER_DRAFT, io.BytesIO(draft.encode_as_draft()))

    def earlier_drafts(self) -> list[Manifest]:
        drafts = []
        for path in sorted(self.journal.path.glob(f"*{EARLIER_DRAFT}")):
            # What a damaged one held is made again.
            with contextlib.suppress(CorruptCacheError):
                drafts.append(read_manifest(self.journal, path.name))
        return [draft for draft in drafts if draft]

    def chunk_names(self, lineage: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return [
                name
                for name in os.listdir(self.journal.path)
                if name.startswith(lineage) and re.fullmatch(CHUNK_FILE, name)
            ]
        return []

    def note_logs(self, lineage: str) -> list[str]:
        return sorted(path.name for path in self.journal.path.glob(f"{lineage}-*{NOTES}"))

    def _rows_in_chunks(self, lineage: str, since: int) -> int:
        chunks = (name.split("-") for name in self.chunk_names(lineage))
        rows = {int(first): int(count) for _, first, count, _ in chunks}
        return sum(count for first, count in rows.items() if first >= since)

    def committed(self, draft: Manifest) -> int:
        """About how many samples an unfinished build has kept."""
        return draft.count + self._rows_in_chunks(draft.lineage, draft.stop)

    def holds_work_past(self, manifest: Manifest, draft: Manifest) -> bool:
        """Whether an unfinished build has made samples that the manifest does not list."""
        if (draft.lineage, draft.replaced) != (manifest.lineage, manifest.replaced):
            return self.committed(draft) > 0 or bool(self.earlier_drafts())
        return draft.stop > manifest.stop or self._rows_in_chunks(draft.lineage, manifest.stop) > 0

    def sweep_journal(self, lineage: str) -> None:
        """Deletes half-written files, and chunks from a killed build of another source."""
        kept = {DRAFT, STATUS, *self.chunk_names(lineage)}
        for earlier in self.earlier_drafts():
            kept.update(self.chunk_names(earlier.lineage), [earlier.lineage + EARLIER_DRAFT])
        for name in self.journal.sizes().keys() - kept:
            self.journal.remove(name)

    def clear_journal(self) -> None:
        # The draft goes last: until then, whatever remains still has an owner.
        for name in sorted(self.journal.sizes(), key=lambda name: name == DRAFT):
            self.journal.remove(name)
        # A worker whose parent was killed may still add a chunk. It is swept up next time.
        with contextlib.suppress(OSError):
            self.journal.path.rmdir()

    def leftovers(self, *kept: Manifest | None) -> set[str]:
        manifests = [*filter(None, kept), *self.earlier_drafts()]
        listed = {name for manifest in manifests for name in manifest.files}
        return self.less_kept({name for name in self.sizes() if is_leftover(name)} - listed)

    def less_kept(self, names: set[str]) -> set[str]:
        """Those of these files that no kept snapshot needs."""
        for file in names_with(KEPT, self) if names else ():
            try:
                kept = read_manifest(self, file)
            except CorruptCacheError:
                # It may have listed any shard.
                return {name for name in names if name.startswith(TEMPORARY)}
            names = names.difference(kept.files if kept else ())
        return names

    def collect(self, *kept: Manifest | None, regardless: Collection[str] = ()) -> None:
        """Deletes files that no kept manifest lists, sparing pinned ones not in `regardless`."""
        for name in sorted(self.leftovers(*kept)):
            if name in regardless or not is_pinned((self.path / name).with_suffix(".rows")):
                self.remove(name)


def as_folder(store: Store) -> Folder | None:
    """None for a remote store, which has no lock, journal or pins."""
    return Folder(store.path) if isinstance(store, LocalStore) else None
