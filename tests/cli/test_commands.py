import json
import os
import sys

import pytest
from PIL import Image

from materialize import __version__, load
from materialize.cli.main import main
from tests.support.helpers import flip, labels


def test_version_and_help(cli):
    assert cli("--version").stdout == f"materialize {__version__}\n"
    for name in main.commands:
        assert name in cli("--help").stdout
        assert "Usage" in cli(f"{name} -h").stdout


def test_info(cli, project):
    cli("warm data:five -n all --path c")
    os.utime("c", (1, 1))
    assert "0: uint8 (8, 8, 3)" in cli("info c").stdout
    facts = json.loads(cli("info c --json").stdout)
    assert (facts["samples"], facts["format"], facts["source_ended"]) == (5, "tf", True)
    assert facts["fields"][1] == {"name": "1", "dtype": "int64", "shape": []}
    assert os.stat("c").st_mtime == 1
    next((project / "c").glob("*.index")).unlink()
    assert ".index is missing" in cli("info c", 1).stderr


@pytest.mark.parametrize(
    "line", ["info x", "verify x", "preview x", "copy x y", "convert x y --format tf"]
)
def test_a_missing_cache_is_a_plain_failure(cli, project, line):
    assert cli(line, 1).stderr.startswith("Error: There is no cache at")
    assert os.listdir(project) == ["data.py"]


def test_verify_names_every_damaged_file_and_warm_remakes_only_those(cli, project, drawn, format):
    warm = f"warm data:tiles -n 12 --path c --kwarg size=300 --shard-size 1MB --format {format}"
    cli(warm)
    assert "intact: 12 samples" in cli("verify c").stdout
    images = sorted((project / "c").glob("*.h5" if format == "hdf5" else "*.data-00000-*"))
    assert len(images) == 3
    flip(images[0], images[0].stat().st_size - 100_000)
    images[2].unlink()
    stderr = cli("verify c", 1).stderr
    assert [file.name in stderr for file in images] == [True, False, True]
    assert "damaged" in cli("ls c").stdout
    drawn()
    cli(warm)
    assert drawn() == [3, 8, 9, 10, 11]
    cli("verify c")
    assert labels(load("c")) == [*range(12)]


def test_verify_withdraws_its_note_once_the_file_is_restored(cli, project):
    cli("warm data:five -n all --path c")
    table = next((project / "c").glob("*.rows"))
    flip(table)
    cli("verify c", 1)
    flip(table)
    cli("verify c")
    assert "warm," in cli("warm data:five -n all --path c --check").stdout


def test_preview(cli):
    cli("warm data:five -n all --path c")
    assert "Drew 3 of 5" in cli("preview c -n 3 -o out/sheet.png").stdout
    with Image.open("out/sheet.png") as sheet:
        assert (2, 2, 2) in [colour for _, colour in sheet.getcolors(10**6)]
    assert ".png" in cli("preview c -o sheet.txt", 2).stderr


def test_ls_and_prune(cli, cache_root):
    assert cli("ls").stdout.startswith("0 caches")
    cli("warm data:five -n all")
    (folder,) = cache_root.iterdir()
    assert cli("ls").stdout.splitlines()[1].split()[:2] == ["finished", "5"]
    assert cli("prune --older-than 30d").stdout == "Freed 0 bytes.\n"
    assert f"Would delete {folder}" in cli("prune --max-size 1KB --dry-run").stdout
    assert f"Deleted {folder}" in cli("prune --max-size 1KB").stdout
    assert not folder.exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prune", "Say what to delete"),
        ("prune --older-than 30", "clear unit"),
        ("prune --older-than 6m", "clear unit"),
        ("prune --older-than '5 months'", "such as"),
        ("prune --max-size lots", "size such as"),
        ("prune '' --max-size 0", "ROOT"),
        ("ls nowhere", "ROOT"),
    ],
)
def test_unclear_housekeeping_is_refused(cli, line, message):
    assert message in cli(line, 2).stderr


def test_convert_and_copy(cli):
    cli("warm data:five -n all --path c")
    cli("convert c h --format hdf5")
    assert "Copied" in cli("copy h moved").stdout
    assert "up to date" in cli("copy h moved").stdout
    assert "already warm" in cli("warm data:five -n all --path moved --format hdf5").stdout
    assert "1 TFRecord file" in cli("convert c records --format tfrecord").stdout


def test_the_demo_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "skimage", None)
    assert "pip install scikit-image" in cli("demo", 1).stderr
