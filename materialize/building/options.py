"""The build options, each declared once. The flags and the config keys come from here."""

import dataclasses
import numbers
import os
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from materialize.building.devices import Devices
from materialize.errors import UsageError
from materialize.limits import MAX_SAMPLES, flag, size_in_bytes, whole_number
from materialize.schema.codecs import parse_codecs
from materialize.schema.samples import Signature, parse_signature
from materialize.storage.manifest import Format

OnStale = Literal["error", "rebuild", "reuse"]
_MOST_PARTS = 100_000
# Takes an option's name and the user's value. Returns the value to use, or raises UsageError.
Check = Callable[[str, Any], Any]


@dataclass(frozen=True)
class Flag:
    """How an option is written on the command line."""

    help: str
    # A Python type, or the words to choose from. A bool also gets a --no- form.
    type: Any = str
    metavar: str | None = None
    # A flag that repeats may have a singular name.
    name: str | None = None
    repeats: bool = False
    # Whether the value is MODULE:NAME, and stands for that object.
    is_reference: bool = False


def one_of(name: str, value: Any, options: Any) -> Any:
    if value not in typing.get_args(options):
        raise UsageError(f"{name} must be one of {typing.get_args(options)}, got {value!r}.")
    return value


def _between(low: int, high: int) -> Check:
    return lambda name, value: whole_number(name, value, low, high)


def _among(options: Any) -> Check:
    return lambda name, value: one_of(name, value, options)


def _arguments(name: str, args: Any) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise UsageError(f"{name} must be a tuple, got {type(args).__name__}. Write args=(x,).")
    return tuple(args)


def _keywords(name: str, kwargs: Any) -> dict[str, Any]:
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise UsageError(f"{name} must be a dict of names to values, got {kwargs!r}.")
    return dict(kwargs)


def _label(name: str, version: Any) -> str:
    if not isinstance(version, str | int | float):
        raise UsageError(f"{name} must be a label such as '2', got {version!r}.")
    return str(version)


def _paths(name: str, paths: Any) -> tuple[Path, ...]:
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    try:
        # A set or a glob has no order of its own.
        ordered = paths if isinstance(paths, list | tuple) else sorted(paths or ())
        return tuple(Path(path).expanduser() for path in ordered)
    except TypeError:
        raise UsageError(f"{name} must be paths of files or folders: {paths!r}.") from None


def place_of(name: str, place: Any) -> str:
    """A URL, or a folder's path that holds wherever the process goes."""
    text = os.fspath(place) if isinstance(place, os.PathLike) else place
    if not isinstance(text, str) or not text.strip():
        raise UsageError(f"{name} must be a folder or a URL, or a list of them, got {place!r}.")
    if re.match(r"(gs|s3):/[^/]", text):
        raise UsageError(f"{name}={text!r} is a URL that lost a slash. Pass it as a str.")
    text = text.removeprefix("file://")
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


def _places(name: str, places: Any) -> tuple[str, ...]:
    listed = places if isinstance(places, list | tuple) else [places]
    return tuple(dict.fromkeys(place_of(name, place) for place in listed))


def _names(name: str, names: Any) -> tuple[str, ...]:
    listed = [names] if isinstance(names, str) else names
    if not isinstance(listed, list | tuple | set) or not all(isinstance(n, str) for n in listed):
        raise UsageError(f"{name} must be names such as ['run_id', 'cfg.lr'], got {names!r}.")
    return tuple(sorted(listed))


def _function(name: str, function: Any) -> Any:
    if not callable(function):
        raise UsageError(f"{name} must be a function of no arguments, got {function!r}.")
    return function


def _seconds(name: str, seconds: Any) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise UsageError(f"{name} must be a number of seconds above 0, got {seconds!r}.")
    return float(seconds)


