"""The dtype and shape of each field, and how they widen as samples arrive."""

import functools
import math
from collections.abc import Mapping
from typing import Annotated, Any, cast

import msgspec
import numpy as np

from materialize.errors import UsageError
from materialize.limits import MAX_FIELDS, MAX_RANK, MAX_SAMPLE_BYTES
from materialize.schema.codecs import BLANK, codec_named, levels_of
from materialize.schema.tree import Path, Tree, Unstorable, different_fields

# Each dtype's number in TensorFlow's types.proto.
DTYPES = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "string": 7,
    "complex64": 8, "int64": 9, "bool": 10, "bfloat16": 14, "uint16": 17, "complex128": 18,
    "float16": 19, "uint32": 22, "uint64": 23,
}  # fmt: skip
_CHANNEL_COUNTS = {1, 3, 4}
# Only an array with no items can come near this and stay within the size of a sample.
MAX_DIMENSION = 2**31

Shape = tuple[int | None, ...]
_Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_DIMENSION)]


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        return cast(np.dtype[Any], np.dtype(ml_dtypes.bfloat16))
    return np.dtype(object if name == "string" else name)


# A field without a codec has the JSON that it always had, which shards' names depend on.
class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """The dtype and shape are what a reader is given, whatever the codec."""

    dtype: str
    shape: Annotated[tuple[_Size | None, ...], msgspec.Meta(max_length=MAX_RANK)]
    codec: str = ""

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}" + (f" as {self.codec}" if self.codec else "")

    @property
    def varies(self) -> bool:
        return None in self.shape

    @property
    def is_compressed(self) -> bool:
        """Whether its values are stored as opaque bytes."""
        return bool(self.codec) and codec_named(self.codec).compresses

    @property
    def has_exact_codec(self) -> bool:
        return bool(self.codec) and codec_named(self.codec).is_exact

    @property
    def may_have_frames(self) -> bool:
        """Whether a value may be other than one image file with the value's own shape."""
        if not self.codec:
            return False
        codec = codec_named(self.codec)
        return codec.is_image and not codec.holds_one_image(self.shape)

    @property
    def format_version(self) -> int:
        """The first that can read it."""
        if self.may_have_frames or (self.codec, self.dtype) == ("png", "int16"):
            return 3
        return 2 if self.codec else 1

    @property
    def extent_columns(self) -> int:
        """A value's extent is its shape, followed for compressed text by its size in bytes."""
        return len(self.shape) + (self.dtype == "string" and bool(self.codec))

    @property
    def decoded(self) -> "Field":
        return Field(self.dtype, self.shape)

    @property
    def stored(self) -> "Field":
        """The field without a codec whose values are fetched in the same way as this one's."""
        if not self.codec:
            return self
        if not self.is_compressed:
            return Field(codec_named(self.codec).kind, self.shape)
        if not self.extent_columns:
            return Field("string", ())
        # Bytes of any length, with as many columns in the row table.
        return Field("uint8", (None,) * self.extent_columns)

    @property
    def row_bytes(self) -> int:
        """The stored size of every sample's value, or 0 if only the row table can say."""
        if self.codec:
            return self.stored.row_bytes
        if self.dtype == "string":
            return 0
        return math.prod(size or 0 for size in self.shape) * numpy_dtype(self.dtype).itemsize

    def filled_from(self, other: "Field") -> "Field":
        """A field of nothing but empty lists takes the other's dtype and rank, with no rows."""
        # float64 is what NumPy says when it does not know.
        knows_more = other.shape != BLANK or self.dtype == "float64"
        if self.shape != BLANK or not other.shape or not knows_more:
            return self
        return Field(other.dtype, (0, *(size or 0 for size in other.shape[1:])), self.codec)

    def widened(self, other: "Field", name: str) -> "Field":
        if (self.filled_from(other), other.filled_from(self)) != (self, other):
            remedy = "One has only empty values, so declare its dtype and shape in signature=."
        elif self.dtype != other.dtype:
            remedy = "Yield one dtype throughout, or declare the one to store in signature=."
        elif {len(self.shape), len(other.shape)} == {2, 3}:
            remedy = "Yield the same number of dimensions throughout (convert grey images to RGB)."
        elif len(self.shape) != len(other.shape):
            remedy = "Yield the same number of dimensions throughout."
        elif self.codec != other.codec:
            remedy = "Use one codec throughout."
        elif self._changes_channels(other):
            remedy = "Convert images to one mode, or declare that dimension None in signature=."
        else:
            pairs = zip(self.shape, other.shape, strict=True)
            return Field(self.dtype, tuple(a if a == b else None for a, b in pairs), self.codec)
        raise Unstorable(f"field {name!r} was expected to be {self}, got {other}. {remedy}")

    def check_codec(self) -> None:
        """Raises `Unstorable` unless the codec can hold values of this dtype and shape."""
        if self.codec:
            codec = codec_named(self.codec)
            codec.check_fit(self.dtype, self.shape)
            if codec.bounds:
                levels_of(codec, numpy_dtype(self.dtype))

    def _changes_channels(self, other: "Field") -> bool:
        last = {*self.shape[-1:], *other.shape[-1:]}
        return len(self.shape) == 3 and len(last) == 2 and last <= _CHANNEL_COUNTS


