"""Runs each recipe of the docs on small files: to a batch, as a hit, and once the files change."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import rasterio
import SimpleITK
import soundfile
import tokenizers

from tests.codecs.samples import photo
from tests.support.helpers import ROOT, contents, run_python, write_script

PAGE = (ROOT / "docs" / "recipes.md").read_text()
RECIPES = dict(re.findall(r"(?ms)^##? ([^\n]*)\n.*?^```py\n(.*?)^```", PAGE))
# A recipe may warn of nothing but a shape that varies.
STRICT = """
import warnings
import materialize
warnings.simplefilter("error", materialize.MaterializeWarning)
warnings.filterwarnings("ignore", "The shape of field")
"""
DESCRIBE = """
import json
fields = batch.items() if isinstance(batch, dict) else enumerate(batch)
shapes = {name: f"{values.dtype.name} {values.shape}" for name, values in fields}
print(json.dumps(shapes))
"""


def new_file(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return name


def audio(rng):
    for word in ("yes", "no"):
        soundfile.write(new_file(f"speech/{word}/0.flac"), rng.uniform(-1, 1, 24_000), 16_000)
    return {"mel": "float32 (4, 64, 32)", "word": "string (4,)"}


def remote_sensing(rng):
    size = {"width": 64, "height": 64, "count": 13, "dtype": "uint16"}
    tiles = {"tiled": True, "blockxsize": 32, "blockysize": 32}
    place = {"crs": "EPSG:32633", "transform": rasterio.transform.from_origin(5e5, 5e6, 10, 10)}
    for name in "ab":
        with rasterio.open(new_file(f"scenes/{name}.tif"), "w", **size, **tiles, **place) as scene:
            scene.write(rng.integers(0, 10_000, (13, 64, 64), np.uint16))
    return {"bands": "uint16 (4, 13, 32, 32)", "place": "float64 (4, 6)"}


def medicine(rng):
    for number in range(8):
        volume = rng.integers(-1024, 3000, (32 + number, 40, 40), np.int16)
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(volume), new_file(f"ct/{number}.nii.gz"))
    return {"ct": "int16 (4, 32, 32, 32)", "mm": "float64 (4, 3)"}


def detection(rng):
    rows = []
    for number, count in enumerate([0, 2, 0, 1]):
        cv2.imwrite(new_file(f"images/{number}.png"), photo(rng.integers(1000), 48, 64))
        objects = [{"bbox": [4 * box, 2, 10, 12.5], "label": 3} for box in range(count)]
        rows.append({"file_name": f"{number}.png", "objects": objects})
    Path("annotations.json").write_text(json.dumps(rows))
    return {
        "image": "uint8 (4, 48, 64, 3)",
        "boxes": "float32 (4, 10, 4)",
        "labels": "int64 (4, 10)",
    }


def text(rng):
    files = [new_file(f"corpus/{name}.txt") for name in "ab"]
    for file in files:
        Path(file).write_text(PAGE[::-1] if "a." in file else PAGE)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train(files, vocab_size=int(rng.integers(300, 400)), show_progress=False)
    tokenizer.save("tokenizer.json")
    return {"0": "int32 (4, 128)", "1": "int32 (4, 128)"}


def reinforcement_learning(rng):
    states = dict.fromkeys(["state", "after"], "float32 (4, 4)")
    return {**states, "action": "int64 (4,)", "reward": "float64 (4,)", "done": "bool (4,)"}


def video(rng):
    for action in ("run", "walk"):
        with av.open(new_file(f"videos/{action}/0.mp4"), "w") as file:
            stream = file.add_stream("mpeg4", 10, width=64, height=48)
            for seed in rng.integers(0, 1000, 20):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(photo(seed, 48, 64), "rgb24")))
            file.mux(stream.encode())
    return {"clip": "uint8 (4, 8, 112, 112, 3)", "action": "string (4,)"}


# Each writes a recipe's files, and returns the fields of its batch.
DATA = {
    "Audio": audio,
    "Remote sensing": remote_sensing,
    "3D medicine": medicine,
    "Detection": detection,
    "Text": text,
    "Reinforcement learning": reinforcement_learning,
    "Video": video,
}


def test_every_recipe_is_run():
    assert list(RECIPES) == ["Recipes", *DATA]


@pytest.mark.parametrize("name", DATA)
def test_a_recipe_gives_a_batch_and_follows_its_files(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = DATA[name](np.random.default_rng(0))
    program = STRICT + RECIPES["Recipes"] + RECIPES[name]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    assert (
        json.loads(run_python(write_script("recipe.py", program + DESCRIBE), env=env)) == expected
    )

    (cache,) = Path("cache").iterdir()
    built = contents(cache)
    run_python(write_script("recipe.py", re.sub(r"(?m)^batch = .*", "", program)), env=env)
    assert contents(cache) == built

    if name != "Reinforcement learning":
        DATA[name](np.random.default_rng(1))
        again = subprocess.run([sys.executable, "recipe.py"], env=env, capture_output=True)
        assert b"StaleCacheError" in again.stderr
