"""The dataset options, and the epochs that they give each host.

Imports no TensorFlow, so that a mistake is found before a long build.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import ArrayLike

from materialize.errors import UsageError
from materialize.limits import flag, is_flag, whole_number
from materialize.sampling.indices import Weights, checked_weights

Shuffle = bool | Literal["blocks"]
Fields = str | int | Sequence[str | int]
PadTo = Mapping[str | int, Sequence[int | None]] | Sequence[int | None]
PadValue = Mapping[str | int, float] | float
# The seed of hosts that were given none.
AGREED_SEED = 0


@dataclass(frozen=True, eq=False)
class ReadOptions:
    batch_size: int | None
    drop_remainder: bool
    shuffle: bool
    # Whether that shuffle keeps neighbours close in time, as `shuffle="blocks"` asks.
    in_blocks: bool
    shuffle_seed: int | None
    epochs: int | None
    # This host's index and the number of hosts, or None if the user did not split the data.
    shard: tuple[int, int] | None
    # How many elements this host takes in one step: one for each replica that it feeds.
    replicas: int
    start: int
    in_memory: bool
    fields: Fields | None
    pad_to: PadTo | None
    pad_value: PadValue
    masks: bool
    weights: Weights | None
    # The caller of `serve` reads this field, and turns it into weights.
    balance: str | int | None
    pad_batches: bool

    @property
    def host(self) -> int:
        return self.shard[0] if self.shard else 0

    @property
    def hosts(self) -> int:
        return self.shard[1] if self.shard else 1

    @property
    def element_size(self) -> int:
        """How many samples one element of the dataset holds, unless it is a short last batch."""
        return self.batch_size or 1

    @property
    def has_full_batches(self) -> bool:
        return self.drop_remainder or self.pad_batches


def read_options(
    *,
    batch_size: int | None = None,
    drop_remainder: bool = False,
    shuffle: Shuffle = False,
    shuffle_seed: int | None = None,
    epochs: int | None = 1,
    shard: Any = None,
    start: int = 0,
    in_memory: bool = False,
    fields: Fields | None = None,
    pad_to: PadTo | None = None,
    pad_value: PadValue = 0,
    masks: bool = False,
    weights: ArrayLike | None = None,
    balance: str | int | None = None,
    pad_batches: bool = False,
) -> ReadOptions:
    _check_fields(fields)
    _check_padding(pad_to, pad_value)
    if balance is not None and not _is_name(balance):
        raise UsageError(f"balance must be a field's name, such as 'label', got {balance!r}.")
    in_blocks = isinstance(shuffle, str) and shuffle == "blocks"
    if not in_blocks and not is_flag(shuffle):
        raise UsageError(f'shuffle must be True or False, or "blocks", got {shuffle!r}.')
    options = ReadOptions(
        batch_size=_optional_number("batch_size", batch_size, 1, 2**31 - 1),
        drop_remainder=flag("drop_remainder", drop_remainder),
        shuffle=bool(shuffle),
        in_blocks=in_blocks,
        shuffle_seed=_optional_number("shuffle_seed", shuffle_seed, 0, 2**63 - 1),
        epochs=_optional_number("epochs", epochs, 1, 2**24),
        shard=None if shard is None else _shard(shard),
        replicas=_replicas(shard),
        start=whole_number("start", start, 0, 2**62),
        in_memory=flag("in_memory", in_memory),
        fields=fields,
        pad_to=pad_to,
        pad_value=pad_value,
        masks=flag("masks", masks),
        weights=None if weights is None else checked_weights(weights),
        balance=balance,
        pad_batches=flag("pad_batches", pad_batches),
    )
    _check_together(options)
    return options


def _check_fields(fields: Any) -> None:
    if fields is None or _is_name(fields):
        return
    if not (isinstance(fields, tuple | list) and fields and all(map(_is_name, fields))):
        raise UsageError(f"fields must be a field's name or a list of them, got {fields!r}.")


def _check_padding(pad_to: Any, pad_value: Any) -> None:
    if not isinstance(pad_to, Mapping | tuple | list | None):
        raise UsageError(f"pad_to must be a dict such as {{'boxes': (100, 4)}}, got {pad_to!r}.")
    values = pad_value.values() if isinstance(pad_value, Mapping) else [pad_value]
    if not all(map(_is_number, values)):
        raise UsageError(f"pad_value must be a number, or a dict of them, got {pad_value!r}.")


def _check_together(options: ReadOptions) -> None:
    if options.masks and not options.pad_to:
        raise UsageError(
            "masks=True marks what pad_to adds, so it needs that too, as in "
            "pad_to={'tokens': (None,)}. None pads to the longest in each batch."
        )
    has_weights, has_balance = options.weights is not None, options.balance is not None
    if has_weights and has_balance:
        raise UsageError("Pass weights= or balance=, not both: balance sets the weights itself.")
    if options.pad_batches and (has_weights or has_balance):
        raise UsageError(
            "pad_batches=True serves every sample once, while weights= and balance= draw samples "
            "at random. Use pad_batches to evaluate, and the others to train."
        )
    if options.in_blocks and (has_weights or has_balance):
        raise UsageError(
            'shuffle="blocks" serves every sample once, while weights= and balance= draw single '
            "samples from anywhere. Leave out one of them. To balance a cache that does not fit in "
            "memory, select() a view with fewer of the common samples, and shuffle that in blocks."
        )
    if options.pad_batches and options.batch_size is None:
        raise UsageError("pad_batches=True fills up the last batch, so it needs a batch_size.")
    if options.pad_batches and options.start % options.replicas:
        raise UsageError(f"{start_within_a_step(options)} Otherwise the last step would be lost.")


def start_within_a_step(options: ReadOptions) -> str:
    return (
        f"start={options.start} counts batches, and each step takes {options.replicas} of them, "
        f"one for each of this host's replicas. Pass start=step * {options.replicas}."
    )


def _optional_number(name: str, value: Any, low: int, high: int) -> int | None:
    return None if value is None else whole_number(name, value, low, high)


def _is_number(value: Any) -> bool:
    is_text = getattr(getattr(value, "dtype", None), "kind", None) in ("S", "U")
    return hasattr(value, "__float__") and not is_text and not getattr(value, "shape", None)


def _is_name(name: Any) -> bool:
    return isinstance(name, str | int) and not isinstance(name, bool)


def _shard(shard: Any) -> tuple[int, int]:
    if hasattr(shard, "input_pipeline_id"):
        shard = shard.input_pipeline_id, shard.num_input_pipelines
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise UsageError(f"shard must be (index, count) or an InputContext, got {shard!r}.")
    count = whole_number("shard's count", shard[1], 1)
    return whole_number("shard's index", shard[0], 0, count - 1), count


def _replicas(shard: Any) -> int:
    """Only an `InputContext` tells. Call it once `_shard` has checked that."""
    if not hasattr(shard, "num_replicas_in_sync"):
        return 1
    in_all = whole_number("shard's replicas", shard.num_replicas_in_sync, 1)
    return max(in_all // int(shard.num_input_pipelines), 1)


@dataclass(frozen=True)
class Epochs:
    """The arithmetic of serving `count` samples on this host. An element is a batch or a sample."""

    options: ReadOptions
    count: int

    def __post_init__(self) -> None:
        if not self.elements:
            hosts = f" for each of {self.options.hosts} hosts" if self.options.hosts > 1 else ""
            raise UsageError(
                f"The cache's {self.count} samples do not make one full batch{hosts}. "
                "Store more samples, or lower batch_size."
            )

    @property
    def share(self) -> int:
        """How many of an epoch's samples fall to this host."""
        each, remainder = divmod(self.count, self.options.hosts)
        if self.options.pad_batches and self.options.host < remainder:
            return each + 1
        return each

    @property
    def earlier_shares(self) -> int:
        """How many fall to the hosts before this one."""
        each, remainder = divmod(self.count, self.options.hosts)
        extras = min(self.options.host, remainder) if self.options.pad_batches else 0
        return self.options.host * each + extras

    @property
    def elements(self) -> int:
        """How many elements an epoch has. It is the same on every host."""
        size = self.options.element_size
        if self.options.pad_batches:
            # Whole steps, since tf.distribute drops one that lacks a batch for any replica.
            replicas = self.options.replicas
            return _divide_up(self.count, size * replicas * self.options.hosts) * replicas
        if self.options.drop_remainder:
            return self.share // size
        return _divide_up(self.share, size)

    @property
    def rows(self) -> int:
        """How many rows this host serves in an epoch: its share, less a remainder or padded."""
        if self.options.has_full_batches:
            return self.elements * self.options.element_size
        return self.share

    @property
    def padding(self) -> int:
        """How many of those rows, at the end, only fill up the last step."""
        return max(self.rows - self.share, 0)

    @property
    def first_epoch(self) -> int:
        return self.options.start // self.elements

    @property
    def skipped_elements(self) -> int:
        """How many elements of the first epoch lie before `start`."""
        return self.options.start % self.elements

    @property
    def length(self) -> int | None:
        """How many elements the whole dataset has. None if it is endless."""
        if self.options.epochs is None:
            return None
        return max(self.options.epochs * self.elements - self.options.start, 0)


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)
