"""The folder of `load(local=, local_limit=)`, which keeps pieces for later epochs.

It has the cache's own files, as far as they fit: whole shards, and then the start of one more.
They are made at their full size but empty, and loaders fill in what they fetch. No file ever grows,
so processes share the folder without a word between them and never pass the limit. Nothing is
evicted either: each epoch needs every piece once, so no piece is worth more than another.

Beside each shard, `NAME.held` has a byte for each field of each piece, which says it is there.
That is only a hint. All that is read is checked, and fetched again if it fails.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from materialize.errors import UsageError, warn
from materialize.storage.block import Block, Span
from materialize.storage.files import make_shared_folder, round_up, share_like
from materialize.storage.folder import HARMLESS, LOCK, MIRROR, Folder
from materialize.storage.locks import exclusive
from materialize.storage.pieces import Piece, piece_edges
from materialize.storage.stores import LocalStore

_HELD = ".held"
# A file takes whole blocks of the disk, and its entry in the folder counts as one more.
_DISK_BLOCK = 4096


class Mirror(LocalStore):
    @classmethod
    def prepared(cls, folder: Folder, spans: list[Span], limit: int) -> "Mirror":
        """Keeps what the folder has of these spans, and deletes the rest."""
        mirror, wanted = cls(folder.path / MIRROR), _file_sizes(spans, limit)
        with exclusive(folder.path / LOCK, lambda: None):
            if others := sorted(folder.sizes().keys() - {MIRROR, LOCK, *HARMLESS}):
                raise UsageError(
                    f"{folder.url} holds other files than the pieces that local_limit= keeps, such "
                    f"as {others[0]!r}. Give local= a new or empty folder of its own."
                )
            make_shared_folder(mirror.path)
            found = mirror.sizes()
            changed = {_stem(name) for name, _ in found.items() ^ wanted.items()}
            # A file is never cut, since another process may have it mapped.
            for name in found:
                if _stem(name) in changed:
                    mirror.remove(name)
            for name, size in wanted.items():
                if _stem(name) in changed:
                    with (mirror.path / name).open("xb") as file:
                        share_like(file.fileno(), mirror.path.stat().st_mode & 0o666)
                        file.truncate(size)
        return mirror

    def holds(self, block: Block, fields: Sequence[int], pieces: range) -> NDArray[np.bool_]:
        """Whether it has those fields of each of these pieces."""
        held = np.zeros((len(pieces), len(block.fields)), bool)
        with contextlib.suppress(FileNotFoundError), self._held(block).open("rb", 0) as file:
            file.seek(pieces.start * len(block.fields))
            file.readinto(held.data)
        return np.asarray(held[:, fields].all(1))

    def keep(self, block: Block, fields: Sequence[int], number: int, piece: Piece) -> bool:
        """Returns whether the piece has a place here."""
        writes = [
            (self.path / name, start, data)
            for name, ranges in piece.ranges.items()
            for start, data in ranges
        ]
        first_flag, flag = number * len(block.fields), memoryview(b"\1")
        writes += [(self._held(block), first_flag + field, flag) for field in fields]
        try:
            with contextlib.ExitStack() as stack:
                paths = {path for path, _, _ in writes}
                files = {path: stack.enter_context(path.open("r+b", 0)) for path in paths}
                sizes = {path: os.fstat(file.fileno()).st_size for path, file in files.items()}
                if any(start + len(data) > sizes[path] for path, start, data in writes):
                    return False
                return all(
                    os.pwrite(files[path].fileno(), data, start) == len(data)
                    for path, start, data in writes
                )
        except FileNotFoundError:
            return False
        except OSError as error:
            warn(f"Cannot keep more in {self.url}, so it is fetched each time: {error.strerror}.")
            return False

    def _held(self, block: Block) -> Path:
        return self.path / (_stem(block.table) + _HELD)


def _stem(name: str) -> str:
    return name.partition(".")[0]


def _file_sizes(spans: list[Span], limit: int) -> dict[str, int]:
    sizes, room = {}, limit - 2 * _DISK_BLOCK
    for span in {span.block.table: span for span in spans}.values():
        block = span.block
        whole = {name: block.files[name].size for name in (block.table, *block.fields)}
        held = (len(piece_edges(span)) - 1) * len(block.fields)
        room -= round_up(held, _DISK_BLOCK) + (2 * len(whole) + 1) * _DISK_BLOCK
        if room <= 0:
            break
        total = sum(whole.values())
        sizes.update({name: size * min(room, total) // total for name, size in whole.items()})
        sizes[_stem(block.table) + _HELD] = held
        room -= total
    return sizes
