"""The sources that are measured. None imports TensorFlow."""

import io
import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

LARGE, SMALL = (224, 224, 3), (32, 32, 3)


def free(shape: Any, dtype: str = "uint8") -> Iterator[tuple[Any, int]]:
    """Costs nothing."""
    images = (np.random.default_rng(0).random((16, *shape)) * 255).astype(dtype)
    for i in itertools.count():
        yield images[i % 16], i


def photographs(shape: Any, seed: int = 0) -> Iterator[tuple[Any, int]]:
    from skimage import data

    slide, rng = data.immunohistochemistry(), np.random.default_rng(seed)
    for i in itertools.count():
        top, left = rng.integers(0, len(slide) - shape[0], 2)
        yield slide[top : top + shape[0], left : left + shape[1]], i


def jpegs_and_boxes() -> Iterator[tuple[bytes, Any]]:
    from PIL import Image
    from skimage import data

    slide, rng, files = data.immunohistochemistry(), np.random.default_rng(0), []
    for top, left in rng.integers(0, 288, (64, 2)):
        Image.fromarray(slide[top : top + 224, left : left + 224]).save(
            file := io.BytesIO(), "JPEG", quality=90
        )
        files.append(file.getvalue())
    for i in itertools.count():
        yield files[i % 64], rng.random((i % 9, 4), np.float32)


def cpu_bound(passes: int) -> Iterator[tuple[Any, int]]:
    """Noise, smoothed `passes` times on one core.

    It works in place. With temporaries, page faults made it ten times slower in some processes.
    """
    squares = np.empty(LARGE, np.float32)
    while True:
        image = np.random.rand(*LARGE).astype(np.float32)
        for _ in range(passes):
            np.square(image, out=squares)
            squares /= 2
            np.add(squares[1:], squares[:-1], out=image[1:])
            np.sqrt(image[1:], out=image[1:])
        yield (image * 255).astype(np.uint8), np.random.randint(10)


def cpu_bound_records(counts: list[int], passes: int) -> Iterator[dict[str, Any]]:
    """The same, split by hand as Hugging Face needs it."""
    for image, label in itertools.islice(cpu_bound(passes), sum(counts)):
        yield {"image": image, "label": label}


def sleeping(seconds: float, shape: Any = LARGE) -> Iterator[tuple[Any, int]]:
    while True:
        time.sleep(seconds)
        yield np.frombuffer(np.random.bytes(int(np.prod(shape))), np.uint8).reshape(shape), 0


def tiny_batch(i: int) -> Any:
    return np.arange(i * 4096, (i + 1) * 4096)
