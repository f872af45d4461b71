"""A cache as a source for PyTorch and Grain, in processes where TensorFlow cannot be imported."""

import collections
import os
import subprocess
import sys

import numpy as np
import pytest

from materialize import UsageError, build, indexed
from tests.support.helpers import ROOT, flip, run_python, write_script
from tests.support.manual import block

Sample = collections.namedtuple("Sample", "image id name")


def sample(i):
    return Sample(np.full((128, 128, 3), i, np.uint8), i, f"n{i}")


@pytest.fixture
def run(tmp_path):
    """Runs a script. Importing TensorFlow fails in it, and in its workers."""
    hidden = write_script(tmp_path / "hidden" / "tensorflow.py", "raise ImportError('hidden')")
    environment = {**os.environ, "PYTHONPATH": f"{os.path.dirname(hidden)}{os.pathsep}{ROOT}"}
    return lambda text: run_python(
        write_script(tmp_path / "script.py", text), cwd=tmp_path, env=environment
    )


@pytest.fixture
def cache(path):
    """One sample in each of 60 shards, which is too large to be read through on opening."""
    return build(indexed(sample), 60, path, workers=1, shard_size=1)


def test_the_manuals_loop_learns(run):
    setup, loop = (
        block("training.md", "python", "def photos_of"),
        block("training.md", "py", "torch"),
    )
    output = run(setup + loop)
    assert float(output.removeprefix("loss ")) < 0.1


def test_a_data_loader_gives_each_sample_of_a_view_once(run, cache):
    output = run("""
        import resource

        from torch.utils.data import DataLoader

        from materialize import concat, load

        if __name__ == "__main__":
            # Fewer than the cache has files.
            resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))
            cache = load("cache")
            view = concat([cache.select(range(1, 60, 2)), cache.select([0])])
            for start in (None, "fork", "spawn"):
                workers = {"num_workers": 1, "multiprocessing_context": start} if start else {}
                ids = []
                for batch in DataLoader(view, batch_size=8, shuffle=True, **workers):
                    assert (batch.image == batch.id[:, None, None, None]).all()
                    assert list(batch.name) == [b"n%d" % i for i in batch.id]
                    ids += batch.id.tolist()
                print(sorted(ids), ids == sorted(ids))
    """)
    assert output.splitlines() == [f"{[0, *range(1, 60, 2)]} False"] * 3


def test_damage_in_a_worker_reaches_the_trainer(run, cache, path):
    flip(file := next(path.glob("shard-00007-*.data-00000-*")))
    output = run("""
        from torch.utils.data import DataLoader

        from materialize import CorruptCacheError, load

        try:
            list(DataLoader(load("cache"), 8, num_workers=1, multiprocessing_context="fork"))
        except CorruptCacheError as error:
            print(error)
    """)
    assert f"{file} fails its checksum" in output


def test_grain_reads_a_view_with_threads_and_workers_and_resumes(run, cache):
    output = run("""
        import grain
        from absl import flags

        from materialize import load

        def ids(batches):
            return [int(i) for batch in batches for i in batch.id]

        if __name__ == "__main__":
            flags.FLAGS.mark_as_parsed()
            view = load("cache").select(range(0, 60, 2))
            batches = grain.MapDataset.source(view).shuffle(seed=1).batch(4).to_iter_dataset()
            whole = ids(batches)
            assert ids(batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=1))) == whole
            first, second = iter(batches), iter(batches)
            next(first)
            second.set_state(first.get_state())
            assert ids(second) == whole[4:]
            print(sorted(whole))
    """)
    assert output == f"{[*range(0, 60, 2)]}\n"


def test_a_checkpoint_of_grains_loader_goes_by_the_samples(run, cache):
    output = run("""
        import grain
        from absl import flags

        from materialize import load

        def loader(local, fold):
            view = load("cache", local=local).select(range(fold, 60, 2))
            sampler = grain.samplers.IndexSampler(len(view), num_epochs=1, shuffle=True, seed=1)
            return iter(grain.DataLoader(data_source=view, sampler=sampler, worker_count=0))

        flags.FLAGS.mark_as_parsed()
        first, moved = loader("here", 0), loader("there", 0)
        next(first)
        state = first.get_state()
        moved.set_state(state)
        assert [sample.id for sample in moved] == [sample.id for sample in first]
        try:
            loader("here", 1).set_state(state)
        except ValueError as error:
            print(error)
    """)
    assert "DataSource in checkpoint does not match" in output


def test_an_iterator_that_is_left_at_exit_says_nothing(cache, tmp_path):
    code = "import torch, materialize; batches = iter(materialize.load('cache').loader(2)); "
    command = [sys.executable, "-c", code + "next(batches)"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).stderr == b""


def test_a_loader_is_no_source_for_a_data_loader(cache):
    from torch.utils.data import DataLoader

    with pytest.raises(UsageError, match="pass the cache"):
        next(iter(DataLoader(cache.loader(2))))
