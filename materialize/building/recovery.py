"""Offers an assembler everything usable that earlier runs left in the folder."""

from materialize.building.assembler import Assembler, Offer
from materialize.errors import CorruptCacheError, warn
from materialize.storage.block import BlockReader, Span
from materialize.storage.chunk import read_chunk
from materialize.storage.folder import DAMAGE_NOTE
from materialize.storage.manifest import Manifest
from materialize.storage.verify import evident_damage, salvage, wrong_bytes


def offer_shards(assembler: Assembler, manifest: Manifest, *, report: bool) -> None:
    """Offers intact shards, and moves the intact samples of the others to the journal."""
    folder = assembler.folder
    if manifest.schema is None:
        return
    # The last shard is about to be copied into a longer one, so it is read through in any case.
    suspects = manifest.shards if (folder.path / DAMAGE_NOTE).exists() else manifest.shards[-1:]
    damage = {**evident_damage(folder, manifest), **wrong_bytes(folder, suspects)}
    if damage and report:
        lines = "; ".join(f"{name} {what}" for name, what in damage.items())
        warn(f"Repairing the cache at {folder.url}: {lines}.")
    for shard in manifest.shards:
        span = Span(folder, shard, 0, shard.rows)
        if damage.keys() & shard.files.keys():
            salvage(span, manifest.schema, folder.journal.path, manifest.lineage)
        elif all(offer.span != span for offer in assembler.waiting):
            assembler.offer(Offer(span, manifest.schema))


class ChunkFinder:
    """Offers each chunk of the journal once."""

    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self._seen: set[str] = set()

    def scan(self, *, distrust: bool = False) -> list[Offer]:
        """With `distrust`, reads chunks through and deletes damaged ones, to be made again."""
        folder = self._assembler.folder
        names = set(folder.chunk_names(self._assembler.draft.lineage))
        offers = []
        for name in sorted(names - self._seen):
            try:
                chunk = read_chunk(folder.journal.path / name)
                offer = Offer(chunk.span(folder.journal.path), chunk.schema, chunk.opens_stream)
                if distrust and chunk.schema:
                    with BlockReader(offer.span, chunk.schema) as reader:
                        for _ in reader.samples():
                            pass
            except CorruptCacheError:
                if not distrust:
                    raise
                folder.journal.remove(name)
            else:
                self._assembler.offer(offer)
                offers.append(offer)
        self._seen = names
        return offers
