"""Usage: python -m benchmarks [NAME ...]. Run nothing else on the machine meanwhile."""

import importlib
import os
import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks.comparisons import refresh
from benchmarks.report import publish

NAMES = (
    "batches",
    "shards",
    "cold",
    "bucket",
    "s3",
    "reading",
    "scale",
    "views",
    "loaders",
    "streamed",
    "codecs",
    "building",
    "cohort",
    "updates",
    "files",
    "stages",
    "startup",
    "live",
    "slow",
    "training",
)

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", HF_DATASETS_OFFLINE="1")
warnings.filterwarnings("ignore", "The shape of field")
for name in sys.argv[1:] or NAMES:
    with tempfile.TemporaryDirectory() as scratch:
        publish(name, importlib.import_module(f"benchmarks.{name}").run(Path(scratch)))
refresh()
