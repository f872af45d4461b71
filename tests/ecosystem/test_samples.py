"""Other libraries' values in a sample: stored whole, or refused."""

import networkx
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
import torch
import torchio
import xarray
from rasterio.coords import BoundingBox
from rasterio.crs import CRS
from rasterio.transform import from_origin

from materialize import SampleError, build

UTM = CRS.from_epsg(32633)


def once(value):
    return lambda: iter([{"value": value}])


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (UTM, {}, "field 'value' holds a CRS, of which only the keys.*as text"),
        ([UTM, UTM], {}, "holds a CRS"),
        ([UTM, UTM], {"signature": {"value": tf.TensorSpec(None, tf.string)}}, "holds a CRS"),
        (networkx.path_graph(3), {}, "holds a Graph"),
        (scipy.stats.linregress([1, 2, 3], [1, 2, 4]), {}, "'intercept_stderr' would be lost"),
    ],
)
def test_what_would_be_stored_in_part_is_refused(path, value, options, message):
    with pytest.raises(SampleError, match=message):
        build(once(value), 1, path, version="1", **options)


def test_a_tiles_place_is_stored_whole(path):
    transform, bounds = from_origin(10, 20, 2, 2), BoundingBox(1, 2, 3, 4)
    crs, matrix, box = build(once((str(UTM), transform, bounds)), 1, path)[0]["value"]
    assert CRS.from_string(crs.decode()) == UTM
    assert tuple(np.ravel(matrix)) == tuple(transform)
    assert box == bounds


def test_what_a_library_notes_on_its_containers_is_no_reason_to_refuse_them(path):
    subject = torchio.Subject(image=torchio.ScalarImage(tensor=torch.ones(1, 2, 2, 2)))
    band = xarray.DataArray([1, 2], attrs={"units": "m"})
    stored = build(once((subject, band)), 1, path, version="1")[0]["value"]
    assert (stored[0]["image"]["data"].sum(), stored[1].tolist()) == (8, [1, 2])