def _part(name: str, part: Any) -> tuple[int, int]:
    if isinstance(part, str) and (match := re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", part)):
        part = int(match[1]), int(match[2])
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise UsageError(f"{name} must be (index, count), or K/M as in 3/8, got {part!r}.")
    count = whole_number(f"{name}'s count", part[1], 1, _MOST_PARTS)
    index = whole_number(f"{name}'s index", part[0], 0)
    if index >= count:
        raise UsageError(
            f"Parts are numbered from 0, so the last of {count} is {count - 1}/{count}, "
            f"got {index}/{count}."
        )
    return index, count


def _devices(name: str, devices: Any) -> Devices:
    if isinstance(devices, str) and re.fullmatch(r"\d{1,4}(\s*,\s*\d{1,4})*", devices):
        devices = [int(number) for number in devices.split(",")]
    if isinstance(devices, str) and devices == "all":
        return "all"
    if not isinstance(devices, list | tuple | range) or not devices:
        raise UsageError(f"{name} must be 'all' or GPU numbers such as [0, 1], got {devices!r}.")
    return tuple(whole_number(f"A number in {name}", number, 0) for number in devices)


def _option(default: Any, check: Check, written_as: Flag) -> Any:
    return dataclasses.field(
        default_factory=lambda: default, metadata={"check": check, "flag": written_as}
    )


@dataclass(frozen=True)
class BuildOptions:
    """Checked values. docs/api.md says what each means."""

    args: tuple[Any, ...] = _option(
        (),
        _arguments,
        Flag("Argument for the source.", metavar="VALUE", name="arg", repeats=True),
    )
    kwargs: Mapping[str, Any] = _option(
        {},
        _keywords,
        Flag(
            "Keyword argument. Both kinds repeat, and are Python literals or else text.",
            metavar="NAME=VALUE",
            name="kwarg",
            repeats=True,
        ),
    )
    format: Format | None = _option(
        None, _among(Format), Flag("[default: as stored, else tf]", typing.get_args(Format))
    )
    seed: int = _option(
        0, _between(0, 2**128), Flag("Seeds the source's randomness [default: 0].", int)
    )
    independent: bool = _option(
        False,
        flag,
        Flag("Every sample is an independent random draw, so any core can make it.", bool),
    )
    workers: int | None = _option(
        None, _between(1, 4096), Flag("Processes [default: all cores, if the source splits].", int)
    )
    batched: bool | None = _option(
        None, flag, Flag("The source yields batches; store their samples.", bool)
    )
    signature: Signature | None = _option(
        None,
        lambda _, signature: parse_signature(signature),
        Flag("Where the tf.TensorSpecs are defined.", metavar="MODULE:NAME", is_reference=True),
    )
    version: str | None = _option(
        None, _label, Flag("A label of yours that joins the key.", metavar="LABEL")
    )
    depends_on: tuple[Path, ...] = _option(
        (),
        _paths,
        Flag(
            "Input file or folder whose content joins the key. Repeats.",
            metavar="PATH",
            repeats=True,
        ),
    )
    on_stale: OnStale = _option(
        "error",
        _among(OnStale),
        Flag(
            "What to do with a cache from another source [default: error].",
            typing.get_args(OnStale),
        ),
    )
    progress: bool | None = _option(
        None, flag, Flag("[default: a bar in a terminal, lines in a log]", bool)
    )
    shard_size: int | None = _option(
        None,
        # No shard is smaller than one sample, so 0 means the same as 1.
        lambda name, size: max(size_in_bytes(name, size), 1),
        Flag("Such as 500MB [default: as stored for for_each, else 2GiB].", metavar="SIZE"),
    )
    ignore: tuple[str, ...] = _option(
        (),
        _names,
        Flag(
            "A variable, attribute or item to leave out of the key. Repeats.",
            metavar="NAME",
            repeats=True,
        ),
    )
    spot_check: int = _option(
        0,
        _between(0, 10**9),
        Flag("On a hit, make this many samples again and compare them [default: 0].", int),
    )
    worker_setup: Callable[[], object] | None = _option(
        None,
        _function,
        Flag(
            "A function that each worker calls before the source.",
            metavar="MODULE:NAME",
            is_reference=True,
        ),
    )
    codecs: dict[str, str] | None = _option(
        None,
        lambda _, codecs: parse_codecs(codecs),
        Flag(
            "Stores a field encoded, as in image=jpeg:90. Repeats.",
            metavar="FIELD=CODEC",
            name="codec",
            repeats=True,
        ),
    )
    skip_errors: int = _option(
        0,
        _between(0, MAX_SAMPLES),
        Flag("How many items may raise, crash or time out, and be left out [default: 0].", int),
    )
    sample_timeout: float | None = _option(
        None, _seconds, Flag("After this long, a sample counts as failed.", float, "SECONDS")
    )
    retry_skipped: bool = _option(False, flag, Flag("Try again what was skipped before.", bool))
    part: tuple[int, int] | None = _option(
        None,
        _part,
        Flag("Build share K of M, for `merge`. K is from 0 to M - 1.", metavar="K/M"),
    )
    cache_from: tuple[str, ...] = _option(
        (),
        _places,
        Flag(
            "Caches to fetch samples from [default: $MATERIALIZE_CACHE_FROM]. Repeats.",
            metavar="FOLDER_OR_URL",
            repeats=True,
        ),
    )
    devices: Devices | None = _option(
        None, _devices, Flag("GPUs for the workers, one each in turn.", metavar="all|0,1,...")
    )


FLAGS: dict[str, Flag] = {
    field.name: field.metadata["flag"] for field in dataclasses.fields(BuildOptions)
}
REFERENCES = tuple(name for name, written_as in FLAGS.items() if written_as.is_reference)
_CHECKS: dict[str, Check] = {
    field.name: field.metadata["check"] for field in dataclasses.fields(BuildOptions)
}
# For any other option, None stands for its default.
_NEVER_NONE = {"seed", "independent", "on_stale"}


def checked_options(given: Mapping[str, Any]) -> BuildOptions:
    if given.get("cache_from") is None:
        shared = os.environ.get("MATERIALIZE_CACHE_FROM", "").split(",")
        given = {**given, "cache_from": [place.strip() for place in shared if place.strip()]}
    checked = {
        name: _CHECKS[name](name, value)
        for name, value in given.items()
        if value is not None or name in _NEVER_NONE
    }
    return BuildOptions(**checked)


def build_options_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Picks the build options out of the arguments of a public call."""
    return {name: arguments[name] for name in FLAGS}
