"""What samples were made from: inputs, the files that were read, skipped items, and a part."""

from collections.abc import Mapping
from typing import Annotated

import msgspec

from materialize.storage.block import Count
from materialize.text import counted

InputId = int | str

# A longer record would make the manifest too large to read.
MOST_READS = 300_000
# What a record holds in place of a file's hash.
ABSENT = "-"
OWN_OUTPUT = "written by the source"
UNSTEADY = "changed during the build"
# Follows the hash of samples of a large file (see keys.files).
SAMPLED = "~"


class Inputs(msgspec.Struct, frozen=True):
    """The inputs of a `for_each` source, in order. Item number i is input i."""

    ids: tuple[InputId, ...]
    # A hash of each input's id and value.
    values: tuple[str, ...]
    # The hashes of each input's files, joined by commas.
    files: tuple[str, ...]
    # For rows of a table, the types in each column. They explain why every row has changed.
    columns: dict[str, str] = {}

    def __post_init__(self) -> None:
        if not 0 < len(self.ids) == len(self.values) == len(self.files):
            raise ValueError("its lists of inputs disagree")


class Skip(msgspec.Struct, frozen=True):
    """An item that failed and was left out."""

    item: Count
    id: InputId
    error: str


class Record(msgspec.Struct, omit_defaults=True):
    """What some samples were made from, besides the key and the values of their inputs.

    A chunk and a manifest each hold one. Whatever takes their samples adds it to its own.
    """

    # The hash of each file that the source was seen to read, by its name (see keys.scope): those
    # on which any sample may depend, and those on which only the inputs that name them do.
    reads: dict[str, str] = {}
    input_reads: dict[str, str] = {}
    # The hashes of the listed files, as in `Inputs.files`, by the input's position.
    files: dict[int, str] = {}
    skipped: list[Skip] = []
    # For each of `input_reads` that no input names outright, the keys in its path that tell whose
    # it is (see building.owners).
    input_keys: dict[str, tuple[str, ...]] = {}

    def add(self, other: "Record | None") -> None:
        """A file of which the two saw different contents becomes `UNSTEADY`, which none matches."""
        if other is None:
            return
        add_reads(self.reads, other.reads)
        add_reads(self.input_reads, other.input_reads)
        for position, hashes in other.files.items():
            if self.files.setdefault(position, hashes) != hashes:
                self.files[position] = unsteady(hashes)
        self.skipped += other.skipped
        for name, keys in other.input_keys.items():
            self.input_keys[name] = tuple(sorted({*keys, *self.input_keys.get(name, ())}))


def unsteady(hashes: str) -> str:
    """For an input's listed files."""
    return ",".join(UNSTEADY for _ in hashes.split(","))


def agree(entry: str, other: str) -> bool:
    """Whether two entries can be of one content. A large file may have been hashed both ways."""
    if entry == other or (SAMPLED in entry) == (SAMPLED in other):
        return entry == other
    sampled, whole = (entry, other) if SAMPLED in entry else (other, entry)
    return whole not in (UNSTEADY, OWN_OUTPUT) and sampled.partition(SAMPLED)[2] in ("", whole)


def add_reads(reads: dict[str, str], news: Mapping[str, str]) -> None:
    """Leaves out the files for which there is no room."""
    for name, entry in news.items():
        earlier = reads.get(name)
        if earlier is None:
            if len(reads) < MOST_READS:
                reads[name] = entry
        elif agree(earlier, entry):
            # The hash of the whole file is the stricter of the two.
            reads[name] = entry if SAMPLED in earlier else earlier
        else:
            reads[name] = OWN_OUTPUT if OWN_OUTPUT in (earlier, entry) else UNSTEADY


def conflicts(reads: Mapping[str, str], others: Mapping[str, str]) -> list[str]:
    """The files of which two records saw different contents."""
    return [
        name
        for name in sorted(reads.keys() & others.keys())
        if not agree(reads[name], others[name]) and OWN_OUTPUT not in (reads[name], others[name])
    ]


class Part(msgspec.Struct, frozen=True):
    """One share of a build that several machines split."""

    index: Count
    count: Annotated[int, msgspec.Meta(ge=1, le=2**62)]
    # The samples that the whole build was asked for.
    n: Count | None
    # Its share is the items from `first` up to `stop`, which is None until the source has told.
    first: Count = 0
    stop: Count | None = None
    # The items in one pass over the source, if it has a length.
    length: Count | None = None

    def __str__(self) -> str:
        return f"part {self.index}/{self.count}"


def share_of(items: int, index: int, count: int) -> range:
    """The items of one part, when all are split as evenly as they can be."""
    return range(index * items // count, (index + 1) * items // count)


class Change(msgspec.Struct, frozen=True, omit_defaults=True):
    """One way in which a snapshot differs from the one before."""

    what: str
    # If it is about inputs: how many, and the first few.
    count: Count = 0
    ids: tuple[InputId, ...] = ()

    def __str__(self) -> str:
        if not self.count:
            return self.what
        named = ", ".join([*map(repr, self.ids), *["..."] * (len(self.ids) < self.count)])
        return f"{counted(self.count, 'input')} {self.what}" + (f": {named}" if self.ids else "")


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a snapshot came about. None of it decides a hit."""

    # In ISO 8601. A build from nothing leaves it to the time of the manifest's file, and so gives
    # the same bytes each time.
    made: str = ""
    # In a cache that was shared or fetched: when it was last known to be fresh, in seconds.
    checked: float = 0
    changes: tuple[Change, ...] = ()
    commit: str = ""
    libraries: dict[str, str] = {}
    # The snapshots of the caches that its source holds.
    derived_from: tuple[str, ...] = ()

    def naming_only(self, ids: set[InputId]) -> "Origin":
        changes = (
            Change(one.what, one.count, tuple(name for name in one.ids if name in ids))
            for one in self.changes
        )
        return msgspec.structs.replace(self, changes=tuple(changes))


class LogEntry(msgspec.Struct, frozen=True):
    snapshot: str
    key: str
    samples: Count
    origin: Origin
