"""Checks the dataset options. Imports no TensorFlow, so that it can run before a long build."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from materialize.errors import UsageError
from materialize.limits import flag, whole_number

Fields = str | int | Sequence[str | int]
PadTo = Mapping[str | int, Sequence[int]] | Sequence[int]
PadValue = Mapping[str | int, float] | float


@dataclass(frozen=True)
class ReadOptions:
    batch_size: int | None
    drop_remainder: bool
    shuffle: bool
    shuffle_seed: int | None
    epochs: int | None
    # This host's index and the number of hosts, or None if the user did not split the data.
    shard: tuple[int, int] | None
    start: int
    in_memory: bool
    fields: Fields | None
    pad_to: PadTo | None
    pad_value: PadValue

    @property
    def host(self) -> int:
        return self.shard[0] if self.shard else 0

    @property
    def hosts(self) -> int:
        return self.shard[1] if self.shard else 1


def read_options(
    *,
    batch_size: int | None = None,
    drop_remainder: bool = False,
    shuffle: bool = False,
    shuffle_seed: int | None = None,
    epochs: int | None = 1,
    shard: Any = None,
    start: int = 0,
    in_memory: bool = False,
    fields: Fields | None = None,
    pad_to: PadTo | None = None,
    pad_value: PadValue = 0,
) -> ReadOptions:
    names = fields if isinstance(fields, tuple | list) and fields else [fields]
    if fields is not None and not all(map(_is_name, names)):
        raise UsageError(f"fields must be a field's name or a list of them, got {fields!r}.")
    if not isinstance(pad_to, Mapping | tuple | list | None):
        raise UsageError(f"pad_to must be a dict such as {{'boxes': (100, 4)}}, got {pad_to!r}.")
    values = pad_value.values() if isinstance(pad_value, Mapping) else [pad_value]
    if not all(hasattr(v, "__float__") and not getattr(v, "shape", None) for v in values):
        raise UsageError(f"pad_value must be a number, or a dict of them, got {pad_value!r}.")
    return ReadOptions(
        batch_size=None
        if batch_size is None
        else whole_number("batch_size", batch_size, 1, 2**31 - 1),
        drop_remainder=flag("drop_remainder", drop_remainder),
        shuffle=flag("shuffle", shuffle),
        shuffle_seed=None
        if shuffle_seed is None
        else whole_number("shuffle_seed", shuffle_seed, 0, 2**63 - 1),
        epochs=None if epochs is None else whole_number("epochs", epochs, 1, 2**24),
        shard=None if shard is None else _shard(shard),
        start=whole_number("start", start, 0, 2**62),
        in_memory=flag("in_memory", in_memory),
        fields=fields,
        pad_to=pad_to,
        pad_value=pad_value,
    )


def _is_name(name: Any) -> bool:
    return isinstance(name, str | int) and not isinstance(name, bool)


def _shard(shard: Any) -> tuple[int, int]:
    if hasattr(shard, "input_pipeline_id"):
        shard = shard.input_pipeline_id, shard.num_input_pipelines
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise UsageError(f"shard must be (index, count) or an InputContext, got {shard!r}.")
    count = whole_number("shard's count", shard[1], 1)
    return whole_number("shard's index", shard[0], 0, count - 1), count
