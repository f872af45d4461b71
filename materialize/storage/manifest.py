"""The manifest: the JSON file whose presence makes a folder a finished cache."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from materialize.errors import CorruptCacheError
from materialize.limits import MAX_FILE_BYTES, MAX_MANIFEST_BYTES, MAX_SAMPLES, MAX_SHARD_ROWS
from materialize.schema.fields import Schema
from materialize.storage.block import Block, Count, File, Run, Span, cut
from materialize.storage.envelope import unwrapped, wrap
from materialize.storage.records import Inputs, LogEntry, Origin, Part, Record, Skip
from materialize.storage.stores import Store
from materialize.storage.table import cursor_of, item_at, items_before

MANIFEST = "materialize.json"
# Fields that the first release did not write. Empty ones are left out.
_LATER_FIELDS = (
    "details", "reads", "codecs", "inputs", "input_reads", "input_keys", "skipped", "part",
    "reached", "ancestors", "last_update", "shard_size", "runs", "earlier",
)  # fmt: skip

Format = Literal["tf", "hdf5"]
_Hex = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{12,64}\Z")]


class Manifest(msgspec.Struct, frozen=True):
    """A finished cache, or (in the journal) what a build has sealed so far."""

    format: Format
    source: str
    key: _Hex
    ingredients: dict[str, str]
    # Manifests of one lineage agree on every sample that they both hold.
    lineage: _Hex
    schema: Schema | None = None
    shards: tuple[Block, ...] = ()
    # Which rows of the shards are its samples, in order, unless that is all of each in turn.
    runs: tuple[Run, ...] = ()
    # In a refreshed window: how many earlier samples were replaced, and how many of those
    # still lie at the start of the first shard.
    replaced: Count = 0
    skip: Count = 0
    # The samples in one pass over the source, once known, and whether it ends there.
    total: Count | None = None
    ended: bool = False
    # A hash of the first sample that a fresh copy of the source gave (see building.checks.repeats).
    opening: int | None = None
    # In a draft, the samples that the build was asked for.
    target: Count | None = None
    # The shards again, as the text that a running graph reads (see storage.status).
    listing: str = ""
    # Parts of the ingredients, by which a change is named more exactly.
    details: dict[str, str] = {}
    # The hash of each data file that the source was seen to read.
    reads: dict[str, str] = {}
    # In a draft, the codecs that its samples are stored with. It may have no schema yet.
    codecs: dict[str, str] = {}
    # The inputs of a `for_each` source, and the files that were read for one of them alone.
    inputs: Inputs | None = None
    input_reads: dict[str, str] = {}
    input_keys: dict[str, tuple[str, ...]] = {}
    skipped: tuple[Skip, ...] = ()
    part: Part | None = None
    # A cursor past the last sample, up to which the source is known to give nothing more.
    reached: Count = 0
    # The lineages that updates have made this one from, oldest first, and what the last one did.
    ancestors: tuple[_Hex, ...] = ()
    last_update: tuple[str, ...] = ()
    # The `shard_size` that a `for_each` cache was last built with, or 0 if none was given.
    shard_size: Count = 0
    # The snapshots that this cache has had, oldest first (see storage.snapshots).
    earlier: tuple[LogEntry, ...] = ()
    origin: Origin = msgspec.field(default_factory=Origin)

    @property
    def version(self) -> int:
        """The first format whose readers, which ignore unknown entries, would not misread it."""
        if self.runs:
            return 3
        of_records = 2 if self.codecs or self.inputs or self.skipped or self.part else 1
        return max(of_records, self.schema.format_version if self.schema else 1)

    @property
    def entries(self) -> Sequence[Block | Run]:
        """Its samples, in order."""
        return self.runs or self.shards

    @property
    def count(self) -> int:
        return sum(entry.rows for entry in self.entries) - self.skip

    @property
    def first(self) -> int:
        """The cursor at which the shards begin."""
        if self.shards and self.replaced > self.skip:
            return self.entries[0].first
        return cursor_of(self.part.first) if self.part else 0

    @property
    def stop(self) -> int:
        """The cursor after the last sample."""
        return self.entries[-1].stop if self.shards else self.first

    @property
    def reach(self) -> int:
        """The cursor at which drawing would go on."""
        return max(self.stop, self.reached)

    @property
    def has_digests(self) -> bool:
        """False if a release up to 0.2 wrote it."""
        return all(entry.digests for entry in self.entries)

    @property
    def lacks_raw_checks(self) -> bool:
        """Whether the stored bytes of exact codecs stand for samples in its snapshot."""
        has_exact = self.schema and any(field.has_exact_codec for field in self.schema.fields)
        return bool(has_exact) and not all(shard.has_raw_checks for shard in self.shards)

    @property
    def files(self) -> dict[str, File]:
        return {name: file for shard in self.shards for name, file in shard.files.items()}

    @property
    def stored_bytes(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def is_window(self) -> bool:
        """Whether a refresh has taken it past the source's first samples."""
        is_past_one_pass = self.inputs and self.stop > cursor_of(len(self.inputs.ids))
        return bool(self.replaced or is_past_one_pass)

    @property
    def items(self) -> range:
        """The items that it has reached. A window's may be any."""
        return range(0 if self.replaced else item_at(self.first), items_before(self.reach))

    def has_ids_of(self, other: "Manifest") -> bool:
        """For the inputs that this one has reached. Other ids would be joined to other labels."""
        if not (self.inputs and other.inputs):
            return True
        reached = items_before(self.stop)
        return self.inputs.ids[:reached] == other.inputs.ids[:reached]

    def record(self) -> Record:
        files = self.inputs.files if self.inputs else ()
        reached = range(self.items.start, min(self.items.stop, len(files)))
        listed = {at: files[at] for at in reached if files[at]}
        reads, input_reads, skipped = dict(self.reads), dict(self.input_reads), list(self.skipped)
        return Record(reads, input_reads, listed, skipped, dict(self.input_keys))

    def with_record(self, record: Record) -> "Manifest":
        inputs = self.inputs
        if inputs and record.files:
            files = (record.files.get(at, hashes) for at, hashes in enumerate(inputs.files))
            inputs = msgspec.structs.replace(inputs, files=tuple(files))
        skips: dict[object, Skip] = {}
        for skip in record.skipped:
            skips.setdefault(skip.id, skip)
        return msgspec.structs.replace(
            self,
            reads=dict(sorted(record.reads.items())),
            input_reads=dict(sorted(record.input_reads.items())),
            input_keys=dict(sorted(record.input_keys.items())),
            inputs=inputs,
            skipped=tuple(sorted(skips.values(), key=lambda skip: skip.item)),
        )

    def with_only(self, shard: Block) -> "Manifest":
        """For sending one shard."""
        return msgspec.structs.replace(self, shards=(shard,), runs=())

    def shard_spans(self, store: Store) -> list[Span]:
        """All the rows that lie in its shards, used or not."""
        return [Span(store, shard, 0, shard.rows) for shard in self.shards]

    def entry_spans(self, store: Store) -> list[Span]:
        """A span for each entry. These include the samples that a window has replaced."""
        return [self._span_of(run, store) for run in self.runs] or self.shard_spans(store)

    def _span_of(self, run: Run, store: Store) -> Span:
        shard = self.shards[run.shard]
        block = msgspec.structs.replace(shard, first=run.first, stop=run.stop, shift=run.shift)
        return Span(store, block, run.low, run.high, run)

    def spans(self, store: Store) -> list[Span]:
        return cut(self.entry_spans(store), self.skip, self.skip + self.count)

    def written_fields(self) -> dict[str, object]:
        fields = msgspec.structs.asdict(self)
        if self.origin == Origin():
            del fields["origin"]
        return {name: value for name, value in fields.items() if value or name not in _LATER_FIELDS}

    def encode(self, least_version: int = 1) -> bytes:
        return wrap(max(self.version, least_version), self.written_fields())

    def encode_as_draft(self) -> bytes:
        """Format 2 would take over its chunks, and leave their records behind."""
        return self.encode(3)


