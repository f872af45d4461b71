"""How many samples and elements each host serves in an epoch, and where `start` falls."""

from dataclasses import dataclass

from materialize.errors import UsageError
from materialize.sampling.options import ReadOptions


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
