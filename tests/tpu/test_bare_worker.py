"""The stand-in for a TPU host runs pure graphs, and fails on Python as a real one does."""

import os
import select
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.support.bare_worker import bare_worker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the worker needs Linux")


def test_worker_has_tensorflow_but_no_python(worker):
    maps = Path(f"/proc/{worker.pid}/maps").read_text()
    assert "libtensorflow_cc" in maps
    assert "libpython" not in maps
    assert "_pywrap_tensorflow" not in maps
    # An interpreter can be linked statically, and then no libpython shows.
    assert not Path(f"/proc/{worker.pid}/exe").samefile(sys.executable)


def test_worker_listens_on_loopback_only(worker):
    files = {os.readlink(fd) for fd in Path(f"/proc/{worker.pid}/fd").iterdir()}
    listening = {
        row[1]
        for table in Path(f"/proc/{worker.pid}/net").glob("tcp*")
        for row in map(str.split, table.read_text().splitlines()[1:])
        if row[3] == "0A" and f"socket:[{row[9]}]" in files
    }
    loopback = ("0100007F", "0000000000000000FFFF00000100007F")  # Plain, and mapped to IPv6.
    assert listening
    assert listening <= {f"{address}:{worker.port:04X}" for address in loopback}


def test_pure_pipeline_reads_in_its_own_structure(worker):
    dataset = tf.data.Dataset.range(5).map(
        lambda i: (tf.fill((2,), i), {"name": tf.strings.as_string(i)})
    )
    batches = list(worker.read(dataset.batch(2)))
    assert tf.executing_eagerly()
    assert len(batches) == 3
    assert isinstance(batches[0][0], np.ndarray)
    np.testing.assert_equal(batches, list(dataset.batch(2).as_numpy_iterator()))


def test_ragged_batches_read(worker):
    (batch,) = worker.read(tf.data.Dataset.range(3).map(tf.range).ragged_batch(3))
    assert batch.to_list() == [[], [0], [0, 1]]


def test_reads_are_lazy_and_independent(worker):
    endless = tf.data.Dataset.range(3).repeat()
    first, second = worker.read(endless), worker.read(endless)
    assert [next(first), next(first), next(second), next(first), next(first)] == [0, 1, 0, 2, 0]


def test_from_generator_fails_for_want_of_python(worker):
    dataset = tf.data.Dataset.from_generator(
        lambda: iter([1, 2]), output_signature=tf.TensorSpec((), tf.int32)
    )
    assert list(dataset.as_numpy_iterator()) == [1, 2]
    with pytest.raises(tf.errors.OpError, match=r"OpKernel.*PyFunc|PyFunc.*OpKernel"):
        next(worker.read(dataset))


def test_errors_surface_at_the_element_that_fails(worker, tmp_path):
    (tmp_path / "present").write_bytes(b"sample")
    names = [str(tmp_path / "present"), str(tmp_path / "absent")]
    elements = worker.read(tf.data.Dataset.from_tensor_slices(names).map(tf.io.read_file))
    assert next(elements) == b"sample"
    with pytest.raises(tf.errors.NotFoundError, match="absent"):
        next(elements)


def test_worker_stops_with_its_block_despite_an_open_iterator():
    with bare_worker() as worker:
        elements = worker.read(tf.data.Dataset.range(3))
        assert next(elements) == 0
    assert not Path(f"/proc/{worker.pid}").exists()


def test_worker_dies_with_its_parent():
    script = (
        "import sys\n"
        "from tests.support.bare_worker import bare_worker\n"
        "with bare_worker() as worker:\n"
        "    print(worker.pid, flush=True)\n"
        "    sys.stdin.read()\n"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as parent:
        pid = int(parent.stdout.readline())
        # The worker holds the only writing end of this pipe, so its exit shows as end of file.
        with open(f"/proc/{pid}/fd/1", "rb") as output:
            parent.kill()
            assert select.select([output], [], [], 60)[0]
            assert output.read() == b""
