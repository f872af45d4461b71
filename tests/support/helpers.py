"""Sources and comparisons that many tests share."""

import contextlib
import itertools
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil

ROOT = Path(__file__).parents[2]


def image_and_label(i):
    return np.full((8, 8, 3), i % 251, np.uint8), i


def counting():
    for i in itertools.count():
        yield image_and_label(i)


def noise():
    while True:
        yield np.random.rand(4)


def labels(samples):
    """The labels of (image, label) samples or batches, from a cache or a dataset."""
    return [int(label) for _, batch in samples for label in np.atleast_1d(batch)]


def plain(value):
    """Nested NumPy values as something that `==` compares exactly, dtypes and NaNs included."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    if isinstance(value, bytes):
        return value
    array = np.asarray(value)
    return (
        array.dtype.name,
        array.shape,
        array.tolist() if array.dtype == object else array.tobytes(),
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def flip(path, at=None):
    with Path(path).open("r+b") as file:
        at = file.seek(0, 2) // 2 if at is None else at
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


class Log:
    """Counts calls across processes. Its content is no part of a source's key."""

    def __init__(self, path):
        self.path = str(path)

    def note(self, text):
        with open(self.path, "a") as file:
            file.write(f"{text}\n")

    def lines(self):
        return Path(self.path).read_text().splitlines() if Path(self.path).exists() else []


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def write_script(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text))
    return str(path)


def run_python(*args, timeout=240, **options):
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@contextlib.contextmanager
def running_python(*args, **options):
    with subprocess.Popen([sys.executable, *map(str, args)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def all_gone(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True
