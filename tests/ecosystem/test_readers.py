"""A replaced file is noticed, whichever library's native code opens it."""

import av
import cv2
import h5py
import librosa
import numpy as np
import openslide
import pandas as pd
import polars as pl
import pytest
import rasterio
import safetensors.numpy
import SimpleITK
import soundfile
import tifffile
import tokenizers
import torchio
import torchvision

from materialize import StaleCacheError, build, for_each

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def image(value):
    return np.full((16, 16, 3), value, np.uint8)


def write_sound(path, value):
    soundfile.write(path, np.full(64, value, np.int16), 8000)


def write_tiff(path, value):
    tifffile.imwrite(path, image(value), tile=(16, 16), compression="zlib")


def write_volume(path, value):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(image(value)), path)


def write_video(path, value):
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"MJPG"), 1, (16, 16))
    writer.write(image(value))
    writer.release()


def write_table(path, value):
    pd.DataFrame({"x": [value]}).to_parquet(path)


def write_hdf5(path, value):
    with h5py.File(path, "w") as file:
        file["x"] = value


def write_vocabulary(path, value):
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": value}, "a")).save(path)


# A suffix, and how to write and read such a file.
READERS = {
    "soundfile": ("flac", write_sound, lambda path: soundfile.read(path)[0]),
    "librosa": ("wav", write_sound, lambda path: librosa.load(path, sr=None)[0]),
    "rasterio": ("tif", write_tiff, lambda path: rasterio.open(path).read()),
    "OpenSlide": (
        "tiff",
        write_tiff,
        lambda path: np.array(openslide.OpenSlide(path).read_region((0, 0), 0, (2, 2))),
    ),
    # The voxels lie in a second file, which nothing but the first names.
    "SimpleITK": (
        "mhd",
        write_volume,
        lambda path: SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)),
    ),
    "TorchIO": ("nrrd", write_volume, lambda path: torchio.ScalarImage(path).numpy()),
    "PyAV": ("avi", write_video, lambda path: next(av.open(path).decode()).to_ndarray()),
    "OpenCV's video": ("avi", write_video, lambda path: cv2.VideoCapture(path).read()[1]),
    "OpenCV": ("png", lambda path, v: cv2.imwrite(path, image(v)), lambda path: cv2.imread(path)),
    "torchvision": (
        "png",
        lambda path, value: cv2.imwrite(path, image(value)),
        lambda path: torchvision.io.read_file(path).sum(),
    ),
    "pandas": ("parquet", write_table, lambda path: pd.read_parquet(path)["x"][0]),
    "Polars": ("parquet", write_table, lambda path: pl.read_parquet(path)["x"][0]),
    "h5py": ("h5", write_hdf5, lambda path: h5py.File(path)["x"][()]),
    "safetensors": (
        "safetensors",
        lambda path, value: safetensors.numpy.save_file({"x": image(value)}, path),
        lambda path: safetensors.numpy.load_file(path)["x"],
    ),
    "tokenizers": (
        "json",
        write_vocabulary,
        lambda path: tokenizers.Tokenizer.from_file(path).encode("a").ids,
    ),
}


class Folder:
    def __init__(self, root, suffix, read):
        self.root, self.suffix, self.read = root, suffix, read

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.read(f"{self.root}/item_{index}.{self.suffix}")

    def each(self):
        for index in range(3):
            yield self[index]


@pytest.mark.parametrize("library", READERS)
def test_a_replaced_file_is_stale_in_each_kind_of_source(library, tmp_path):
    suffix, write, read = READERS[library]
    # Deep enough that the number which ends `tmp_path` is not taken for an input's.
    folder = Folder(tmp_path / "project" / "data", suffix, read)
    folder.root.mkdir(parents=True)
    for index in range(3):
        write(f"{folder.root}/item_{index}.{suffix}", 10)
    sources = {
        "dataset": folder,
        "generator": folder.each,
        "inputs": for_each(range(3), lambda index: [folder[index]]),
    }

    def built(name, **options):
        return build(sources[name], None, tmp_path / name, workers=1, progress=False, **options)

    for name in [*sources, *sources]:
        built(name)
    write(f"{folder.root}/item_1.{suffix}", 200)
    for name in sources:
        with pytest.raises(StaleCacheError, match=r"item_1\.") as caught:
            built(name)
    assert "a file of input 1 changed" in str(caught.value)
    first, second, third = built("inputs", on_stale="rebuild")
    assert np.array_equal(first, third) and not np.array_equal(first, second)


MOSAIC = """<VRTDataset rasterXSize="8" rasterYSize="8"><VRTRasterBand dataType="Int16" band="1">
<SimpleSource><SourceFilename relativeToVRT="1">../tiles/a.tif</SourceFilename></SimpleSource>
</VRTRasterBand></VRTDataset>"""


@pytest.mark.parametrize("folder", ["mosaics/", ""])
@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_a_tile_that_a_mosaic_names_is_watched(tmp_path, monkeypatch, folder):
    def bands_of(name):
        with rasterio.open(name if folder else f"mosaics/{name}.vrt") as mosaic:
            yield mosaic.read()

    monkeypatch.chdir(tmp_path)
    for name in ("mosaics", "tiles"):
        (tmp_path / name).mkdir()
    (tmp_path / "mosaics/a.vrt").write_text(MOSAIC)
    source = for_each([f"{folder}a.vrt" if folder else "a"], bands_of)
    for value in (1, 2):
        tifffile.imwrite("tiles/a.tif", np.full((8, 8), value, np.int16))
        assert build(source, None, "cache", workers=1, on_stale="rebuild")[0].max() == value
