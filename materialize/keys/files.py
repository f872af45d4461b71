"""Hashes the content of `depends_on`."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from materialize.errors import UsageError
from materialize.keys.code import short_hash
from materialize.storage.files import COPY_BYTES
from materialize.storage.folder import is_ours

_NOT_INPUT = {".git", "__pycache__", ".ipynb_checkpoints", ".DS_Store", "Thumbs.db"}
# A folder with more files than this is one ingredient, to keep the manifest small.
_NAMED_FILES = 200


def file_ingredients(paths: Sequence[Path]) -> dict[str, str]:
    ingredients = {}
    for number, path in enumerate(paths, 1):
        label = f"depends_on {number}: {path.name}"
        if path.is_file():
            ingredients[label] = _content(path)
        elif path.is_dir():
            files = {f.relative_to(path).as_posix(): _content(f) for f in _files(path, frozenset())}
            # The folder's own name is left out: it may be the checkout's.
            label = f"depends_on {number}: "
            if len(files) <= _NAMED_FILES:
                ingredients.update({label + name: digest for name, digest in files.items()})
            else:
                ingredients[label + "a large folder"] = short_hash(ascii(sorted(files.items())))
        else:
            raise UsageError(f"depends_on names {path}, which is not a file or a folder.")
    return ingredients


def _files(folder: Path, above: frozenset[str]) -> Iterator[Path]:
    """Follows links, as a source would, but not round in a circle."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in folder.iterdir():
        if entry.name not in _NOT_INPUT and not is_ours(entry.name):
            if entry.is_dir():
                yield from _files(entry, above | {real})
            elif entry.is_file():
                yield entry


def _content(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(COPY_BYTES):
            digest.update(piece)
    return digest.hexdigest()[:32]
