"""A TPU host's stand-in: a real TensorFlow worker in a process that has no Python interpreter.

Needs Linux with glibc, and a C compiler.
"""

import contextlib
import fcntl
import hashlib
import os
import select
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

_SOURCE = Path(__file__).resolve().with_suffix(".c")
_BUILD = _SOURCE.parents[2] / "build" / "bare_worker"
_TIMEOUT_SECONDS = 120


class BareWorker:
    """A running worker. Get one from `bare_worker()`."""

    def __init__(self, pid: int, port: int, sessions: contextlib.ExitStack) -> None:
        self.pid = pid
        self.port = port
        self._sessions = sessions

    def read(self, dataset: tf.data.Dataset) -> Iterator[Any]:
        """Iterates `dataset` on the worker, fetching one element for each `next`.

        Values are NumPy's, in the dataset's structure. Ragged and sparse fields come as
        `RaggedTensorValue` and `SparseTensorValue`. TensorFlow's errors come from `next`.
        """
        serialized = _serialize(dataset)
        with tf.Graph().as_default() as graph:
            # Fed, not embedded: the worker first meets the pipeline's ops when it builds them.
            graph_def = tf.compat.v1.placeholder(tf.string, ())
            remote = tf.data.experimental.from_variant(
                tf.raw_ops.DatasetFromGraph(graph_def=graph_def), dataset.element_spec
            )
            iterator = tf.compat.v1.data.make_initializable_iterator(remote)
            element = iterator.get_next()
        config = tf.compat.v1.ConfigProto(
            isolate_session_state=True, operation_timeout_in_ms=_TIMEOUT_SECONDS * 1000
        )
        session = tf.compat.v1.Session(f"grpc://127.0.0.1:{self.port}", graph, config)
        # An abandoned iterator must be closed while the worker can still answer.
        self._sessions.callback(session.close)
        with contextlib.closing(session):
            session.run(iterator.initializer, {graph_def: serialized})
            while True:
                try:
                    values = session.run(element)
                except tf.errors.OutOfRangeError as error:
                    # A read past the end of a file has the same code, and is a real failure.
                    if "End of sequence" in error.message:
                        return
                    raise
                yield values


@contextlib.contextmanager
def bare_worker() -> Iterator[BareWorker]:
    """Runs a worker on a free port of 127.0.0.1 until the block or this process ends."""
    command = [str(_binary()), str(os.getpid())]
    cluster = tf.train.ClusterSpec({"worker": ["127.0.0.1:0"]}).as_cluster_def()
    server_def = tf.train.ServerDef(cluster=cluster, job_name="worker", protocol="grpc")
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile())
        process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        )
        stack.callback(process.kill)
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(server_def.SerializeToString())
        ready, _, _ = select.select([process.stdout], [], [], _TIMEOUT_SECONDS)
        target = process.stdout.readline() if ready else b""
        if not target:
            log.seek(0)
            raise RuntimeError(f"The worker did not start:\n{log.read().decode(errors='replace')}")
        yield BareWorker(process.pid, int(target.rpartition(b":")[2]), stack)


def _serialize(dataset: tf.data.Dataset) -> bytes:
    """The dataset's graph, without the names of this process's devices."""
    serialized = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(dataset),
        external_state_policy=1,  # Ignore state, such as that of random ops.
    )
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        for node in nodes:
            node.ClearField("device")
    return bytes(graph.SerializeToString())


def _binary() -> Path:
    """Links the worker, once for each installation of TensorFlow and version of the C source."""
    libraries = Path(tf.sysconfig.get_lib()).resolve()
    digest = hashlib.sha256(os.fsencode(libraries) + _SOURCE.read_bytes()).hexdigest()[:16]
    binary = _BUILD / f"{tf.__version__}-{digest}"
    _BUILD.mkdir(parents=True, exist_ok=True)
    with open(f"{binary}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not binary.exists():
            # Renamed into place, so that a killed link leaves nothing that looks finished.
            with tempfile.TemporaryDirectory(dir=_BUILD) as folder:
                partial = Path(folder) / binary.name
                _link(libraries, partial)
                partial.replace(binary)
    return binary


def _link(libraries: Path, output: Path) -> None:
    command = [
        os.environ.get("CC", "cc"),
        str(_SOURCE),
        f"-o{output}",
        "-rdynamic",  # Exports the program's own bind().
        f"-L{libraries}",
        f"-Wl,-rpath,{libraries}",
        "-Wl,--no-as-needed,--allow-shlib-undefined",
        "-l:libtensorflow_cc.so.2",
        "-l:libtensorflow_framework.so.2",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"Could not link the worker:\n{result.stderr}")
