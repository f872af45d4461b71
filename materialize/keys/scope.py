"""Which of the files that a source opens are its data, and their names in a cache's record.

A name holds in another checkout. It is `data/labels.csv` for a file in the project,
`./labels.csv` for one that was opened from the working folder, and otherwise the absolute path.
"""

import os
import re
import sys
import sysconfig
import time
import urllib.parse
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from materialize.keys.code import short_hash
from materialize.keys.project import Reach
from materialize.storage.folder import is_leftover

# Not ".pth": outside the folders of packages, that is a file of PyTorch's weights.
_CODE_ENDINGS = (".pyc", ".pyi", ".so", ".dylib")
_PACKAGE_FOLDERS = (
    "/site-packages/", "/dist-packages/", ".dist-info/", ".egg-info/", "/__pycache__/", "/.git/",
)  # fmt: skip
_SYSTEM_FOLDERS = (
    "/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/var/run/", "/var/cache/", "/lib/", "/usr/lib/",
    "/usr/share/", "/usr/local/lib/", "/usr/local/share/fonts/", "/System/", "/Library/",
)  # fmt: skip
_DATA_IN_SYSTEM_FOLDERS = ("/dev/shm/", "/run/media/")
# Starts a name that is percent-encoded, since the path is not valid Unicode and JSON must be.
_ENCODED = "//"
TEXT_SUFFIXES = (
    ".csv",
    ".tsv",
    ".txt",
    ".json",
    ".jsonl",
    ".yaml",
    ".yml",
    ".toml",
    ".scp",
    ".lst",
)
_TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".arrow", ".feather", ".xlsx", ".db", ".sqlite")
_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".keras", ".gguf", ".tflite")
# These count even in a hidden folder at home, where hubs put their downloads.
_DOWNLOAD_SUFFIXES = (
    *_WEIGHT_SUFFIXES, ".csv", ".parquet", ".npy", ".npz", ".h5", ".hdf5", ".jpg", ".jpeg", ".png",
    ".tif", ".tiff", ".svs", ".dcm", ".nii", ".nii.gz", ".wav", ".flac", ".mp3", ".ogg", ".mp4",
)  # fmt: skip
# What editors and other tools open in a project's folder at any time.
_DOCUMENT_SUFFIXES = (
    ".ipynb", ".md", ".rst", ".txt", ".log", ".out", ".err", ".json", ".yaml", ".yml", ".toml",
    ".cfg", ".ini", ".lock", ".sh", ".html",
)  # fmt: skip
# Well-known functions that open a file in native code, by what they read. The watch does not need
# this list. It only lets a build say that it saw no file, though the source calls one of them.
_READERS = {
    "data": (
        "cv2.imread cv2.VideoCapture soundfile.read soundfile.SoundFile librosa.load av.open "
        "rasterio.open SimpleITK.ReadImage SimpleITK.ImageSeriesReader itk.imread h5py.File "
        "openslide.OpenSlide openslide.open_slide torchaudio.load torchvision.read_image "
        "torchvision.read_video decord.VideoReader torchcodec.VideoDecoder netCDF4.Dataset "
        "xarray.open_dataset osgeo.Open pyvips.new_from_file tensorflow.read_file "
        "tensorflow.TFRecordDataset torchio.ScalarImage"
    ),
    "tables": (
        "pandas.read_parquet pyarrow.read_table pyarrow.ParquetFile polars.read_parquet "
        "polars.scan_parquet polars.read_csv polars.scan_csv tokenizers.from_file"
    ),
    "weights": "onnxruntime.InferenceSession safetensors.safe_open safetensors.load_file",
}
_START_PROCESSES = {"multiprocessing", "ProcessPoolExecutor", "Pool", "Parallel", "DataLoader"}
_MOST_WORDS = 256
_URL = re.compile(r"[\w+.-]+://")


