import os

import pytest

from tests.support.helpers import ROOT, run_python


@pytest.mark.parametrize("seed", range(2))
def test_every_series_of_operations_agrees_with_a_plain_loop(seed):
    examples = 100 if os.environ.get("SOAK") else 5
    steps = run_python("-m", "tests.faults.data_model", examples, seed, cwd=ROOT, timeout=None)
    assert int(steps) > examples
