import pytest

from materialize import load
from tests.support.helpers import run_python, write_script

SCRIPT = """
    from pathlib import Path

    import helpers

    HERE = Path(__file__).parent

    class Scale:
        factor = 2

    def source(offset):
        assert HERE.is_dir()
        yield helpers.VALUE * Scale.factor + offset

    if __name__ == "__main__":
        from materialize import build
        build(source, 1, "by-script", kwargs={"offset": 1}, version=3, depends_on=HERE / "a.txt")
"""


def test_the_key_is_that_of_a_script_and_of_an_import(cli, project, monkeypatch):
    write_script("src/gen.py", SCRIPT)
    write_script("src/helpers.py", "VALUE = 3")
    write_script("src/a.txt", "a")
    run_python("src/gen.py")
    options = "kwargs={'offset': 1}, version='3', depends_on='a.txt'"
    code = f"build(gen.source, 1, '../by-import', {options})"
    run_python("-c", f"import gen; from materialize import build; {code}", cwd="src")
    flags = "-n 1 --kwarg offset=1 --version 3 --check"
    for name in ("by-script", "by-import"):
        assert (
            "warm,"
            in cli(f"warm src/gen.py:source --path {name} --depends-on src/a.txt {flags}").stdout
        )
    monkeypatch.chdir("src")
    assert "warm," in cli(f"warm gen:source --path ../by-script --depends-on a.txt {flags}").stdout


def test_a_file_in_a_package_can_import_relatively(cli):
    write_script("lib/pack/__init__.py", "")
    write_script("lib/pack/sizes.py", "SIZE = 7")
    write_script("lib/pack/gen.py", "from .sizes import SIZE\nsamples = [SIZE]")
    cli("warm lib/pack/gen.py:samples -n all --path c")
    assert list(load("c")) == [7]


@pytest.mark.parametrize("name", ["json.py", "make-data.v2.py", "my data.py"])
def test_a_file_may_have_any_name(cli, name):
    write_script(f"scripts/{name}", "class Data:\n    samples = [4]")
    cli(f"warm 'scripts/{name}:Data.samples' -n all --path c")
    assert list(load("c")) == [4]


def test_two_caches_do_not_share_modules_of_one_name(cli):
    config = ""
    for value, name in enumerate("ab"):
        write_script(f"{name}/helpers.py", f"VALUE = {value}")
        write_script(f"{name}/gen.py", "import helpers\ndef source():\n    yield helpers.VALUE")
        config += f'[caches.{name}]\nsource = "{name}/gen.py:source"\nn = 1\npath = "c/{name}"\n'
    cli(f"warm --config {write_script('caches.toml', config)}")
    assert (list(load("c/a")), list(load("c/b"))) == ([0], [1])


def test_the_quick_commands_import_nothing_heavy(cli):
    cli("warm data:tiles -n 2 --path c")
    code = """
        import sys
        import materialize
        assert not {"tensorflow", "h5py", "PIL", "click"} & sys.modules.keys()
        from materialize.cli.main import main
        source = "data:tiles -n 2 --path c"
        for line in ["info c", "ls .", "verify c", f"key {source}", f"warm {source}"]:
            main(line.split(), standalone_mode=False)
        print({"tensorflow", "h5py", "PIL"} & sys.modules.keys())
    """
    assert run_python(write_script("quick.py", code)).endswith("set()\n")
