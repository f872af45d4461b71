"""What one run of a program does. Usage: python -m tests.ecosystem.steps STEP LIBRARY FOLDER"""

import importlib
import sys
import warnings
from pathlib import Path

from materialize import MaterializeWarning, StaleCacheError, build

FIRST, EXTENDED = 6, 12


def run(step, program, folder):
    def built(n, name, workers):
        options = getattr(program, "OPTIONS", {})
        return build(program.source, n, folder / name, workers=workers, progress=False, **options)

    if step == "first":
        built(EXTENDED, "two workers", 2)
        built(FIRST, "one worker", 1)
        return
    # Had the key moved, this would raise.
    built(EXTENDED, "two workers", 2)
    built(EXTENDED, "one worker", 1)
    program.change()
    try:
        built(EXTENDED, "two workers", 2)
    except StaleCacheError as error:
        print(*error.changes, sep="\n")


if __name__ == "__main__":
    # Going back to one process gives a warning, so no library passes that way.
    warnings.simplefilter("error", MaterializeWarning)
    warnings.filterwarnings("ignore", "Field .* is a MetaTensor")
    step, library, folder = sys.argv[1:]
    run(step, importlib.import_module(f"tests.ecosystem.programs.with_{library}"), Path(folder))