class Schema(msgspec.Struct, frozen=True):
    tree: Tree
    fields: Annotated[tuple[Field, ...], msgspec.Meta(min_length=1, max_length=MAX_FIELDS)]

    def __str__(self) -> str:
        pairs = zip(self.tree.names(), self.fields, strict=True)
        return ", ".join(f"{name}: {field}" for name, field in pairs)

    @property
    def codecs(self) -> dict[str, str]:
        """The codec of each field that has one, by its name."""
        pairs = zip(self.tree.names(), self.fields, strict=True)
        return {name: field.codec for name, field in pairs if field.codec}

    @property
    def lossy_codecs(self) -> dict[str, str]:
        return {name: text for name, text in self.codecs.items() if not codec_named(text).is_exact}

    @property
    def format_version(self) -> int:
        return max(field.format_version for field in self.fields)

    def with_codecs(self, codecs: Mapping[str, str]) -> "Schema":
        """The same fields under these codecs and no others."""
        pairs = zip(self.fields, codec_of_each_field(self.tree, codecs), strict=True)
        return Schema(self.tree, tuple(Field(old.dtype, old.shape, codec) for old, codec in pairs))

    def filled_from(self, other: "Schema | None") -> "Schema":
        """Samples must be written again, by `samples.filled`, to be read under the result."""
        has_blanks = any(field.shape == BLANK for field in self.fields)
        if not has_blanks or other is None or self.tree != other.tree:
            return self
        return Schema(self.tree, tuple(map(Field.filled_from, self.fields, other.fields)))

    def widened(self, other: "Schema") -> "Schema":
        """The narrowest schema that holds both. Raises `Unstorable` if there is none."""
        if self == other:
            return self
        if self.tree != other.tree:
            raise Unstorable(different_fields(self.tree, other.tree))
        rows = zip(self.fields, other.fields, self.tree.names(), strict=True)
        return Schema(self.tree, tuple(a if a == b else a.widened(b, name) for a, b, name in rows))

    def validate(self) -> None:
        """Raises `ValueError` unless a build could have written this schema."""
        if len(set(self.tree.names())) != len(self.fields):
            raise ValueError("the structure and the fields disagree")
        self.tree.pack(self.tree.paths())
        for field in self.fields:
            if field.dtype not in DTYPES or field.decoded.row_bytes > MAX_SAMPLE_BYTES:
                raise ValueError(f"no field can be {field}")
            try:
                field.check_codec()
            except (Unstorable, UsageError):
                raise ValueError(f"no field can be {field}") from None


def grafted(schemas: Mapping[Path, Schema]) -> Schema:
    """The schema at `()`, with each of the others under a new key of one of its dicts."""
    tree = schemas[()].tree
    fields: dict[Path, Field] = {}
    for path, schema in sorted(schemas.items()):
        tree = tree.with_branch(path, schema.tree)
        paths = [(*path, *rest) for rest in schema.tree.paths()]
        fields.update(zip(paths, schema.fields, strict=True))
    return Schema(tree, tuple(fields[path] for path in tree.paths()))


def codec_of_each_field(tree: Tree, codecs: Mapping[str, str]) -> list[str]:
    """A field without one gets the empty text."""
    chosen = [""] * len(tree.paths())
    for name, codec in codecs.items():
        position = _position_for_codec(tree, name)
        if position is None:
            raise UsageError(
                f"There is no field {name!r} to give the codec {codec}. "
                f"The fields are {tree.names()}."
            )
        if chosen[position]:
            raise UsageError(f"codecs names field {name!r} twice. Give it one codec.")
        chosen[position] = codec
    return chosen


@functools.lru_cache(1024)
def _position_for_codec(tree: Tree, name: str) -> int | None:
    # Manifests and keys hold codecs by dotted name, so that is what "a.b" means if it is both.
    positions = tree.positions(name)
    return positions[-1] if positions else None
