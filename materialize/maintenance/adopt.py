"""Takes in a cache that the stock recipe wrote, so that nobody regenerates in order to switch."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from materialize.building.builder import ensure
from materialize.building.request import make_request
from materialize.cache import Cache, load
from materialize.errors import StaleCacheError, UsageError
from materialize.keys.files import file_ingredients
from materialize.keys.key import Key
from materialize.maintenance.tf_cache_reader import TfCacheReader
from materialize.schema.samples import parse_signature
from materialize.schema.tree import Tree, flatten
from materialize.sources.indexed import indexed
from materialize.storage.manifest import Format
from materialize.storage.places import PathLike


def adopt(
    prefix: PathLike,
    path: PathLike,
    *,
    signature: Any = None,
    format: Format | None = None,
    batched: bool = False,
) -> Cache:
    """Copies what `Dataset.cache(prefix)` wrote into a cache at `path`, leaving it as it was.

    Stock files hold no structure: samples are tuples, or bare tensors, unless `signature` gives
    the dataset's `element_spec`. Pass `batched=True` if it was cached after `.batch`.

    The key is of the stock files' content, so open the result with `load`.

        ds = adopt("old/train", "cache/train").dataset(batch_size=64, shuffle=True)
    """
    text = os.fspath(prefix) if isinstance(prefix, os.PathLike) else prefix
    if not isinstance(text, str) or not text or "://" in text:
        raise UsageError(
            f"prefix must be the local path that was passed to Dataset.cache(), got {prefix!r}. "
            "Download the files of a remote cache first."
        )
    reader = TfCacheReader(os.path.expanduser(text))
    tree = _structure(reader, signature)

    def adopted(index: int) -> Any:
        return tree.pack(reader.tensor(index, field) for field in range(reader.fields))

    request = make_request(
        indexed(adopted, reader.samples),
        None,
        path,
        format=format,
        batched=batched,
        signature=signature,
        workers=1,
        version="adopted",
    )
    # The index holds a checksum of every tensor, so it stands for the data files too.
    (content,) = file_ingredients([Path(reader.index)]).values()
    options = {k: v for k, v in request.key.ingredients.items() if k in ("signature", "batched")}
    key = Key({"the adopted stock cache": content, **options})
    try:
        ensure(dataclasses.replace(request, key=key))
    except StaleCacheError as error:
        raise StaleCacheError(
            f"{request.url} holds a cache of other samples, or one adopted with other options. "
            "Delete it, or give another path.",
            error.changes,
        ) from None
    return load(request.url)


def _structure(reader: TfCacheReader, signature: Any) -> Tree:
    if signature is None:
        return flatten(0 if reader.fields == 1 else (0,) * reader.fields)[0]
    tree, specs = parse_signature(signature)
    if len(specs) != reader.fields:
        raise UsageError(
            f"signature= has {len(specs)} fields, and the samples of {reader.index} have "
            f"{reader.fields}. Pass the element_spec of the dataset that was cached."
        )
    return tree
