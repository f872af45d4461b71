import warnings

import numpy as np

from materialize import build, indexed

COUNT = 101


def record(i):
    return {
        "boxes": np.full((i % 4, 2), i, np.float32),
        "id": i,
        "image": np.full((14, 14, 3), i % 251, np.uint8),
        "name": f"é{i}",
    }


def records(count, path, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The shape of field")
        return build(indexed(record), count, path, workers=1, progress=False, **options)


def ids(batches):
    """Of each batch."""
    return [batch["id"].tolist() for batch in batches]


def flat(batches):
    return [number for batch in ids(batches) for number in batch]


def checked(batches):
    """Their ids, once it is sure that every value is right."""
    numbers = []
    for batch in batches:
        for row, number in enumerate(batch["id"].tolist()):
            for name, value in record(number).items():
                assert np.array_equal(batch[name][row], value), (number, name)
            numbers.append(number)
    return numbers
