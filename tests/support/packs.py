"""A folder that mirrors a bucket, with packs so small that a tiny cache has many."""

from pathlib import Path

from materialize.storage import packs, transfer


def shrink_packs(setattr, size):
    setattr(packs, "PACK_BYTES", size)
    setattr(packs, "LEAST_BUNDLE_BYTES", size * 2)
    setattr(transfer, "_UNPACKED_BYTES", size // 2)


def cut_as_released(setattr, size):
    """Uploads make an object of each pack, as release 0.2 did."""

    def cutting(shard, table):
        rows_per_pack = -(-shard.rows // -(-(shard.bytes + table.nbytes) // size))
        return packs.Cutting(shard.rows, rows_per_pack, -(-shard.rows // rows_per_pack), bundles=0)

    setattr(transfer, "new_cutting", cutting)


def new_mirror(path):
    (path / packs.PACKS).mkdir(parents=True)
    return path


def objects(folder):
    """The content of every file, at any depth."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
