"""Files that native code opens. The C library stands in for a reader; see also tests/ecosystem."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

from materialize import MaterializeWarning, StaleCacheError, build, for_each, indexed
from materialize.keys import files, native
from tests.keys.support import cell
from tests.support.helpers import ROOT, Log

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")


def first_byte(path):
    descriptor = ctypes.CDLL(None).open(os.fsencode(path), os.O_RDONLY)
    try:
        return os.read(descriptor, 1)[0]
    finally:
        os.close(descriptor)


def write(path, text="1"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.fixture(autouse=True, params=["fanotify", "inotify"])
def channel(request, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    if request.param == "inotify":
        monkeypatch.setattr(native, "_Fanotify", native._Inotify)
    return request.param


@pytest.fixture
def data(tmp_path):
    """Outside the project."""
    return tmp_path / "mount" / "data"


def source_of(text, **values):
    names = {"__name__": "__main__", "first_byte": first_byte, "os": os, "Path": Path, **values}
    return cell(text, names)["source"]


WAYS = {
    "in the code": "def source(): yield first_byte('DATA/my clips/a.wav')",
    "joined": "def source(root='DATA', name='a'): yield first_byte(f'{root}/my clips/{name}.wav')",
    "in a pattern": "def source(): yield first_byte('DATA/my %s/a.wav' % 'clips')",
    "late in a long list": "paths = [f'/no/{i}' for i in range(999)] + ['DATA/my clips/a.wav']\n"
    "def source(): yield first_byte(paths[-1])",
    "in the environment": "def source(): yield first_byte(os.environ['CLIPS'] + '/a.wav')",
    "in a table": "def source(): yield first_byte(Path('clips.csv').read_text().split(',')[1])",
    "in a listing": "def source():\n"
    "    yield first_byte(next(Path(bytes.fromhex('HEX').decode()).rglob('a.w*')))",
    "beside another folder": "def source(image='DATA/images/a.png'):\n"
    "    yield first_byte(image.replace('images', 'clips').replace('png', 'wav'))",
    "behind a link": "def source(): yield first_byte('links/b.wav')",
    "read by a subprocess": "import subprocess\n"
    "def source(): yield subprocess.check_output(['cat', 'DATA/my clips/a.wav'])",
}


@pytest.mark.parametrize("way", WAYS)
def test_a_replaced_file_is_stale_wherever_its_path_stands(way, data, path, monkeypatch):
    clip = data / ("clips" if way == "beside another folder" else "my clips") / "a.wav"
    for file in (clip, clip.with_name("unread.wav"), data / "images" / "a.png"):
        write(file)
    write("clips.csv", f"a,{clip}")
    Path("links").mkdir()
    Path("links/b.wav").symlink_to(clip)
    monkeypatch.setenv("CLIPS", str(clip.parent))
    text = WAYS[way].replace("DATA", str(data)).replace("HEX", os.fsencode(data).hex())

    build(source_of(text), 1, path)
    write(clip.with_name("unread.wav"), "2")
    write(clip.with_name("new.wav"))
    write(clip)
    build(source_of(text), 1, path)
    write(clip, "2")
    with pytest.raises(StaleCacheError, match=r"[ab]\.wav, which the source reads, changed"):
        build(source_of(text), 1, path)
    clip.unlink()
    assert len(build(source_of(text), 1, path)) == 1


LAYOUTS = {
    "a path in the row": ("{data}/{name}.wav", "{data}/{name}.wav"),
    "one name in many folders": ("{data}/{name}/ct.nii", "{data}/{name}/ct.nii"),
    "beside the row's path": ("{data}/{name}/ct.nii", "{data}/{name}/mask.nii"),
    "named after the row's path": ("{data}/images/{name}.png", "{data}/masks/{name}_mask.png"),
    "a name in the row": ("{name}", "{data}/{name}.wav"),
    "a number in a folder's name": ("{number}", "{data}/case_{number:03}/scan_0.nii"),
}


def remade(layout, data, path, workers):
    """Which inputs an update makes after the third one's file is replaced."""
    in_row, read = (
        [text.format(data=data, name=name, number=number) for number, name in enumerate("abcdef")]
        for text in LAYOUTS[layout]
    )
    for file in read:
        write(file)
    log = Log(data.parent / "calls.log")

    def samples(row):
        log.note(row["at"])
        yield first_byte(read[int(row["at"][0])])

    rows = [{"at": f"{at} of 6", "cell": text, "label": "x"} for at, text in enumerate(in_row)]
    options = {"workers": workers, "progress": False}
    source = for_each(rows, samples, id=lambda row: f"row10{row['at'][0]}")
    build(source, None, path, **options)
    write(read[2], "2")
    with pytest.raises(StaleCacheError, match=rf"input 'row102' changed: .*{Path(read[2]).name}"):
        build(source, None, path, **options)
    before = len(log.lines())
    cache = build(source, None, path, on_stale="rebuild", **options)
    assert bytes(map(int, cache)) == b"112111"
    made = set(log.lines()[before:])
    write(read[4], "2")
    with pytest.raises(StaleCacheError, match="input 'row104' changed"):
        build(source, None, path, **options)
    return made


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_input_that_read_a_file_is_made_again(layout, data, path):
    assert remade(layout, data, path, workers=1) == {"2 of 6"}