@dataclass(frozen=True)
class ReadScope:
    """Every folder here ends with a slash."""

    # The project's root as it was reached, and with links resolved.
    roots: tuple[str, ...]
    working_folder: str
    # Folders of the system, of Python and of tools, unless the project itself lies in one.
    foreign: tuple[str, ...]
    # How the paths in hidden folders at home begin.
    hidden: str
    # The cache itself, and the files and folders named in `ignore=`.
    left_out: tuple[str, ...]
    started_ns: int
    # Files that count as read though nothing may open them (see `has_filled_memo`).
    presumed: tuple[str, ...] = ()
    # Where the caches lie whose samples are in the key.
    held_caches: frozenset[str] = frozenset()
    # Text that may lead to its files, and those words in its code that could name a folder.
    leads: tuple[str, ...] = field(default=(), compare=False)
    words: tuple[str, ...] = field(default=(), compare=False)
    # Whether its code names a way to start processes, or holds a memo that was filled before.
    starts_processes: bool = False
    has_filled_memo: bool = False
    # A native reader that its code names, unless the user has answered for what that reads.
    reader: str = ""

    @classmethod
    def of(cls, roots: Iterable[str], left_out: Iterable[str] = ()) -> "ReadScope":
        python = [sysconfig.get_path("stdlib")]
        for prefix in (sys.prefix, sys.base_prefix):
            python += [f"{prefix}/{part}" for part in ("lib", "share", "etc", "ssl")]
        # Hidden folders at home hold tools' caches, settings and tokens.
        hidden = os.path.expanduser("~/.")
        tools = [os.environ.get(name) for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME")]
        folders = [_as_folder(folder) for folder in (*python, *tools) if folder]
        return cls(
            roots=tuple(map(_as_folder, roots)),
            working_folder=_as_folder(os.getcwd()),
            foreign=(*_SYSTEM_FOLDERS, *folders, hidden),
            hidden=hidden,
            left_out=tuple(_as_folder(os.path.abspath(path)) for path in left_out),
            started_ns=time.time_ns(),
        )

    def led_by(self, reach: Reach, has_filled_memo: bool) -> "ReadScope":
        """With what a walk of the source has found."""
        settings = (
            os.environ[word] for word in reach.words if word.isupper() and word in os.environ
        )
        leads = sorted({*reach.words, *reach.phrases, *reach.texts, *reach.folders, *settings})
        words = sorted(word.strip("/") for word in reach.words if re.fullmatch(r"/?[\w-]+/?", word))
        named = (
            _files_named(sorted(reach.words | reach.texts), self.roots[0])
            if has_filled_memo
            else []
        )
        return replace(
            self,
            presumed=tuple(named),
            leads=tuple(leads),
            words=tuple(words[:_MOST_WORDS]),
            starts_processes=not _START_PROCESSES.isdisjoint(reach.names),
            has_filled_memo=has_filled_memo,
        )

    def meanings_of(self, text: str, also_from: Iterable[str] = ()) -> list[str]:
        """The paths that a text may stand for. A relative one is from the working folder."""
        if not text or "\0" in text:
            return []
        text = os.path.expanduser(text)
        # Where the two are one folder, a name in the project holds wherever it is run from.
        here = () if self.working_folder in self.roots else ("",)
        bases = (*here, self.roots[0], *also_from)
        paths = (os.path.normpath(os.path.join(base, text)) for base in bases)
        return ["" if path == "." else path for path in dict.fromkeys(paths)]

    def may_hold_data(self, folder: str) -> bool:
        whole = os.path.abspath(folder)
        return bool(whole.strip("/")) and self.counts(f"{whole}/weights.pt")

    def is_lead(self, opened: str) -> bool:
        """Whether a file that Python opens may lie near data, as a hub's `config.json` does."""
        path = os.path.abspath(opened)
        if path.endswith(".py"):
            return False
        return self.counts(path) or (path.endswith("/config.json") and path.startswith(self.hidden))

    def is_document(self, path: str) -> bool:
        """Whether another program is a likelier reader of the file than the source is."""
        name = os.path.basename(path)
        if not name.endswith(_DOCUMENT_SUFFIXES) and "." in name and not name.startswith("."):
            return False
        if os.path.dirname(os.path.abspath(path)) + "/" not in (self.working_folder, *self.roots):
            return name.endswith((".ipynb", ".log", ".md"))
        return not any(lead.endswith(name) for lead in self.leads)

    def counts(self, path: str) -> bool:
        """Whether the file at an absolute path may be data."""
        if path.endswith(_CODE_ENDINGS) or f"{path}/".startswith(self.left_out):
            return False
        if any(folder in path for folder in _PACKAGE_FOLDERS):
            return False
        # Another cache counts by its samples (see keys.libraries.caches).
        if is_leftover(path.rpartition("/")[2]):
            return False
        if not path.startswith(self.foreign) or path.startswith(_DATA_IN_SYSTEM_FOLDERS):
            return True
        if path.endswith(_DOWNLOAD_SUFFIXES) and path.startswith(self.hidden):
            return True
        return any(path.startswith(root) and root.startswith(self.foreign) for root in self.roots)

    def counts_cache(self, place: str) -> bool:
        """Another cache is data even in a folder of tools, where ours lie by default."""
        return not f"{place}/".startswith(self.left_out)

    def name_of(self, opened: str) -> str:
        """The name for a path as the source gave it to `open`."""
        if _URL.match(opened):
            return opened
        if not os.path.isabs(opened) and _as_folder(os.getcwd()) == self.working_folder:
            return _encoded("./" + opened.removeprefix("./"))
        path = os.path.join(os.getcwd(), opened)
        for root in self.roots:
            if path.startswith(root):
                return _encoded(path[len(root) :].lstrip("/").removeprefix("./"))
        return _encoded("/" + path.lstrip("/"))

    def path_of(self, name: str) -> str:
        """Where the file of that name is on this machine."""
        if name.startswith(_ENCODED):
            name = os.fsdecode(urllib.parse.unquote_to_bytes(name.removeprefix(_ENCODED)))
        if name.startswith("./"):
            return self.working_folder + name[2:]
        return name if name.startswith("/") or _URL.match(name) else self.roots[0] + name


def _as_folder(path: str) -> str:
    return os.path.join(path, "")


def _encoded(name: str) -> str:
    try:
        name.encode()
    except UnicodeEncodeError:
        return _ENCODED + urllib.parse.quote(os.fsencode(name))
    return name


_MOST_FOLDERS = 16
_MOST_SUFFIXES = 4
_EMPTY = ("None", short_hash("dict"), short_hash("list"))


def filled_memos(
    reach: Reach, now: Mapping[str, str], before_any_run: Mapping[str, str]
) -> set[str]:
    """The names of those that the source reaches. The two mappings are its ingredients.

    A loader under `functools.cache` opens its file once in a process. If that was before the build,
    no watcher sees it. So in that case, the files that the source's own text names count as read,
    and those that an earlier build read while it filled the memo.
    """
    empty = (name for name, digest in before_any_run.items() if digest in _EMPTY)
    variables = {name for name in empty if before_any_run[name] != now.get(name)}
    return variables | {memo_name(function) for function in reach.filled_caches}


def memo_name(function: Any) -> str:
    return f"{function.__module__}.{getattr(function, '__qualname__', '')}"


def _files_named(texts: list[str], root: str) -> list[str]:
    names = [text for text in texts if "." in text or "/" in text]
    # As in f"{name}.yaml".
    suffixes = [text for text in texts if re.fullmatch(r"\.\w+", text)][:_MOST_SUFFIXES]
    names += [stem + suffix for stem in texts for suffix in suffixes]
    folders = [text for text in texts if os.path.isdir(text)][:_MOST_FOLDERS]
    paths = (os.path.join(folder, name) for folder in ("", root, *folders) for name in names)
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path)]


def reader_named(reach: Reach) -> str:
    """The first of the well-known native readers that the user's code calls, if any."""
    for reader in " ".join(_READERS.values()).split():
        package, _, name = reader.partition(".")
        if package in reach.mentions | reach.packages and name in reach.names:
            return reader
    return ""


def accounts_for(reader: str, files: Iterable[str]) -> bool:
    """Whether any of these files is of a kind that the reader may have been called for."""
    if reader not in _READERS["data"].split():
        is_for_tables = reader in _READERS["tables"].split()
        return any(is_for_tables or not file.endswith(_TABLE_SUFFIXES) for file in files)
    return any(not file.endswith(_TABLE_SUFFIXES + _WEIGHT_SUFFIXES) for file in files)


def unseen_reads(reader: str) -> str:
    return (
        f"The source calls {reader}, which opens files in native code, and this build could not "
        "see which. A replaced file would go unnoticed. List each input's files in files= of "
        "for_each, or their folder in depends_on=. Or pass version=, and change it with them."
    )
