"""On shared storage, another host may delete a file at any time, so `follow` maps none."""

import numpy as np
import pytest
import tensorflow as tf

from materialize import follow, indexed, stream
from materialize.reading import live
from materialize.storage import files
from tests.support.caches import store
from tests.support.helpers import image_and_label, labels, wait_for


@pytest.fixture
def on_nfs(tmp_path, monkeypatch):
    table = tmp_path / "mounts"
    table.write_text(
        "/dev/sda / ext4 rw 0 0\n"
        f"systemd-1 {tmp_path} autofs rw 0 0\n"
        f"host:/data {tmp_path} nfs4 rw 0 0\n"
        f"tmpfs {tmp_path}/my\\040disk tmpfs rw 0 0\n"
    )
    monkeypatch.setattr(files, "MOUNT_TABLE", table)


@pytest.fixture
def no_maps(monkeypatch):
    def refuse(*_):
        raise AssertionError("mapped")

    monkeypatch.setattr(live, "map_file_named_later", refuse)


@pytest.mark.usefixtures("on_nfs")
def test_the_nearest_mount_decides(tmp_path):
    (tmp_path / "link").symlink_to("my disk")
    names = ["cache", "my disk/cache", "my disks", "link/cache", ".."]
    shared = [files.is_on_shared_storage(tmp_path / name) for name in names]
    assert shared == [True, False, True, False, False]


@pytest.mark.parametrize(("kind", "shared"), [("fuse", True), ("fuse.x", True), ("fuseblk", False)])
def test_a_fuse_mount_is_shared_unless_it_is_a_disk(tmp_path, monkeypatch, kind, shared):
    (tmp_path / "mounts").write_text(f"/dev/sda / ext4 rw 0 0\nbucket {tmp_path} {kind} rw 0 0\n")
    monkeypatch.setattr(files, "MOUNT_TABLE", tmp_path / "mounts")
    assert files.is_on_shared_storage(tmp_path / "cache") == shared


@pytest.mark.usefixtures("on_nfs", "no_maps")
def test_a_file_that_goes_away_is_an_error_and_not_a_signal(path, format, monkeypatch):
    monkeypatch.setattr(live, "_UNMAPPED_ROUND_ROWS", 6)
    samples = [(np.full(5, i), b"x" * i) for i in range(10)]
    store(samples, path, format=format, shard_size=200)
    batches, seen = follow(path, batch_size=3).as_numpy_iterator(), set()
    for _ in range(40):
        numbers, texts = next(batches)
        assert numbers[:, 4].tolist() == [len(text) for text in texts]
        seen.update(numbers[:, 0])
    assert seen == set(range(10))
    for file in path.glob("shard-*"):
        file.write_bytes(b"")
    with pytest.raises(tf.errors.OpError, match="cut_short"):
        wait_for(lambda: not next(batches))


@pytest.mark.usefixtures("on_nfs", "no_maps")
def test_a_follower_keeps_up_with_a_refresh_and_a_stream_still_maps(path):
    with stream(indexed(image_and_label), 32, path, workers=1, refresh=True) as refreshing:
        batches = iter(follow(path, batch_size=4))
        first = max(labels([next(batches)]))
        wait_for(lambda: min(labels([next(batches)])) > first + 64)
        with pytest.raises(AssertionError, match="mapped"):
            refreshing.dataset()
