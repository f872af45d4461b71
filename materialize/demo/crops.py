"""Random crops of the stained colon tissue that scikit-image ships.

Brown (DAB) marks where an antibody bound, and blue (haematoxylin) marks nuclei.
"""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from skimage import color, data, filters, transform

Part = Literal["all", "left", "right"]

# The side of the square that a crop shows, in pixels of the slide.
_VIEW = (48, 96)
_BRIGHTEST_TISSUE = 0.85
_LEAST_TISSUE = 0.5
_DAB_DENSITY = 0.08
_POSITIVE_SHARE = 0.35


def random_crops(
    rng: np.random.Generator, size: int = 64, part: Part = "all"
) -> Iterator[tuple[NDArray[np.uint8], int]]:
    """Yields `(image, label)` for ever. Each is an independent draw: pass `independent=True`.

    A crop is rotated, zoomed and perhaps mirrored, and is drawn again if it is mostly background.
    Its label is 1 if DAB stains more than 35% of it, measured before its stains are jittered.
    Crops of the "left" and "right" `part` of the slide share no pixel.
    """
    columns = {"all": slice(None), "left": slice(None, 256), "right": slice(256, None)}
    if part not in columns:
        raise ValueError(f"part must be 'all', 'left' or 'right', got {part!r}.")
    slide = data.immunohistochemistry()[:, columns[part]] / 255
    while True:
        crop = _random_view(slide, size, rng)
        if np.mean(crop.mean(-1) < _BRIGHTEST_TISSUE) < _LEAST_TISSUE:
            continue
        stains = color.rgb2hed(crop)
        label = int(np.mean(stains[..., 2] > _DAB_DENSITY) > _POSITIVE_SHARE)
        yield _as_another_lab_would(stains, rng), label


def _random_view(slide: NDArray[Any], size: int, rng: np.random.Generator) -> Any:
    view = rng.uniform(*_VIEW)
    reach = view / np.sqrt(2) + 2
    centre = [rng.uniform(reach, side - reach) for side in (slide.shape[1], slide.shape[0])]
    to_slide = transform.SimilarityTransform(translation=(-size / 2, -size / 2))
    to_slide += transform.SimilarityTransform(
        scale=view / size, rotation=rng.uniform(0, 2 * np.pi), translation=centre
    )
    crop = transform.warp(slide, to_slide, output_shape=(size, size), order=3)
    return crop[:, ::-1] if rng.random() < 0.5 else crop


def _as_another_lab_would(stains: NDArray[Any], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Varies the strength of each stain, the focus and the sensor's noise."""
    image = color.hed2rgb(stains * rng.uniform(0.85, 1.15, 3) + rng.uniform(-0.003, 0.003, 3))
    image = filters.gaussian(image, rng.uniform(0, 0.8), channel_axis=-1)
    image += rng.normal(0, 0.01, image.shape)
    return np.asarray(image.clip(0, 1) * 255).round().astype(np.uint8)