def run_without(limits, code):
    """As under Docker, in a user namespace that allows none of these."""
    zeroes = "".join(f"echo 0 > /proc/sys/user/max_{limit} && " for limit in limits)
    shell = ["unshare", "--map-root-user", "sh", "-c", f'{zeroes}exec "$@"', "sh"]
    if subprocess.run([*shell, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no new user namespace")
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [*shell, sys.executable, "-c", code], capture_output=True, env=environment
    )
    assert not done.returncode and b"MaterializeWarning" not in done.stderr, done.stderr.decode()
    return done.stdout.decode()


def test_workers_do_not_take_each_others_files_for_their_own(channel, data, path):
    code = (
        f"from {__name__} import remade, Path\n"
        f"print(*remade('a number in a folder\\'s name', Path('{data}'), '{path}', 2))"
    )
    assert run_without(["fanotify_groups"] if channel == "inotify" else [], code) == "2 of 6\n"


@pytest.mark.parametrize("weights", ["model_0.onnx", "fold_0/model.onnx"])
def test_weights_that_are_kept_belong_to_every_input(weights, data, path):
    text = """
        import functools
        from materialize import for_each
        model = functools.cache(lambda: first_byte(WEIGHTS))
        source = for_each(range(4), lambda number: [model()])
    """
    for content in "12":
        write(data / weights, content)
        source = source_of(text, WEIGHTS=data / weights)
        cache = build(source, None, path, workers=1, on_stale="rebuild")
        assert list(cache) == [ord(content)] * 4


def test_an_input_that_reads_its_neighbours_file_follows_it(channel, data, path):
    if channel == "inotify":
        pytest.skip("inotify cannot tell that from another worker's read")
    paths = [data / f"{name}.tif" for name in "abc"]
    for file in paths:
        write(file)
    source = for_each(paths, lambda file: [first_byte(file) + first_byte(paths[0])])
    build(source, None, path, workers=1)
    write(paths[0], "2")
    assert list(build(source, None, path, workers=1, on_stale="rebuild")) == [100, 99, 99]


def test_what_the_source_writes_natively_is_no_data(data, path):
    write(data / "scratch.png")

    def through_a_file(i):
        descriptor = ctypes.CDLL(None).open(os.fsencode(data / "scratch.png"), os.O_WRONLY)
        os.write(descriptor, bytes([i]))
        os.close(descriptor)
        return first_byte(data / "scratch.png")

    build(indexed(through_a_file), 3, path, workers=1)
    write(data / "scratch.png", "later")
    assert list(build(indexed(through_a_file), 3, path, workers=1)) == [0, 1, 2]


def open_listeners():
    descriptors = Path("/proc/self/fd").iterdir()
    return {one for one in descriptors if one.is_symlink() and "notify" in os.readlink(one)}


def test_a_build_closes_what_it_listened_with(data, path):
    write(data / "a.wav")
    before = open_listeners()
    source = indexed(lambda i: (first_byte(data / "a.wav"), len(open_listeners())))
    assert build(source, 2, path, workers=1)[0][1] > len(before)
    assert open_listeners() <= before


def test_a_download_in_a_hidden_folder_counts(tmp_path, path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    weights = tmp_path / "home" / ".cache" / "hub" / "model.safetensors"
    write(weights)
    source = source_of("def source(): yield first_byte(WEIGHTS)", WEIGHTS=weights)
    build(source, 1, path)
    write(weights, "2")
    with pytest.raises(StaleCacheError, match=r"model\.safetensors"):
        build(source, 1, path)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def edit(file, at):
    with open(file, "r+b") as opened:
        opened.seek(at)
        opened.write(b"edited")


@pytest.mark.parametrize("size", [1 << 25, 1 << 36])
def test_a_large_file_costs_a_bounded_read_and_any_edit_is_seen(size, data, path, monkeypatch):
    slide = data / "a.svs"
    write(slide)
    os.truncate(slide, size)
    source = source_of("def source(): yield first_byte(SLIDE)", SLIDE=slide)
    build(source, 1, path)
    edit(slide, 100_000)
    with pytest.raises(StaleCacheError, match=r"a\.svs"):
        build(source, 1, path)
    build(source, 1, path, on_stale="rebuild")

    monkeypatch.setenv("XDG_CACHE_HOME", str(data.parent / "new machine"))
    os.utime(slide, (1, 1))
    before = bytes_read()
    build(source, 1, path)
    assert bytes_read() - before < files.LARGE_FILE
    edit(slide, 200_000)
    with pytest.raises(StaleCacheError):
        build(source, 1, path)

    monkeypatch.setenv("XDG_CACHE_HOME", str(data.parent / "third machine"))
    edit(slide, 0)
    with pytest.raises(StaleCacheError):
        build(source, 1, path)


HIDDEN_PATH = """
import h5py
def source():
    with h5py.File(bytes.fromhex(HEX)) as file:
        yield file["x"][()]
"""


@pytest.fixture
def hdf5(data):
    import h5py

    data.mkdir(parents=True)
    with h5py.File(data / "a.h5", "w") as file:
        file["x"] = 1
    return data / "a.h5"


def test_a_read_that_cannot_be_seen_is_said_once_and_each_remedy_works(hdf5, tmp_path):
    source = source_of(HIDDEN_PATH, HEX=os.fsencode(hdf5).hex())
    with pytest.warns(MaterializeWarning, match=r"h5py\.File.*depends_on=") as said:
        build(source, 1, tmp_path / "a")
        build(source, 1, tmp_path / "a")
    assert len(said) == 1
    build(source, 1, tmp_path / "b", depends_on=[hdf5.parent])
    build(source, 1, tmp_path / "c", version="1")


def test_too_many_folders_are_said_too(hdf5, path, monkeypatch):
    monkeypatch.setattr(native, "_LIMITS", (3, 10))
    for number in range(5):
        (hdf5.parent / str(number)).mkdir()
    text = "import h5py\ndef source(): yield h5py.File(DATA / 'a.h5')['x'][()]"
    with pytest.warns(MaterializeWarning, match="could not see") as said:
        build(source_of(text, DATA=hdf5.parent), 1, path)
    assert len(said) == 1


def test_where_nothing_can_be_heard_an_inputs_paths_are_presumed(channel, data, path):
    code = (
        f"from {__name__} import remade, Path\n"
        f"print(*remade('a path in the row', Path('{data}'), '{path}', 1))"
    )
    assert run_without(["fanotify_groups", "inotify_instances"], code) == "2 of 6\n"


def test_another_process_that_reads_while_a_copy_starts_costs_no_rebuild(data, path):
    clips = [data / f"{name}.wav" for name in "ab"]
    for clip in clips:
        write(clip)
    log = Log(path.with_name("calls.log"))
    source = for_each(clips, lambda clip: [log.note(clip.stem) or first_byte(clip)])

    def like_another_worker():
        subprocess.run(["cat", data / "b.wav"], capture_output=True, check=True)

    options = {"workers": 1, "worker_setup": like_another_worker, "on_stale": "rebuild"}
    build(source, None, path, **options)
    write(clips[1], "2")
    build(source, None, path, **options)
    assert log.lines() == ["a", "b", "b"]