def read_manifest(store: Store, name: str = MANIFEST) -> Manifest | None:
    """Returns a manifest that is safe to act on, or None if there is no such file."""
    try:
        with store.open(name) as file:
            text = file.read(MAX_MANIFEST_BYTES + 1)
    except FileNotFoundError:
        return None
    with unwrapped(text, f"{store.url}/{name}") as body:
        return manifest_from(body, finished=name.startswith("materialize."))


def manifest_from(body: bytes, *, finished: bool) -> Manifest:
    """Raises `ValueError` unless it is safe to act on."""
    manifest = msgspec.json.decode(body, type=Manifest)
    _validate(manifest, finished)
    return manifest


def readable_manifest(store: Store) -> Manifest | None:
    """For a caller that is about to replace it, a damaged manifest is as good as none."""
    try:
        return read_manifest(store)
    except CorruptCacheError:
        return None


def _validate(manifest: Manifest, finished: bool) -> None:
    if manifest.schema is None:
        if finished or manifest.entries:
            raise ValueError("it has no schema")
        return
    manifest.schema.validate()
    used_rows = _used_rows(manifest, len(manifest.schema.fields))
    for number, shard in enumerate(manifest.shards):
        shard.validate(manifest.schema, used_rows.get(number))
        _validate_shard(shard)
    if manifest.count > MAX_SAMPLES:
        raise ValueError(f"it lists more than {MAX_SAMPLES:,} samples")
    if finished and manifest.count < (0 if manifest.part else 1):
        raise ValueError("it lists no samples")


def _used_rows(manifest: Manifest, fields: int) -> dict[int, int]:
    """Checks the runs, and returns the rows of each shard's longest."""
    longest: dict[int, int] = {}
    for run in manifest.runs:
        shard = manifest.shards[run.shard] if run.shard < len(manifest.shards) else None
        if shard is None or not run.low < run.high <= shard.rows or run.bytes > shard.bytes:
            raise ValueError("it lists a run that lies in no shard")
        if run.first > run.stop or len(run.digests) not in (0, fields):
            raise ValueError(f"a run of {shard.table} contradicts itself")
        longest[run.shard] = max(longest.get(run.shard, 0), run.rows)
    return longest


def _validate_shard(shard: Block) -> None:
    """Opening a bucket looks up no sizes, so these claims must be harmless even if false."""
    if shard.format == "chunk" or not shard.rows:
        raise ValueError(f"{shard.table} is not a shard")
    if shard.rows > MAX_SHARD_ROWS:
        raise ValueError(f"{shard.table} has more than {MAX_SHARD_ROWS:,} samples")
    sizes = [file.size for file in shard.files.values()]
    if max(sizes) > MAX_FILE_BYTES:
        raise ValueError(f"a file of {shard.table} is larger than {MAX_FILE_BYTES >> 40} TiB")
    if shard.bytes > sum(sizes):
        raise ValueError(f"the files of {shard.table} are too small for its samples")
