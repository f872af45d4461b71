import os

import pytest

from tests.faults.scenarios import scenarios
from tests.faults.seed import SEED
from tests.support.helpers import ROOT, run_python

# Every so many operations are failed. These have many operations, or start a worker in each trial.
STRIDES = {"skip": 167, "retry": 211, "update-bucket": 211, "recode-unfinished": 107}
STRIDES |= {"compact-bucket": 211, "copy-tagged": 107}
STRIDE = 53


@pytest.mark.parametrize("scenario", list(scenarios("tf", origin=None)))
@pytest.mark.slow
def test_any_failed_file_operation_leaves_the_old_state_or_the_new(scenario, format):
    stride = 1 if os.environ.get("SOAK") else STRIDES.get(scenario, STRIDE)
    arguments = scenario, format, stride, SEED
    trials = run_python("-m", "tests.faults.sweep", *arguments, cwd=ROOT, timeout=None)
    assert int(trials) >= 3
