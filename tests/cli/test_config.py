import inspect
from pathlib import Path

import pytest

from materialize import build, load
from materialize.cli.project import KEYS
from materialize.cli.warm import warm
from tests.support.helpers import write_script

CONFIG = """
[project]
name = "mine"

[tool.materialize.caches.train]
source = "data:crops"
n = 4
path = "cache/train"
kwargs = { size = 9 }
on-stale = "rebuild"

[tool.materialize.caches.test]
source = "data.py:five"
n = "all"
path = "cache/test"
format = "hdf5"
depends_on = ["data.py"]
"""
ONE = '[caches.a]\nsource = "data:crops"\nn = 1\n'


def test_every_build_option_is_a_key_and_a_flag():
    options = set(inspect.signature(build).parameters)
    assert set(KEYS) == options
    assert options - {parameter.name for parameter in warm.params} == {"source"}


def test_bare_commands_take_every_cache(cli):
    write_script("pyproject.toml", CONFIG)
    cli("warm train")
    assert "test: missing" in cli("warm --check", 3).stdout
    cli("warm")
    cli("warm --check")
    assert load("cache/train")[3][0].shape == (9, 9, 3)
    assert (len(load("cache/test")), load("cache/test").format) == (5, "hdf5")


def test_one_key_covers_every_cache(cli):
    write_script("pyproject.toml", CONFIG)
    digest, rest = cli("key").stdout.split("-", 1)
    assert rest == "hdf5_tf-all_4\n"
    assert cli("key -n 3").stdout.startswith(digest)
    assert cli("key train").stdout == cli("key data:crops -n 4 --kwarg size=9").stdout
    write_script("pyproject.toml", CONFIG.replace("size = 9", "size = 10"))
    assert digest not in cli("key").stdout


def test_paths_are_relative_to_the_file_and_flags_to_the_working_folder(cli, project, monkeypatch):
    write_script("pyproject.toml", CONFIG)
    (project / "sub").mkdir()
    monkeypatch.chdir("sub")
    cli("warm test")
    cli("warm train --config ../pyproject.toml -n 2 --kwarg size=10 --path here")
    assert len(load(project / "cache/test")) == 5
    assert [image.shape for image, _ in load("here")] == [(10, 10, 3)] * 2


def test_a_file_from_a_windows_editor_gives_the_same_key(cli):
    write_script("pyproject.toml", CONFIG)
    Path("windows.toml").write_bytes(CONFIG.replace("\n", "\r\n").encode("utf-8-sig"))
    assert cli("key --config windows.toml").stdout == cli("key").stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ONE + "worker = 2", "Did you mean 'workers'"),
        (ONE + "zzz = 2", "The keys are"),
        (ONE + 'on-stale = "reuse"\non_stale = "error"', "given twice"),
        (ONE.replace("caches", "cache"), "Did you mean 'caches'"),
        (ONE.replace("caches", "tool.materialize.cache"), "Did you mean 'caches'"),
        (ONE + "[tool.materialize]", "Use one"),
        (ONE.replace(".a", ""), "must be a table"),
        ("", "lists no caches"),
        ("[caches.a]\nn = 1", "no source"),
        (ONE.replace("n = 1", ""), "cache 'a': Say how many"),
        (ONE.replace("n = 1", "n = 1.5"), "whole number"),
        (ONE + 'independent = "false"', "cache 'a': independent must be"),
        (ONE + "path = 3", "must be text"),
        (ONE + "args = 3", "must be an array"),
        (ONE + "kwargs = [3]", "must be a table"),
        (ONE + "path = cache", "line 4"),
        (ONE + r'path = "C:\Users\me"', "forward slashes"),
        (ONE + r'path = "cache\train"', "forward slashes"),
        (ONE + r"depends_on = ['data\slides']", "forward slashes"),
        (ONE + 'path = "c"\n' + ONE.replace(".a", ".b") + 'path = "./c"', "would share"),
        (ONE.encode("utf-16"), "as UTF-8"),
        (ONE.encode("utf-16-le"), "as UTF-8"),
        ((ONE + "# café").encode("cp1252"), "as UTF-8"),
    ],
)
def test_a_bad_file_gets_its_cause_and_remedy(cli, drawn, content, message):
    Path("c.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert message in cli("warm --config c.toml", 2).stderr
    assert drawn() == []


def test_an_argument_that_looks_like_a_mangled_path_is_warned_of(cli):
    text = ONE.replace("crops", "echo") + r'args = ["data\train", "\t", "two\nlines of text"]'
    stderr = cli(f"key --config {write_script('c.toml', text)}").stderr
    assert stderr.count("forward slashes") == 1 and r"data\train" in stderr


def test_names_and_files_that_do_not_exist(cli):
    write_script("pyproject.toml", CONFIG)
    assert "Did you mean 'train'" in cli("warm trian", 2).stderr
    assert "no file" in cli("warm --config none.toml", 2).stderr
    assert "one cache" in cli("warm --refresh", 2).stderr
