"""Reads as in a container: `unshare -rm python -m tests.reading.container FOLDER`."""

import fcntl
import gc
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

from materialize import load
from materialize.maintenance.catalog import prune
from materialize.storage.locks import is_pinned
from tests.support.caches import counted
from tests.support.helpers import labels

# More than the process may have descriptors.
MANY_SHARDS, DESCRIPTORS = 200, 180


def mount(kind, point, options="rw"):
    subprocess.run(["mount", "-t", kind, "-o", options, kind, point], check=True)


def mount_overlay(folder):
    # An overlay cannot be written into another, which this folder may be on.
    mount("tmpfs", folder)
    lower, upper, work, merged = layers = [Path(folder, name) for name in "abcd"]
    for layer in layers:
        layer.mkdir()
    mount("overlay", merged, f"lowerdir={lower},upperdir={upper},workdir={work}")
    return merged


def is_spared(path):
    gc.collect()
    return all(verdict.spared for verdict in prune(path, older_than=None, max_size=0))


def has_flock(path):
    """All that release 0.2 looks for."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def dataset_goes_on(path):
    dataset = counted(6, path).dataset(batch_size=2)
    if not is_spared(path):
        return False
    counted(9, path)
    seen = labels(dataset)
    del dataset
    return seen == list(range(6)) and not is_spared(path)


def held(cache):
    cache.__getitems__([0])
    return cache


def many_shards(path):
    reader = held(counted(MANY_SHARDS, path, 1))
    first, *others = tables = sorted(path.glob("*.rows"))
    results = {
        "every shard is pinned": len(tables) == MANY_SHARDS and all(map(is_pinned, tables)),
        "release 0.2 sees the folder and its last shard": has_flock(path) and has_flock(tables[-1]),
    }
    child = os.fork()
    if not child:
        del reader
        gc.collect()
        os._exit(0)
    os.waitpid(child, 0)
    results["a forked process releases nothing"] = is_pinned(first)
    dataset = load(path).select([0]).dataset()
    del reader
    gc.collect()
    results["pins end one by one"] = is_pinned(first) and not any(map(is_pinned, others))
    del dataset
    results["the last reader frees the folder"] = not is_spared(path)
    return results


def is_mapped_under(limit, path):
    Path("/sys/fs/cgroup/memory.max").write_text(f"{limit}\n")
    reader = held(counted(50, path))
    maps = Path("/proc/self/maps").read_text().splitlines()
    return any(str(reader.path) in line and ".data" in line for line in maps)


def main(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    try:
        overlay = mount_overlay(folder)
        mount("tmpfs", "/sys/fs/cgroup")
    except subprocess.CalledProcessError:
        return None
    return {
        "a dataset goes on": dataset_goes_on(overlay / "few"),
        **many_shards(overlay / "many"),
        "mapped without a limit": is_mapped_under("max", Path(folder, "free")),
        "not mapped past a limit": not is_mapped_under(10_000, Path(folder, "limited")),
    }


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1])))
