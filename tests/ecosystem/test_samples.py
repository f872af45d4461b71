"""Other libraries' values in a sample: stored whole, or refused."""

import networkx
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
import torch
import torchio
import xarray
from monai.data import MetaTensor
from rasterio.coords import BoundingBox
from rasterio.crs import CRS
from rasterio.transform import from_origin
from torchvision import tv_tensors

from materialize import MaterializeWarning, SampleError, build, indexed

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
    with pytest.warns(MaterializeWarning, match="'value.1' is a DataArray.*not its attrs"):
        stored = build(once((subject, band)), 1, path, version="1")[0]["value"]
    assert (stored[0]["image"]["data"].sum(), stored[1].tolist()) == (8, [1, 2])


def scan(index):
    return {"scan": MetaTensor(torch.full((1, 2, 2, 2), index), torch.diag(torch.arange(1.0, 5)))}


@pytest.mark.parametrize("options", [{"workers": 1}, {"workers": 2}, {"batched": True}])
def test_a_dropped_affine_is_said_once(path, options):
    with pytest.warns(MaterializeWarning, match="'scan' is a MetaTensor.*not its affine") as said:
        cache = build(indexed(scan, 20), None, path, **options)
    assert len([one for one in said if one.category is MaterializeWarning]) == 1
    assert cache[19]["scan"].max() == 19


def test_so_is_the_canvas_of_boxes(path):
    boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(8, 8))
    with pytest.warns(MaterializeWarning, match="not its canvas_size"):
        build(once(boxes), 1, path, version="1")


def test_nothing_is_said_where_nothing_is_lost(path):
    values = MetaTensor(torch.ones(2)), xarray.DataArray([1]), np.asarray(scan(0)["scan"])
    build(once(values), 1, path, version="1")
