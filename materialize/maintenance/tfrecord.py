"""Exports a cache as TFRecord files of `tf.train.Example`s. docs/cli.md gives the encoding."""

import itertools
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from materialize.cache import Cache, finished_manifest
from materialize.errors import UsageError
from materialize.schema.codecs import codec_named
from materialize.schema.fields import Schema
from materialize.schema.tree import flatten_like
from materialize.storage.files import sync
from materialize.storage.folder import as_folder
from materialize.storage.locks import exclusive
from materialize.storage.manifest import Manifest
from materialize.storage.places import PathLike, open_store
from materialize.storage.sizes import field_sizes
from materialize.storage.stores import Store

DESCRIPTION = "features.json"
_SHARD_BYTES = 256 << 20
# Neither an int64 nor a float32 holds every value of these.
_RAW = {"float64", "uint64", "complex64", "complex128"}


def export_tfrecord(
    source: PathLike, destination: PathLike, *, shard_bytes: int = _SHARD_BYTES
) -> list[Path]:
    """Returns the files. Their folder appears whole, by one rename, or not at all."""
    origin, target = open_store(source), as_folder(open_store(destination))
    if target is None:
        raise UsageError(
            f"A TFRecord export to {destination} could be seen half written. "
            "Export to a local folder, and upload that."
        )
    manifest, folder = finished_manifest(origin), target.path.resolve()
    total = _raw_bytes(manifest, origin)
    count = min(max(-(-total // shard_bytes), 1), manifest.count)
    names = [f"part-{number:05}-of-{count:05}.tfrecord" for number in range(count)]
    cache = Cache(origin, manifest)
    description = _description(manifest, cache.snapshot, names)
    partial = folder.with_name(f".{folder.name}.materialize-partial")
    with exclusive(partial.with_name(f"{partial.name}.lock"), lambda: None):
        if present := target.sizes().keys():
            whole = present >= {DESCRIPTION, *names}
            if not whole or (folder / DESCRIPTION).read_bytes() != description:
                raise UsageError(f"{target.url} is not empty. Export to a new or empty folder.")
        else:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                assert manifest.schema
                _write(cache, manifest.schema, [partial / n for n in names])
                (partial / DESCRIPTION).write_bytes(description)
                for path in (*partial.iterdir(), partial):
                    sync(path)
                partial.replace(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            sync(folder.parent)
    return [folder / name for name in names]


def _raw_bytes(manifest: Manifest, origin: Store) -> int:
    assert manifest.schema
    if not manifest.schema.codecs:
        return sum(entry.bytes for entry in manifest.entries)
    return sum(size.raw for size in field_sizes(manifest.schema, manifest.spans(origin)))


def _encoding(dtype: str) -> str:
    if dtype in _RAW:
        return "raw"
    if dtype == "string":
        return "bytes_list"
    return "float_list" if "float" in dtype else "int64_list"


def _description(manifest: Manifest, snapshot: str, files: list[str]) -> bytes:
    assert manifest.schema
    features = {
        name: {"dtype": field.dtype, "shape": field.shape, "encoding": _encoding(field.dtype)}
        for name, field in zip(manifest.schema.tree.names(), manifest.schema.fields, strict=True)
    }
    for name, codec in manifest.schema.codecs.items():
        # The values are decoded, but they are not the source's own.
        if not codec_named(codec).is_exact:
            features[name]["decoded_from"] = codec
    described = {
        "key": manifest.key,
        "snapshot": snapshot,
        "first_sample": manifest.replaced,
        "samples": manifest.count,
        "files": files,
        "features": features,
    }
    return json.dumps(described, indent=2).encode() + b"\n"


def _write(cache: Cache, schema: Schema, paths: list[Path]) -> None:
    import tensorflow as tf

    samples, names = iter(cache), schema.tree.names()
    for number, path in enumerate(paths):
        rows = (len(cache) + len(paths) - 1 - number) // len(paths)
        try:
            with tf.io.TFRecordWriter(str(path)) as writer:
                for sample in itertools.islice(samples, rows):
                    example = tf.train.Example()
                    _fill(example.features.feature, schema, names, sample)
                    writer.write(example.SerializeToString(deterministic=True))
        except tf.errors.OpError as error:
            raise OSError(error.message) from error


def _fill(features: Any, schema: Schema, names: list[str], sample: Any) -> None:
    values = flatten_like(schema.tree, sample)
    for name, field, value in zip(names, schema.fields, values, strict=True):
        encoding = _encoding(field.dtype)
        if encoding == "raw":
            features[name].bytes_list.value.append(value.tobytes())
        else:
            dtype = {"bytes_list": "O", "float_list": "f4", "int64_list": "i8"}[encoding]
            values_list = getattr(features[name], encoding)
            values_list.SetInParent()
            values_list.value.extend(np.array(value, dtype).ravel().tolist())
        if field.varies:
            # A field's own name never holds a slash.
            features[f"{name}/shape"].int64_list.value.extend(value.shape)
